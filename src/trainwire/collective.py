"""Collectives for control data, under any framework. They go through the driver, so keep them off the step."""

from __future__ import annotations

import pickle
from typing import TypeVar

from trainwire._agent.protocol.events import Meet
from trainwire._agent.worker.session import current_session
from trainwire._supervisor.pickling import pack

__all__ = ["barrier", "broadcast_from_rank_zero"]

_T = TypeVar("_T")
_MAX_BYTES = 64 << 20


def barrier() -> None:
    """Returns once every worker has called it."""
    current_session("barrier").link.ask(Meet("barrier", b""), "barrier")


def broadcast_from_rank_zero(data: _T) -> _T:
    """Every worker must call it, and gets rank 0's `data`, which may be up to 64 MiB when pickled."""
    name = "broadcast_from_rank_zero"
    session = current_session(name)
    packed = pack(data) if session.spec.rank == 0 else b""
    if len(packed) > _MAX_BYTES:
        raise ValueError(f"{name}: {len(packed) >> 20} MiB is past the limit of 64. Use the framework's own broadcast.")
    received: _T = pickle.loads(session.link.ask(Meet(name, packed), name))
    return received
