"""What `status` and `show` print. The page shares its tables of step times and of the hosts' usage."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trainwire._net.explain.render import table
from trainwire._net.explain.words import count, speed
from trainwire._run.view import comparison, events, words
from trainwire._run.view.curves import Curves
from trainwire._run.view.history import History
from trainwire._run.view.screen import Palette
from trainwire._run.view.state import RunState

_MARGIN = 12
_LATEST = 5
_IDLE_BYTES_PER_S = 62_500  # it would round to 0 Mbit/s


def render_status(history: History, palette: Palette) -> str:
    run = history.latest
    error = words.inert(run.error.partition("\n")[0])
    return _join(_overview(history, palette), _verdicts(run), _ranks(run), *_usage(run), error)


def render_summary(history: History, palette: Palette) -> str:
    run = history.latest
    start_ups = [
        ", ".join(f"{span.phase} {words.duration(span.seconds)}" for span in attempt.start_up)
        for attempt in run.attempts
    ]
    earlier = [
        f"{words.moment(other.start.time)}  {other.state} after {words.duration(other.seconds)}"
        for other in history.runs[:-1]
    ]
    lines = [
        _overview(history, palette),
        *_section("Start-up", [] if run.is_only_watched else start_ups),
        *_section("Earlier", earlier),
    ]
    return _join("\n".join(lines), _verdicts(run), _metrics(history.curves), *_usage(run), words.inert(run.error))


def render_list(runs: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """Each with its name, and as `--json` lists it."""
    rows = [
        [
            name,
            run["state"] + (f" on {run['host']}" if "host" in run else ""),
            words.moment(run["started"]) if run["started"] else "",
            "" if run["seconds"] is None else words.duration(run["seconds"]),
            *("" if run[field] is None else str(run[field]) for field in ("workers", "restarts", "last_checkpoint")),
        ]
        for name, run in runs
    ]
    return _table(["run", "state", "started", "for", "workers", "restarts", "last checkpoint"], rows)


def render_comparison(histories: Sequence[History]) -> str:
    (heading, *facts), names = comparison.facts(histories), comparison.names(histories)
    commands = [f"{name}: {comparison.command(one.latest)}" for name, one in zip(names, histories, strict=True)]
    lines = [
        *_section("Commands", commands, most=None),
        *_section("Differ in", comparison.differences(histories), None),
    ]
    rows = []
    for metric, curves in comparison.curves(histories).items():
        drawn = comparison.sparklines(list(curves.values()))
        for (name, curve), line in zip(curves.items(), drawn, strict=True):
            extremes = [words.value(extreme) if math.isfinite(extreme) else "" for extreme in (curve.low, curve.high)]
            rows.append([metric, name, words.value(curve.latest), *extremes, line])
    curves_table = _table(["metric", "run", "last", "lowest", "highest", "curve"], rows)
    return _join("\n".join(lines), _table(heading, facts), curves_table)


def _overview(history: History, palette: Palette) -> str:
    run = history.latest
    state = f"running ({words.activity(run)})" if run.is_live else words.one_line(run.state)
    headline = (
        f"{words.one_line(run.start.name)}: {palette.state(run.state, state)} "
        f"{'for' if run.is_live else 'after'} {words.duration(run.seconds)}, {words.size_of_run(run)}"
    )
    saved, damaged = run.last_checkpoint, history.damaged_lines
    incidents = [
        f"{words.moment(incident.time)}  {incident.summary} ({incident.kind}; {words.recovery(run, incident)})"
        for incident in run.incidents
    ]
    warnings = [f"{words.moment(then)}  {text.strip()}".partition("\n")[0] for then, text in run.warnings]
    progress = f"{words.progress(run)}  {words.metrics(run.leader.metrics) if run.leader else ''}"
    goodput = f"{words.goodput(run)} of the time went to steps that counted"
    lines = [
        *_section("Directory", [str(history.folder)]),
        *_section("Started", [words.moment(run.start.time)]),
        *_section("Driver", [words.driver(run)]),
        *_section("Progress", [] if run.is_only_watched else [progress]),
        *_section("Speed", (run.steps.text or words.step(run.steps)).splitlines() if run.steps else [], most=None),
        *_section("Goodput", [goodput] if run.goodput_share else []),
        *_section("Checkpoint", [f"{words.checkpoint(saved)}, {words.ago(saved.time)}"] if saved else []),
        *_section("Best", [words.best_checkpoint(run)] if run.best_checkpoint else []),
        *_section("Restarts", [str(run.attempt.number)] if run.attempt.number else []),
        *_section("Failures" if run.last_failure else "Resizes", incidents),
        *_section("Warnings", warnings),
        *_section("Log", [f"{count(damaged, 'damaged line')} skipped"] if damaged else []),
    ]
    return "\n".join([headline, *lines])


def _ranks(run: RunState) -> str:
    workers = [worker for _, worker in sorted(run.workers.items())]
    if run.is_only_watched:
        rows = [[str(worker.rank), worker.host, str(worker.pid or ""), worker.state] for worker in workers]
        return _table(["rank", "host", "process", "state"], rows)
    rows = [
        [
            str(worker.rank),
            worker.host,
            ",".join(worker.addresses),
            worker.device,
            worker.state,
            str(worker.reports),
            "" if worker.last_report is None else words.ago(worker.last_report),
            words.metrics(worker.metrics, 3),
        ]
        for worker in workers
    ]
    return _table(["rank", "host", "address", "device", "state", "reports", "last report", "metrics"], rows)


def _verdicts(run: RunState) -> str:
    return _join(*(words.inert(verdict.text) for verdict in (*run.wrong, run.stuck) if verdict))


def _usage(run: RunState) -> list[str]:
    return [_table(heading, rows) for heading, *rows in (split_table(run), host_table(run))]


def _metrics(curves: Curves) -> str:
    rows = []
    for name, curve in curves.by_name.items():
        extremes = [words.value(extreme) if math.isfinite(extreme) else "" for extreme in (curve.low, curve.high)]
        rows.append([name, words.value(curve.latest), *extremes, str(curve.non_finite or "")])
    return _table([f"metric of rank {curves.rank}", "last", "lowest", "highest", "NaN or inf"], rows)


def _section(title: str, lines: Sequence[str], most: int | None = _LATEST) -> list[str]:
    shown = [f"({len(lines) - most} before these)", *lines[-most:]] if most and len(lines) > most else lines
    return [
        (title if number == 0 else "").ljust(_MARGIN) + words.one_line(line).rstrip()
        for number, line in enumerate(shown)
    ]


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [[words.one_line(cell) or "-" for cell in row] for row in rows]
    return table([heading, *cells]) if cells else ""


def _join(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks))


def split_table(run: RunState) -> list[list[str]]:
    """With its heading."""
    rows = [
        [str(one.rank), one.host, *(f"{share:.0%}" for share in one.shares.values())]
        for one in (run.steps.ranks if run.steps else ())
    ]
    return [["rank", "host", *events.PARTS], *rows]


def host_table(run: RunState) -> list[list[str]]:
    """With its heading."""
    hosts = [(usage.host, then, usage) for then, usage in run.usage_by_host]
    if run.usage and run.usage.count > 1:
        hosts.append((f"all {run.usage.count}", run.usage.time, run.usage.all))
    heading = ["host", "CPUs busy", "memory", "network"]
    rows = [[name, cpus(usage), memory(usage), network(usage)] for name, _, usage in hosts]
    if any(usage.gpus for _, _, usage in hosts):
        heading += ["GPUs busy", "GPU memory"]
        for row, (_, _, usage) in zip(rows, hosts, strict=True):
            row += [gpus(usage), gpu_memory(usage)]
    if run.is_live:
        heading.append("measured")
        for row, (_, then, _) in zip(rows, hosts, strict=True):
            row.append(words.ago(then))
    return [heading, *rows]


def cpus(usage: events.HostUsage) -> str:
    return f"{usage.cpus_busy:,.1f} of {usage.cpus:,g}"


def memory(usage: events.HostUsage) -> str:
    return _fill(usage.memory, usage.memory_limit, usage.host)


def network(usage: events.HostUsage) -> str:
    if max(usage.sent, usage.received) < _IDLE_BYTES_PER_S:
        return "idle"
    rates = f"{speed(usage.sent * 8e-6)} out, {speed(usage.received * 8e-6)} in"
    return f"{usage.interface}: {rates}" if usage.interface else rates


def gpus(usage: events.HostUsage) -> str:
    if not usage.gpus:
        return ""
    return f"{'unknown' if usage.gpus_busy is None else format(usage.gpus_busy, '.0%')}, {count(usage.gpus, 'GPU')}"


def gpu_memory(usage: events.HostUsage) -> str:
    return _fill(usage.gpu_memory, usage.gpu_memory_limit, usage.host) if usage.gpu_memory_limit else ""


def _fill(used: int, limit: int, host: str) -> str:
    """The row of all hosts has the fullest one's."""
    return f"{words.size(used)} of {words.size(limit)}" if host else f"up to {used / max(limit, 1):.0%}"
