"""What `--json` prints. docs/watching.md has the format: add fields, and never change one."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainwire._storage.metrics import to_json_safe
from trainwire._view.curves import Curves
from trainwire._view.history import History
from trainwire._view.state import RunState

FORMAT = 1


def to_json(kind: str, fields: dict[str, Any]) -> str:
    return json.dumps(to_json_safe({"kind": f"trainwire-{kind}", "format": FORMAT, **fields}), indent=1)


def in_brief(run: RunState) -> dict[str, Any]:
    return {
        "name": run.start.name,
        "state": run.state,
        "phase": run.phase if run.is_live else None,
        "started": run.start.time,
        "seconds": run.seconds,
        "workers": run.attempt.workers,
        "restarts": run.attempt.number,
        "error": run.error or None,
    }


def listed(log: Path, run: RunState | str) -> dict[str, Any]:
    facts = in_brief(run) if isinstance(run, RunState) else {"state": "unreadable", "error": run}
    return {"name": log.parent.name, **facts, "path": str(log.parent)}


def in_full(history: History) -> dict[str, Any]:
    run = history.latest
    return {
        **in_brief(run),
        "path": str(history.folder),
        "driver": {"host": run.start.host or None, "pid": run.start.pid, "engine": run.start.engine},
        "metrics": run.leader.metrics if run.leader else None,
        "ranks": [asdict(worker) for _, worker in sorted(run.workers.items())],
        "attempts": [asdict(attempt) for attempt in run.attempts],
        "failures": [asdict(incident) for incident in run.incidents],
        "checkpoints": [
            {"name": saved.name, "time": saved.time, "bytes": saved.bytes, "metrics": saved.metrics}
            for saved in run.checkpoints.values()
        ],
        "warnings": [{"time": then, "text": text} for then, text in run.warnings],
        "earlier_runs": [in_brief(other) for other in list(history.runs)[:-1]],
        "damaged_lines": history.damaged_lines,
        **({"metric_ranges": _ranges(history.curves)} if history.curves else {}),
    }


def _ranges(curves: Curves) -> dict[str, Any]:
    return {
        name: {
            "last": curve.latest,
            "lowest": curve.low if math.isfinite(curve.low) else None,
            "highest": curve.high if math.isfinite(curve.high) else None,
            "non_finite": curve.non_finite,
        }
        for name, curve in curves.by_name.items()
    }
