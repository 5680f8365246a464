"""What `--json` prints. docs/formats.md has the format: add fields, and never change one."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from trainwire._run.storage.metrics import to_json_safe
from trainwire._run.view import events
from trainwire._run.view.curves import Curves
from trainwire._run.view.history import History
from trainwire._run.view.state import AttemptState, RunState, WorkerStatus

_FORMAT = 1
_UNKNOWN = dict.fromkeys(("phase", "started", "seconds", "workers", "restarts", "last_checkpoint"))
_USAGE = (
    *("host", "cpus_busy", "cpus", "memory", "memory_limit", "interface", "sent", "received"),
    *("gpus", "gpus_busy", "gpu_memory", "gpu_memory_limit"),
)


def to_json(kind: str, fields: dict[str, Any]) -> str:
    return json.dumps(to_json_safe({"kind": f"trainwire-{kind}", "format": _FORMAT, **fields}), indent=1)


def _in_brief(run: RunState, folder: Path) -> dict[str, Any]:
    return {
        "name": run.start.name,
        "path": str(folder),
        "state": run.state,
        "phase": run.phase if run.is_live else None,
        "started": run.start.time,
        "seconds": run.seconds,
        "workers": run.attempt.workers,
        "restarts": run.attempt.number,
        "last_checkpoint": run.last_checkpoint.name if run.last_checkpoint else None,
        "error": run.error or None,
    }


def listed(log: Path, run: RunState | str) -> dict[str, Any]:
    if isinstance(run, RunState):
        return _in_brief(run, log.parent)
    return {"name": log.parent.name, "path": str(log.parent), "state": "unreadable", **_UNKNOWN, "error": run}


def listed_elsewhere(name: str, host: str, folder: str, status: dict[str, Any] | None) -> dict[str, Any]:
    """A detached run, from what `status --json` has said on its host."""
    known = {field: status.get(field) for field in (*_UNKNOWN, "state", "error")} if status else {}
    return {"name": name, "path": folder, "host": host, "state": "unreachable", "error": None, **_UNKNOWN, **known}


def in_full(history: History) -> dict[str, Any]:
    run = history.latest
    return {
        **_in_brief(run, history.folder),
        "driver": {"host": run.start.host or None, "pid": run.start.pid, "engine": run.start.engine},
        **(
            _fields(run.launch, "command", "commit", "code")
            if run.launch
            else dict.fromkeys(("command", "commit", "code"))
        ),
        "metrics": run.leader.metrics if run.leader else None,
        "ranks": [_rank(worker) for _, worker in sorted(run.workers.items())],
        "attempts": [_attempt(attempt) for attempt in run.attempts],
        "failures": [
            _fields(
                incident,
                "time",
                "attempt",
                "kind",
                "rank",
                "host",
                "summary",
                "detail",
                "recovery_seconds",
                "resumed_at_step",
                "steps_lost",
            )
            for incident in run.incidents
        ],
        "checkpoints": [_fields(saved, "name", "time", "bytes", "metrics") for saved in run.checkpoints.values()],
        "best_checkpoint": run.best_checkpoint.name if run.best_checkpoint else None,
        "goodput": None if run.goodput_share is None else {"share": run.goodput_share, "exact": run.goodput.is_exact},
        "stuck": stuck_fields(run.stuck) if run.stuck else None,
        "wrong": [wrong_fields(finding) for finding in run.wrong],
        "steps": steps_fields(run.steps) if run.steps else None,
        "hosts": [{"time": then, **_fields(usage, *_USAGE)} for then, usage in run.usage_by_host],
        "warnings": [{"time": then, "text": text} for then, text in run.warnings],
        "earlier_runs": [_in_brief(other, history.folder) for other in history.runs[:-1]],
        "damaged_lines": history.damaged_lines,
    }


def _fields(source: object, *names: str) -> dict[str, Any]:
    """By name, so that a field which the views gain does not become a promise."""
    return {name: getattr(source, name) for name in names}


def _rank(worker: WorkerStatus) -> dict[str, Any]:
    return {
        **_fields(worker, "rank", "host", "addresses", "device", "pid"),
        "state": "failed" if worker.has_failed else worker.state,
        "cause": worker.state if worker.has_failed else None,
        **_fields(worker, "reports", "last_report", "metrics"),
    }


def wrong_fields(wrong: events.Wrong) -> dict[str, Any]:
    return _fields(wrong, "time", "kind", "cause", "step", "ranks", "text")


def stuck_fields(stuck: events.Stuck) -> dict[str, Any]:
    return _fields(stuck, "time", "cause", "ranks", "place", "certain", "text")


def steps_fields(steps: events.Steps) -> dict[str, Any]:
    ranks = [{"rank": one.rank, "host": one.host, **one.shares} for one in steps.ranks]
    return {
        **_fields(steps, "time", "step_s", "one_host_speed", "cause", "text"),
        "split": steps.split.shares,
        "ranks": ranks,
    }


def _attempt(attempt: AttemptState) -> dict[str, Any]:
    phases = [_fields(span, "phase", "start", "seconds") for span in attempt.phases]
    return {**_fields(attempt, "number", "workers"), "phases": phases}


def metric_ranges(curves: Curves) -> dict[str, Any]:
    return {
        name: {
            "last": +curve.latest,  # the sign makes a boolean a number
            "lowest": +curve.low if math.isfinite(curve.low) else None,
            "highest": +curve.high if math.isfinite(curve.high) else None,
            "non_finite": curve.non_finite,
        }
        for name, curve in curves.by_name.items()
    }
