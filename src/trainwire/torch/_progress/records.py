"""Labelled pieces of state, as they lie in a host's held memory and travel between hosts."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import socket
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from trainwire._agent.resources import memory_in_use
from trainwire._agent.worker.held_memory import HeldMemory
from trainwire._background import Notify
from trainwire.torch._progress.packing import Meshes, Packed, bytes_of, describe, fill, freeze, local_part, pack, unpack

ReadInto = Callable[[memoryview], object]  # fills all of it, or raises
# whole: all that a DDP job has. snapshot: all that one rank has. own, forward: see `Survivor`.
Kind = Literal["whole", "snapshot", "own", "forward"]

_PREFIX = struct.Struct("!QQQQ")  # a checksum of the front, then the sizes of the label, the skeleton and the tensors
_REACHED = struct.Struct("!qqq")  # which Progress, the attempt, the step. No record is as short.
_NOTE = struct.Struct("!qqqq")
_PIECE_BYTES = 1 << 20
_WORTH_CHECKING_BYTES = 1 << 26


class NoRoomError(OSError):
    """The user has been told."""


class Label(msgspec.Struct, frozen=True, array_like=True):
    kind: Kind
    serial: int  # which of the script's Progress objects
    attempt: int
    world_size: int
    rank: int
    step: int
    slot: int = 0  # it replaces the rank's earlier record of its kind in this slot
    updates: int = 0
    earlier_step: int = -1
    checksum: int = 0


class Front(NamedTuple):
    """A record up to its tensors."""

    label: Label
    skeleton: bytes
    tensor_bytes: int
    raw: bytes


class Records:
    """With the run's key, only its holders can send a record. Without it, records hold no pickle that anyone loads."""

    def __init__(self, key: bytes, meshes: Meshes) -> None:
        self.key = key
        self._meshes = meshes

    def pack(self, state: Any) -> Packed:
        return pack(state, may_pickle=bool(self.key))

    def front(self, label: Label, packed: Packed) -> bytes:
        name = msgspec.msgpack.encode(label)
        content = name + packed.skeleton
        size = sum(tensor.nbytes for tensor in packed.tensors)
        return _PREFIX.pack(zlib.crc32(content), len(name), len(packed.skeleton), size) + content

    def read_front(self, read_into: ReadInto) -> Front:
        """Raises ValueError for one that is half written."""
        prefix = read_bytes(read_into, _PREFIX.size)
        checksum, label_bytes, skeleton_bytes, tensor_bytes = _PREFIX.unpack(prefix)
        content = read_bytes(read_into, label_bytes + skeleton_bytes)
        if not label_bytes or checksum != zlib.crc32(content):
            raise ValueError("the state is only half written")
        label = msgspec.msgpack.decode(content[:label_bytes], type=Label)
        return Front(label, content[label_bytes:], tensor_bytes, prefix + content)

    def read(self, read_into: ReadInto) -> Any:
        skeleton = self.read_front(read_into).skeleton
        return unpack(skeleton, bool(self.key), self._meshes, lambda _, tensor: fill(local_part(tensor), read_into))

    def freeze(self, part: Any) -> bytes:
        """For the small parts of a record, which are copied at once."""
        return freeze(part) if self.key else describe(part)

    def thaw(self, frozen: bytes, is_own: bool) -> Any:
        """`is_own`: it comes from the user's storage, not from another host."""
        return unpack(frozen, is_own or bool(self.key), self._meshes)

    def refreeze(self, frozen: bytes, is_own: bool) -> bytes:
        """Before it is passed on. Or a peer's bytes could get into a checkpoint unread, where they would be trusted."""
        return self.freeze(self.thaw(frozen, is_own)) if frozen and not self.key else frozen


