"""What stands in for the agent protocol's pickles and paths where there is no secret, and so no trust.

Decoding checks every field. A folder is known only by a digest, which a host compares with those of its own folders.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import pickle
import re
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta, Struct

from trainwire._errors import PreemptionInfo
from trainwire._hosts.joined.messages import Count
from trainwire._net.pin import Pin
from trainwire._net.report import parse_ip
from trainwire._run.storage.checkpoint import ReportedCheckpointStatus

NEEDS_SECRET = "needs TRAINWIRE_SECRET on every host"
GIVE_SECRET_OR_DISK = "Set TRAINWIRE_SECRET on every host, or give all a storage path on a shared disk"
Port = Annotated[int, Meta(ge=0, le=0xFFFF)]
_INTERFACES = re.compile(r"[\w.,:=@+^ -]*")


class PlainHost(Struct, frozen=True, forbid_unknown_fields=True):
    """For a HostSpec."""

    gpus: list[str]
    threads: Count
    staging: bytes  # a digest of the name of the run's staging folder
    attempt: Annotated[int, Meta(ge=0)]
    has_port_range: bool


class Place(Struct, frozen=True, forbid_unknown_fields=True):
    """Those fields of a WorkerSpec that cross as they are."""

    attempt: int
    max_restarts: int
    rank: Count
    world_size: Count
    local_rank: Count
    local_world_size: Count
    node_rank: Count
    node_count: Count
    gpus: tuple[Count, ...]
    shares_gpu: bool
    pin: Pin
    store_ip: str
    store_port: Port
    store_is_first: bool

    def __post_init__(self) -> None:
        if self.store_ip:
            parse_ip(self.store_ip)
        if not all(map(_INTERFACES.fullmatch, self.pin.variables.values())):
            raise ValueError("a pin may name only interfaces")


class PlainWorker(Struct, frozen=True, forbid_unknown_fields=True):
    """For a WorkerSpec."""

    place: Place
    servers: list[Annotated[str, Meta(pattern=r"\A[\[\]0-9a-fA-F.:]+\Z")]]  # TensorFlow's, by rank
    connect_error: str
    resume_from: bytes  # a digest of the checkpoint's place in the run directory; empty if there is none


class PlainAnswer(Struct, frozen=True, forbid_unknown_fields=True):
    """For the value of an Answer. The question says which of these counts."""

    error: str = ""
    data: bytes = b""  # see `unpickled`
    checkpoints: list[tuple[str, dict[str, Any], ReportedCheckpointStatus]] = []  # with their metrics
    agreement: tuple[int, PreemptionInfo] | None = None


def digest(place: str | os.PathLike[str]) -> bytes:
    return hashlib.sha256(os.fsencode(place)).digest()


def unpickled(own_pickle: bytes) -> bytes:
    """What a worker of this host broadcasts, as MessagePack. Empty unless it comes back from that as it was."""
    with contextlib.suppress(Exception):
        value = _BuiltinsUnpickler(io.BytesIO(own_pickle)).load()
        data = msgspec.msgpack.encode(value)
        if repr(msgspec.msgpack.decode(data)) == repr(value):
            return data
    return b""


def repickled(data: bytes) -> bytes:
    return pickle.dumps(msgspec.msgpack.decode(data) if data else _Unsent())


class _BuiltinsUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("finding a class would import the user's modules into the supervisor")


class _Unsent:
    def __reduce__(self) -> tuple[Any, ...]:
        return _refuse_broadcast, ()


def _refuse_broadcast() -> NoReturn:
    raise RuntimeError(f"broadcast_from_rank_zero: anything but lists, dicts, text, bytes and numbers {NEEDS_SECRET}.")
