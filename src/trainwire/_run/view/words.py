"""Times, sizes, metrics and states, as every view spells them."""

from __future__ import annotations

import itertools
import math
import re
import time
from collections.abc import Mapping
from typing import Any

from trainwire._net.explain.words import count
from trainwire._run.storage.metrics import flatten, numbers_in
from trainwire._run.view import events
from trainwire._run.view.state import RECOVER, RESIZED, START, TRAIN, Incident, RunState

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_MAX_VALUE = 40
_ACTIVITIES = {
    START: "starting",
    "place": "placing workers",
    "measure": "measuring the network",
    "import": "importing",
    "connect": "connecting",
    TRAIN: "training",
    RECOVER: "recovering",
}


def inert(text: str) -> str:
    """Without anything that would steer a terminal. Tabs and line breaks stay."""
    return _CONTROL.sub("?", _ESCAPE.sub("", text))


def one_line(text: str, width: int | None = None) -> str:
    line = inert(text).expandtabs().replace("\n", " ")
    return line if width is None or len(line) <= width else line[: max(width - 3, 0)] + "..."


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{max(seconds, 0):.{2 if 0.005 < seconds < 0.995 else 1}f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days} d {hours} h" if days else f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def ago(then: float) -> str:
    seconds = max(time.time() - then, 0)
    return f"{seconds:.0f} s ago" if seconds < 59.5 else f"{duration(max(seconds, 60))} ago"


def moment(then: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(then))


def size(amount: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if amount < 1024:
            return f"{amount:.{0 if unit == 'B' else 1}f} {unit}"
        amount /= 1024
    return f"{amount:.1f} TiB"


def value(item: Any) -> str:
    if isinstance(item, float):
        return f"{item:.0f}" if 1e4 <= abs(item) < 1e9 else f"{item:.4g}"
    return f"[{count(len(item), 'value')}]" if isinstance(item, list) else one_line(str(item), _MAX_VALUE)


def metrics(values: Mapping[str, Any], most: int = 6) -> str:
    first = itertools.islice(flatten(values), most + 1)
    pairs = [f"{one_line(name, _MAX_VALUE)}={value(item)}" for name, item in first]
    return "  ".join(pairs[:most] + ["..."] * (len(pairs) > most))


def step_time(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else duration(seconds)


def step(steps: events.Steps) -> str:
    shares = sorted(steps.split.shares.items(), key=lambda item: item[1], reverse=True)
    parts = ", ".join(f"{share:.0%} {events.PARTS[part]}" for part, share in shares if share >= 0.01)
    return f"a step takes {step_time(steps.step_s)}: {parts}" if steps.step_s else parts


def goodput(run: RunState) -> str:
    if (share := run.goodput_share) is None:
        return ""
    return f"{share:.1%}" if run.goodput.is_exact else f"at most {math.ceil(round(100 * share, 6))}%"


def activity(run: RunState) -> str:
    if run.is_live and run.stuck and run.phase != RECOVER:
        return "stuck" if run.stuck.certain else "no progress"
    return _ACTIVITIES.get(run.phase, run.phase) if run.is_live else run.state


def size_of_run(run: RunState) -> str:
    hosts = {(worker.host, worker.addresses) for worker in run.workers.values() if worker.host}
    return count(run.attempt.workers, "worker") + (f" on {count(len(hosts), 'host')}" if hosts else "")


def progress(run: RunState) -> str:
    if not run.leader:
        return "no report yet" if run.is_live else "no report"
    pace = run.reports_per_second if run.is_live else None
    speed = "" if not pace else f" ({pace:,.1f}/s)" if pace >= 1 else f" (one in {duration(1 / pace)})"
    made = run.leader.report + 1
    reports = f"{made:,} report{'s' * (made != 1)}"
    if not ((worker := run.workers.get(run.leader.rank)) and worker.reports):
        return f"{reports} before the restart"
    return reports + " since the restart" * bool(run.attempt.number) + speed


def checkpoint(saved: events.CheckpointStored) -> str:
    return saved.name + ("" if saved.bytes is None else f" ({size(saved.bytes)})")


def best_checkpoint(run: RunState) -> str:
    if not (best := run.best_checkpoint):
        return ""
    metric = run.start.score or ""
    extreme = "highest" if run.start.score_order == "max" else "lowest"
    return f"{best.name}, with the {extreme} {one_line(metric, _MAX_VALUE)}: {value(numbers_in(best.metrics)[metric])}"


def recovery(run: RunState, incident: Incident) -> str:
    if incident.kind == RESIZED:
        return "restarted"
    if incident.recovery_seconds is not None:
        return f"recovered in {duration(incident.recovery_seconds)}{_loss(incident)}"
    if run.is_only_watched:
        return "restarted by its launcher" if incident.attempt < run.attempt.number else "left to its launcher"
    if incident is not run.last_failure or (incident.attempt < run.attempt.number and run.phase == TRAIN):
        return "restarted"
    return "recovering" if run.is_live else "not recovered"


def _loss(incident: Incident) -> str:
    if not incident.steps_lost:
        return ""
    return f", but back at step {incident.resumed_at_step} with {count(incident.steps_lost, 'step')} lost"


def culprit(incident: Incident) -> str:
    return " on ".join(filter(None, ["" if incident.rank is None else f"rank {incident.rank}", incident.host]))


def driver(run: RunState) -> str:
    start = run.start
    who = f"process {start.pid}" + (f" on {start.host}" if start.host else "")
    if run.state == "dead" and run.is_only_watched:
        return f"{who}, which only watched the job, is gone. The job itself may have gone on."
    if run.state == "dead":
        return f"{who} is gone, and never recorded an end. It was killed, or its host went down."
    if run.state == "unknown":
        return f"{who}. This storage does not show its lock here, so ask on that host whether it lives."
    return f"{who}, only watching, for `trainwire exec`" if run.is_only_watched else f"{who}, {start.engine} engine"


def speaker(output: events.OutputLine) -> str:
    return output.host if output.rank is None else f"rank {output.rank}"


def printed(event: events.Event) -> str:
    """What `trainwire logs` prints for it, if anything."""
    match event:
        case events.OutputLine():
            return f"[{speaker(event)}] {event.text}"
        case events.WorkerRaised():
            return "\n".join(f"[rank {event.rank}] {line}" for line in event.traceback.splitlines())
        case events.NoticeGiven() | events.Stall() | events.Straggler() | events.Resized() if event.text:
            return f"trainwire: {event.text}"
        case events.Slow() | events.Wrong() | events.Stuck() | events.Unstuck() | events.ProgressResumed() if (
            event.text
        ):
            return f"trainwire: {event.text}"
        case events.RunStarted():
            return f"trainwire: run again at {moment(event.time)}"
        case events.RunEnded():
            return f"trainwire: {event.status}" + (f": {event.error}".partition("\n")[0] if event.error else "")
    return ""