class HeldRecords:
    """This host's records: those that earlier workers left, and this worker's own."""

    def __init__(self, memory: HeldMemory, records: Records, serial: int, attempt: int, warn: Notify) -> None:
        self.inherited: dict[Label, int] = {}
        self.reached = (-1, 0)  # the latest attempt that made a step here, and the furthest step that it began
        self._memory = memory
        self._serial = serial
        self._attempt = attempt
        self._warn = warn
        self._stale: list[int] = []
        self._reached_file = -1
        self._reached_map: mmap.mmap | None = None
        self._slots: dict[tuple[str, int, int], int] = {}
        for fd in memory.inherited:
            if self._look_at(fd, records) <= serial:
                self._stale.append(fd)

    def write(self, label: Label, front: bytes, body: Sequence[Any] | Iterator[Any] = ()) -> int:
        """The front goes in last, so a worker may be killed at any moment. Returns the file."""
        fd, offset = self._file(label.kind, label.rank, label.slot), len(front)
        if body:
            self._check_room(_PREFIX.unpack_from(front)[-1] - _size(fd))
            os.pwrite(fd, bytes(_PREFIX.size), 0)
        for piece in body:
            offset = _write_all(fd, piece, offset)
        _write_all(fd, front, 0)
        return fd

    def note_reached(self, step: int) -> None:
        if self._reached_map is None:  # at every step, so with no system call
            os.ftruncate(fd := self._file("reached", 0, 0), _REACHED.size)
            self._reached_map = mmap.mmap(fd, _REACHED.size)
        self._reached_map[:] = _REACHED.pack(self._serial, self._attempt, step)

    @contextlib.contextmanager
    def unless_host_has(self, label: Label) -> Iterator[bool]:
        """Says whether to write it, so that a host holds one copy. If its writer dies, the next rank's turn comes."""
        shared, newness = self._memory.shared, (label.updates, label.step)
        fcntl.lockf(shared, fcntl.LOCK_EX)
        try:
            noted = (self._attempt, self._serial, *newness)
            there = [(old.updates, old.step) for old, fd in self.inherited.items() if old.kind == "whole" and _size(fd)]
            is_needed = noted > _NOTE.unpack(os.pread(shared, _NOTE.size, 0) or _NOTE.pack(-1, 0, 0, 0))
            is_needed = is_needed and newness not in there
            yield is_needed
            if is_needed:
                os.pwrite(shared, _NOTE.pack(*noted), 0)
        finally:
            fcntl.lockf(shared, fcntl.LOCK_UN)

    def drop_unneeded(self, chosen: Label | None) -> None:
        """Or a job that fails again and again at one step would leave more with each attempt."""
        newest = {}
        for label in sorted(self.inherited, key=lambda label: label.attempt):
            if label.kind != "snapshot" or (chosen and (label.step, label.attempt) == (chosen.step, chosen.attempt)):
                newest[label.kind, label.world_size, label.rank, label.step, label.updates] = self.inherited[label]
        needed = {*newest.values(), self._reached_file}
        for fd in [fd for fd in self._stale if fd not in needed]:
            os.ftruncate(fd, 0)

    def drop_inherited(self) -> None:
        while self._stale:
            os.ftruncate(self._stale.pop(), 0)

    def drop_own(self) -> None:
        self._reached_map = None
        for fd in list(self._slots.values()):
            os.ftruncate(fd, 0)

    def _check_room(self, more: int) -> None:
        """Or the kernel would kill a worker for it. Other ranks may be asking at the same time."""
        if more > _WORTH_CHECKING_BYTES:
            used, most = memory_in_use()
            if more > (most - used) / 2:
                self._warn(
                    f"Progress keeps no state in the memory of {socket.gethostname()}: {more / 1e9:.1f} GB is over "
                    "half of what is free. A restart may go back to the last checkpoint."
                )
                raise NoRoomError

    def _file(self, *slot: Any) -> int:
        if slot not in self._slots:
            self._slots[slot] = self._memory.new_file()
        return self._slots[slot]

    def _look_at(self, fd: int, records: Records) -> int:
        """Returns which Progress it belongs to."""
        if len(data := os.pread(fd, _PREFIX.size, 0)) == _REACHED.size:
            serial, attempt, step = _REACHED.unpack(data)
            if serial == self._serial and (attempt, step) > self.reached:
                self.reached, self._reached_file = (attempt, step), fd
            return int(serial)
        try:
            label = records.read_front(file_reader(fd)).label
        except (ValueError, EOFError):
            return -1
        if label.serial == self._serial:
            self.inherited[label] = fd
        return label.serial


def body_of(packed: Packed) -> Iterator[memoryview]:
    return (bytes_of(tensor) for tensor in packed.tensors if tensor.numel())


def file_reader(fd: int) -> ReadInto:
    """It has an offset of its own, since other processes share the file's."""
    offset = 0

    def read_into(view: memoryview) -> None:
        nonlocal offset
        while view:
            if not (count := os.preadv(fd, [view], offset)):
                raise EOFError("the held state ends early")
            view, offset = view[count:], offset + count

    return read_into


def read_pieces(read_into: ReadInto, size: int) -> Iterator[memoryview]:
    """Each is good until the next."""
    buffer = memoryview(bytearray(min(size, _PIECE_BYTES)))
    for start in range(0, size, _PIECE_BYTES):
        read_into(piece := buffer[: size - start])
        yield piece


def read_bytes(read_into: ReadInto, size: int) -> bytes:
    """In pieces, so that a wrong size takes no more memory than there is data."""
    return b"".join(map(bytes, read_pieces(read_into, size)))


def _write_all(fd: int, data: Any, offset: int) -> int:
    view = memoryview(data)
    while view:
        count = os.pwrite(fd, view, offset)
        view, offset = view[count:], offset + count
    return offset


def _size(fd: int) -> int:
    return os.fstat(fd).st_size
