"""The run's record: one JSON object a line, only ever appended to. docs/runs.md has the format."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainwire._storage.metrics import from_json_safe, to_json_safe

FORMAT = 1


class EventLog:
    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b")
        if self._file.seek(0, os.SEEK_END) == 0:
            self.append("log", format=FORMAT)
            self.flush()
            return
        self._file.seek(-1, os.SEEK_END)
        if self._file.read(1) != b"\n":  # the last writer was killed in mid-line
            self._file.write(b"\n")

    def append(self, event: str, at: float | None = None, **fields: Any) -> None:
        record = {"event": event, "time": round(at or time.time(), 6), **to_json_safe(fields)}
        self._file.write(json.dumps(record, allow_nan=False).encode() + b"\n")

    def flush(self, durably: bool = False) -> None:
        self._file.flush()
        if durably:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    """Skips a line that a crash tore. Raises ValueError for a file that is not our log, or is newer."""
    with path.open("rb") as file:
        for number, line in enumerate(file):
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            is_event = isinstance(record, dict) and "event" in record
            if number == 0 and not (is_event and record["event"] == "log"):
                raise ValueError(f"{path} is not a trainwire event log")
            if number == 0 and record.get("format") != FORMAT:
                raise ValueError(f"{path} has format {record.get('format')!r}, and this trainwire reads {FORMAT}")
            if is_event:
                yield from_json_safe(record)
