"""What a run printed, replayed from its log."""

from __future__ import annotations

import json
import time
from collections.abc import Collection, Iterator
from typing import Any

from trainwire._storage.metrics import to_json_safe
from trainwire._view import events, words
from trainwire._view.history import POLL_S, History


def transcript(history: History, ranks: Collection[int], follow: bool, as_json: bool) -> Iterator[str | None]:
    """Yields None whenever it has caught up. Raises ValueError for a rank that the run never had."""
    most_workers = 0
    while True:
        for event, record in history.read(skim=["report"]):
            if isinstance(event, events.RunStarted | events.AttemptStarted):
                most_workers = max(most_workers, event.workers)
            if as_json and isinstance(event, events.Log):
                yield _as_json(record)
            elif (not ranks or getattr(event, "rank", None) in ranks) and (line := _line(history, event)):
                yield _as_json(record) if as_json else words.inert(line)
        yield None
        if history.runs and ranks and max(ranks) >= most_workers:
            raise ValueError(f"--rank {max(ranks)}: this run's ranks go from 0 to {most_workers - 1}")
        if not follow or not history.latest.may_be_live:
            return
        time.sleep(POLL_S)


def _line(history: History, event: events.Event) -> str:
    match event:
        case events.Output():
            return f"[{words.speaker(event)}] {event.text}"
        case events.WorkerRaised():
            return "\n".join(f"[rank {event.rank}] {line}" for line in event.traceback.splitlines())
        case events.Notice() | events.Stall() | events.Straggler() | events.Resized() if event.text:
            return f"trainwire: {event.text}"
        case events.Slow() | events.Stuck() | events.Unstuck() | events.Resumed() if event.text:
            return f"trainwire: {event.text}"
        case events.RunStarted() if len(history.runs) > 1:
            return f"trainwire: run again at {words.moment(event.time)}"
        case events.RunEnded():
            return f"trainwire: {event.status}" + (f": {event.error}".partition("\n")[0] if event.error else "")
    return ""


def _as_json(record: dict[str, Any]) -> str:
    return json.dumps(to_json_safe(record))
