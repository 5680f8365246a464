"""Reads the small JSON files that carry their version as `format`."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol, TypeVar

import msgspec


class _Versioned(Protocol):
    @property
    def format(self) -> int: ...


_Record = TypeVar("_Record", bound=_Versioned)


def read_record(path: Path, kind: type[_Record], known_format: int) -> _Record | None:
    """None if the file cannot be opened."""
    try:
        record = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=kind)
    except OSError:
        return None
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if record.format != known_format:
        raise ValueError(f"{path} has format {record.format}, and this trainwire reads {known_format}")
    return record
