"""Sets runs side by side, for `show` as text and as a page."""

from __future__ import annotations

import difflib
import math
import shlex
from collections.abc import Callable, Sequence

from trainwire._run.view import words
from trainwire._run.view.curves import Curve
from trainwire._run.view.history import History
from trainwire._run.view.state import RunState

_LEVELS = "▁▂▃▄▅▆▇█"
_WIDTH = 32
_FACTS: dict[str, Callable[[RunState], str]] = {
    "state": lambda run: run.state,
    "started": lambda run: words.moment(run.start.time),
    "time": lambda run: words.duration(run.seconds),
    "size": words.size_of_run,
    "commit": lambda run: run.launch.commit[:10] if run.launch else "",
    "code": lambda run: run.launch.code[:10] if run.launch else "",
    "a step takes": lambda run: words.step_time(run.steps.step_s) if run.steps and run.steps.step_s else "",
    "reports a second": lambda run: f"{pace:.3g}" if (pace := run.reports_per_second) else "",
    "goodput": words.goodput,
    "restarts": lambda run: str(run.attempt.number),
}


def names(histories: Sequence[History]) -> list[str]:
    """Their folders, where two runs have one name."""
    own = [history.latest.start.name for history in histories]
    return own if len(set(own)) == len(own) else [str(history.folder) for history in histories]


def command(run: RunState) -> str:
    return shlex.join(run.launch.command) if run.launch and run.launch.command else "not recorded"


def facts(histories: Sequence[History]) -> list[list[str]]:
    """With its heading."""
    rows = [[title, *(tell(history.latest) for history in histories)] for title, tell in _FACTS.items()]
    return [["run", *names(histories)], *rows]


def differences(histories: Sequence[History]) -> list[str]:
    """The words of each command that the first lacks, and the other way round."""
    first, *others = (list(one.latest.launch.command) if one.latest.launch else [] for one in histories)
    lines = []
    for name, other in zip(names(histories)[1:], others, strict=True):
        changes = []
        for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, first, other, False).get_opcodes():
            flag = first[start - 1 : start] if start and first[start - 1].startswith("-") and kind == "replace" else []
            old, new = (" ".join(flag + part) for part in (first[start:end], other[new_start:new_end]))
            if kind != "equal" and not (old.startswith("--name") and end - start == 1):
                changes.append(f"`{new}` for `{old}`" if old and new else f"`{new}`" if new else f"no `{old}`")
        lines += [f"{name} has {', '.join(changes)}"] if changes else []
    return lines


def curves(histories: Sequence[History]) -> dict[str, dict[str, Curve]]:
    """By metric, and then by run."""
    found: dict[str, dict[str, Curve]] = {}
    for name, history in zip(names(histories), histories, strict=True):
        for metric, curve in history.curves.by_name.items():
            found.setdefault(metric, {})[name] = curve
    return found


def sparklines(some: Sequence[Curve]) -> list[str]:
    """All on one scale, in both directions."""
    low, high = min(curve.low for curve in some), max(curve.high for curve in some)
    stride = math.ceil(max(curve.buckets[-1].last for curve in some) / _WIDTH)
    lines = []
    for curve in some:
        columns: dict[int, list[float]] = {}
        for bucket in curve.buckets:
            mean = bucket.total / bucket.count if bucket.count else math.nan
            columns.setdefault((bucket.first - 1) // stride, []).append(mean)
        shares = [(sum(means) / len(means) - low) / (high - low or 1) for means in columns.values()]
        lines.append("".join("?" if math.isnan(share) else _LEVELS[round(7 * min(share, 1))] for share in shares))
    return lines
