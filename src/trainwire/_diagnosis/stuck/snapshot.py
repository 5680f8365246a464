"""All that was observed of a job that stood still or crashed, and the file that holds it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from trainwire._agent.protocol.records import Frame, Records
from trainwire._run.storage.run_directory import STUCK_FILE

FORMAT = 1
_KIND = "trainwire-stuck"
_MAX_BYTES = 1 << 30

State = Literal["running", "waiting", "stopped", "holds-gil", "unreachable", "returned", "raised", "dead"]


class RankState(msgspec.Struct, frozen=True, omit_defaults=True):
    host: str
    state: State
    frames: tuple[Frame, ...] = ()  # of its main thread, as last seen; innermost last
    records: Records | None = None
    waits_in: str = ""
    still_s: float = 0.0
    blocked_s: float = 0.0  # how long nothing but one of the job's own workers could have woken it
    loading_s: float = 0.0  # how long it has been in a data loader without a break
    exit_code: int = 0  # negative for a signal, and 0 if it is not known
    out_of_memory: bool = False
    loader_frames: tuple[Frame, ...] = ()  # of a process of the DataLoader for which it waits


class StallSnapshot(msgspec.Struct, frozen=True, kw_only=True):
    kind: str = _KIND
    format: int = FORMAT
    seconds: float  # without progress
    has_crashed: bool = False
    link_fault: str | None = None  # empty if the links work, and None if they have not been checked since
    ranks: Annotated[tuple[RankState, ...], msgspec.Meta(min_length=1)]


class _Header(msgspec.Struct):
    kind: Literal["trainwire-stuck"]
    format: int


def encode(snapshot: StallSnapshot) -> bytes:
    return msgspec.json.encode(snapshot)


def load(path: str | os.PathLike[str]) -> StallSnapshot:
    """Raises OSError, or ValueError with the cause."""
    if Path(path).stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is larger than 1 GiB, so it is not a {STUCK_FILE}.")
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        if (found := msgspec.json.decode(text, type=_Header).format) <= FORMAT:
            return msgspec.json.decode(text, type=StallSnapshot)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not a whole {STUCK_FILE}: {error}.") from None
    raise ValueError(f"{path} has format {found}, and this trainwire reads up to {FORMAT}. Upgrade trainwire.")


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost of the user's, if there is any."""
    return next((frame for frame in reversed(frames) if frame.is_users), frames[-1] if frames else None)


def place_of(frames: Sequence[Frame]) -> str:
    frame = users_frame(frames)
    return f"{os.path.basename(frame.file)}:{frame.line}" if frame else ""
