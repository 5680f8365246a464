"""The answer of `trainwire why`, as the fields of its document."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trainwire._diagnosis import stuck
from trainwire._run.view.documents import steps_fields, stuck_fields
from trainwire._run.view.state import RunState

_NOT_YET = "There is no verdict yet. One on speed needs about 10 seconds of steps."
_NEVER = "There is no verdict: the run was not stuck when it ended, and too few steps were seen to judge its speed."


def of_run(run: RunState) -> dict[str, Any]:
    answer: dict[str, Any] = {"name": run.start.name, "state": run.state}
    if run.stuck:
        return answer | {"verdict": "stuck"} | stuck_fields(run.stuck)
    if run.steps:
        answer |= {"verdict": "fine" if run.steps.cause == "fine" else "slow"} | steps_fields(run.steps)
    else:
        answer |= {"verdict": None, "text": _NOT_YET if run.may_be_live else _NEVER}
    if failure := run.error.partition("\n")[0]:
        answer["text"] += f"\nThe run failed: {failure}"
    return answer


def replayed(file: Path) -> dict[str, Any]:
    try:
        verdict = stuck.analyse(stuck.load(file))
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    fields = {"cause": verdict.cause, "ranks": verdict.ranks, "place": verdict.place, "certain": verdict.is_certain}
    return {"verdict": "stuck", **fields, "text": stuck.render(verdict)}
