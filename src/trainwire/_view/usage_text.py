"""Step times and the hosts' usage, as `status`, `show` and the page spell them."""

from __future__ import annotations

from trainwire._net.explain.words import count, speed
from trainwire._view import events, words
from trainwire._view.state import RunState

_IDLE_BYTES_PER_S = 62_500  # it would round to 0 Mbit/s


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
