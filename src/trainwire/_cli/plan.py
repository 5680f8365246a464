"""Shows the hosts, what is free on them, and where each rank would go. It reserves nothing, and exits with 1 if the
request cannot fit."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING, Any

from trainwire._cli.options import (
    add_scaling_options,
    add_ssh_options,
    host_settings,
    notify,
    scaling_config,
    unspecified,
)
from trainwire._run.config import RunConfig

if TYPE_CHECKING:
    from trainwire._hosts.select import Forecast

NAME = "plan"
HELP = "show where workers would be placed"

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
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._hosts.select import forecast

    outcome = forecast(scaling_config(arguments), unspecified(arguments), RunConfig(**host_settings(arguments)), notify)
    hosts, explanation = _hosts(outcome), outcome.explanation
    if arguments.json:
        document = {"format": 1, "engine": outcome.engine, "outlook": outcome.outlook, "explanation": explanation}
        print(json.dumps({**document, "hosts": hosts}))
    else:
        print(outcome.engine, "", *_table(hosts), "", _OUTLOOKS[outcome.outlook], sep="\n")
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
