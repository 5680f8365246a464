"""What one process believes about the job that it belongs to."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from trainwire._net.report import Finding, Fix

SECRET_VARIABLE = "TRAINWIRE_SECRET"

Notify = Callable[[str], None]
Place = tuple[str, int]  # a host name or address, and a port


@dataclass(frozen=True)
class Terms:
    size: int
    rank: int
    chair: Place  # where rank 0 listens
    timeout_s: float
    note: bytes = b""  # for the chair's caller to read
    secret: bytes = field(default_factory=lambda: os.environb.get(SECRET_VARIABLE.encode(), b""), repr=False)

    def label(self, rank: int) -> str:
        return f"rank {rank}"


class MeetingError(Exception):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.headline)
        self.finding = finding


def failure(code: str, headline: str, cause: str, *fixes: str, tried: tuple[str, ...] = ()) -> MeetingError:
    return MeetingError(Finding(code, headline, cause, tuple(map(Fix, fixes)), tried=tried))
