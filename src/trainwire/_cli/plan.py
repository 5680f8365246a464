"""Shows the hosts, what is free on them, where each rank would go, and which files would travel to a host that lacks
them. It reserves and sends nothing, and exits with 1 if the request cannot fit."""

from __future__ import annotations

import argparse
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainwire._cli.options import (
    add_include_option,
    add_scaling_options,
    add_ssh_options,
    host_settings,
    notify,
    scaling_config,
    selection_of,
    unspecified,
)
from trainwire._run.config import RunConfig

if TYPE_CHECKING:
    from trainwire._hosts.select import Forecast
    from trainwire._supervisor.project.snapshot import ProjectSnapshot

NAME = "plan"
HELP = "show where workers would be placed, and which files would travel"

_MAX_LISTED = 30
_HEADINGS = {
    "sent": "Sent to a host that lacks them",
    "private": "Sent privately, and removed when the run ends",
    "left": "Not sent (--include sends them)",
    "never": "Never sent",
}
_OUTLOOKS = {
    "fits": "It fits.",
    "busy": "It fits, as shown, once other work ends.",
    "autoscaler": "It does not fit now, and a run would wait for the autoscaler.",
    "never": "It cannot fit.",
}


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    add_scaling_options(parser)
    add_ssh_options(parser)
    add_include_option(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument("--files", action="store_true", help="list every file, and not only the top of the project")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._hosts.select import choose_engine, forecast
    from trainwire._supervisor.project.sending import ignored_limit

    config, selection = RunConfig(**host_settings(arguments)), selection_of(arguments)
    outcome = forecast(scaling_config(arguments), unspecified(arguments), config, notify)
    is_ray = choose_engine(config.engine, config.hosts).name == "ray"
    files = _files(selection.snapshot(Path.cwd(), ignored_limit(is_on_fast_network=is_ray)))
    hosts, explanation = _hosts(outcome), outcome.explanation
    if arguments.json:
        document = {"format": 1, "engine": outcome.engine, "outlook": outcome.outlook, "explanation": explanation}
        print(json.dumps({**document, "hosts": hosts, "files": files}))
    else:
        print(*_file_lines(files, arguments.files), "", outcome.engine, "", *_table(hosts), "", sep="\n")
        print(_OUTLOOKS[outcome.outlook])
        if explanation:
            print(explanation[0].upper() + explanation[1:])
    return 0 if outcome.plan else 1


def _hosts(outcome: Forecast) -> list[dict[str, Any]]:
    from trainwire._hosts.placement import ranks_by_node

    spans = ranks_by_node(outcome.plan) if outcome.plan else {}
    return [
        {
            "name": node.name,
            "address": node.contact.known_as,
            "is_head": node.is_head,
            "total": dict(node.total),
            "free": {name: min(amount, node.total[name]) for name, amount in node.free.items()},
            "ranks": list(spans.get(node.id, ())),
        }
        for node in outcome.nodes
    ]


def _files(snapshot: ProjectSnapshot) -> list[dict[str, Any]]:
    from trainwire._agent.protocol.project import never_travels
    from trainwire._run.storage.metrics import valid_text
    from trainwire._run.view.words import size
    from trainwire._supervisor.project.listing import largest_files
    from trainwire._supervisor.project.sending import why_not_sent

    found: list[tuple[str, str, int, str]] = []
    for entry in snapshot.entries():
        if entry.kind == "file":
            found.append((entry.name, "private" if entry.is_private else "sent", entry.size, ""))
        elif entry.kind == "left_out" or (entry.kind == "link" and os.path.isabs(entry.target)):
            files, reason = largest_files(snapshot.root, [entry.name]), why_not_sent(snapshot.listing, entry.name)
            if len(files) > 1:
                reason += "; the largest: " + ", ".join(f"{name} ({size(one)})" for one, name in files[:3])
            found.append((entry.name, "left", sum(one for one, _ in files), reason))
    found += [(name, "never", 0, "a key or a store of credentials") for name in sorted(snapshot.withheld)]
    with os.scandir(snapshot.root) as top:
        skipped = sorted(one.name for one in top if never_travels(one) and one.name not in snapshot.listing.entries)
    found += [(name, "never", 0, "version control, an environment or a cache") for name in skipped]
    return [
        {"path": valid_text(name), "travels": how, "bytes": amount, "reason": valid_text(why)}
        for name, how, amount, why in found
    ]


def _file_lines(files: list[dict[str, Any]], lists_all: bool) -> list[str]:
    from trainwire._net.explain.render import table
    from trainwire._net.explain.words import count, printable
    from trainwire._run.view.words import size

    lines = [printable(f"The project is {Path.cwd()}.")]
    for how, heading in _HEADINGS.items():
        groups = defaultdict(list)
        for file in (file for file in files if file["travels"] == how):
            top, is_inside, _ = file["path"].partition(os.sep)
            groups[file["path"] if lists_all or file["reason"] else top + is_inside].append(file)
        sizes = {name: sum(file["bytes"] for file in group) for name, group in groups.items()}
        names = sorted(groups) if lists_all else sorted(groups, key=lambda name: (-sizes[name], name))[:_MAX_LISTED]
        rows = [
            [
                name,
                "" if how == "never" else size(sizes[name]),
                count(len(groups[name]), "file") if name.endswith(os.sep) else groups[name][0]["reason"],
            ]
            for name in names
        ]
        rows += [[f"and {len(groups) - len(names)} more", "", "--files lists them"]] * (len(groups) > len(names))
        lines += ["", f"{heading}:", printable(table(rows))] if rows else []
    return lines


def _table(hosts: list[dict[str, Any]]) -> list[str]:
    from trainwire._net.explain.words import printable, ranks

    names = {name for host in hosts for name, amount in host["total"].items() if amount and ":" not in name}
    columns = sorted(names - {"object_store_memory"}, key=lambda name: (name not in ("CPU", "GPU"), name))

    def cell(host: dict[str, Any], name: str) -> str:
        scale, unit = (2**30, " GiB") if name == "memory" else (1, "")
        return " of ".join(f"{round(host[key].get(name, 0) / scale, 2):g}" for key in ("free", "total")) + unit

    rows = [["host", "address", *(f"{name} free" for name in columns), "workers"]]
    for host in hosts:
        name = host["name"] + " (head)" * (host["is_head"] and len(hosts) > 1)
        where = ranks(host["ranks"]) if host["ranks"] else "-"
        rows.append([name, host["address"] or "-", *(cell(host, column) for column in columns), where])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [printable("   ".join(map(str.ljust, row, widths)).rstrip()) for row in rows]
