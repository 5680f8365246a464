"""Collectives for control data, under any framework. They go through the driver, so keep them off the step."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any, TypeVar

import msgspec

from trainwire._agent.protocol.events import NEEDS_SECRET, Meet, Value
from trainwire._agent.worker.session import current_session
from trainwire._supervisor.pickling import pack

__all__ = ["barrier", "broadcast_from_rank_zero"]

_T = TypeVar("_T")
_MAX_BYTES = 64 << 20


def barrier() -> None:
    """Returns once every worker has called it."""
    current_session("barrier").link.ask(Meet("barrier"), "barrier")


def broadcast_from_rank_zero(data: _T) -> _T:
    """Every worker must call it, and gets rank 0's `data`, which may be up to 64 MiB when pickled."""
    name = "broadcast_from_rank_zero"
    session = current_session(name)
    sent = Value()
    if session.spec.rank == 0:
        has_secret = bool(session.spec.state_key)
        sent = Value(payload=pack(data)) if has_secret else _plain_if_possible(data)
    if (size := len(sent.plain or sent.payload)) > _MAX_BYTES:
        raise ValueError(f"{name}: {size >> 20} MiB is past the limit of 64. Use the framework's own broadcast.")
    value = session.link.ask(Meet(name, sent), name)
    if not (value.plain or value.payload):
        raise RuntimeError(f"{name}: anything but lists, dicts, text, bytes and numbers {NEEDS_SECRET}.")
    received: _T = pickle.loads(value.payload) if value.payload else msgspec.msgpack.decode(value.plain)
    return received


def _plain_if_possible(data: object) -> Value:
    with contextlib.suppress(OverflowError, UnicodeError, RecursionError):
        if _is_plain(data):
            return Value(msgspec.msgpack.encode(data))
    return Value(payload=pack(data))


def _is_plain(data: Any) -> bool:
    """Whether it comes back from MessagePack as it was, which a tuple or a subclass does not."""
    if type(data) is dict:
        return all(map(_is_plain, data)) and all(map(_is_plain, data.values()))
    if type(data) is list:
        return all(map(_is_plain, data))
    return type(data) in (type(None), bool, int, float, str, bytes)
