"""Records, which are labelled pieces of state: how a host holds them, and how they reach the ranks that need them."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import secrets
import socket
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from trainwire._agent.protocol.events import Source
from trainwire._agent.resources import memory_in_use
from trainwire._agent.worker.held_memory import HeldMemory
from trainwire._agent.worker.specs import WorkerSpec
from trainwire._agent.worker.threads import Latch, start_thread
from trainwire._background import Notify
from trainwire._link.connection import Connection
from trainwire._link.listener import Listener
from trainwire._net.probe import sockets
from trainwire.torch._progress.pinned_buffer import PinnedBuffer
from trainwire.torch._progress.serialization import (
    Meshes,
    PackedState,
    bytes_of,
    describe,
    fill,
    freeze,
    local_part,
    pack,
    unpack,
)
from trainwire.torch._progress.state import TrainingState
from trainwire.torch._store_group import StoreGroup

_CONNECT_S = 20.0
_SILENCE_S = 600.0
_DONE = b"."

ReadInto = Callable[[memoryview], object]  # fills all of it, or raises
# whole: all that a DDP job has. snapshot: all that one rank has. own, forward: see `JustInTimeSnapshot`.
RecordKind = Literal["whole", "snapshot", "own", "forward"]

_PREFIX = struct.Struct("!QQQQ")  # a checksum of the front, then the sizes of the label, the skeleton and the tensors
_REACHED = struct.Struct("!qqq")  # which Progress, the attempt, the step. No record is as short.
_NOTE = struct.Struct("!qqqq")
_PIECE_BYTES = 1 << 20
_WORTH_CHECKING_BYTES = 1 << 26


class NoRoomError(OSError):
    """The user has been told."""


class RecordLabel(msgspec.Struct, frozen=True, array_like=True):
    kind: RecordKind
    serial: int  # which of the script's Progress objects
    attempt: int
    world_size: int
    rank: int
    step: int
    slot: int = 0  # it replaces the rank's earlier record of its kind in this slot
    updates: int = 0
    earlier_step: int = -1
    checksum: int = 0
    is_shared: bool = False  # a trainer's: its weights serve every rank
    note: str = ""  # a trainer's


class RecordFront(NamedTuple):
    """A record up to its tensors."""

    label: RecordLabel
    skeleton: bytes
    tensor_bytes: int
    raw: bytes


class RecordCodec:
    """With the run's key, only its holders can send a record. Without it, records hold no pickle that anyone loads."""

    def __init__(self, key: bytes, meshes: Meshes) -> None:
        self.key = key
        self.meshes = dict(meshes)

    def pack(self, state: Any) -> PackedState:
        return pack(state, may_pickle=bool(self.key))

    def front(self, label: RecordLabel, packed: PackedState) -> bytes:
        name = msgspec.msgpack.encode(label)
        content = name + packed.skeleton
        size = sum(tensor.nbytes for tensor in packed.tensors)
        return _PREFIX.pack(zlib.crc32(content), len(name), len(packed.skeleton), size) + content

    def read_front(self, read_into: ReadInto) -> RecordFront:
        """Raises ValueError for one that is half written."""
        prefix = read_bytes(read_into, _PREFIX.size)
        checksum, label_bytes, skeleton_bytes, tensor_bytes = _PREFIX.unpack(prefix)
        content = read_bytes(read_into, label_bytes + skeleton_bytes)
        if not label_bytes or checksum != zlib.crc32(content):
            raise ValueError("the state is only half written")
        label = msgspec.msgpack.decode(content[:label_bytes], type=RecordLabel)
        return RecordFront(label, content[label_bytes:], tensor_bytes, prefix + content)

    def read(self, read_into: ReadInto) -> Any:
        skeleton = self.read_front(read_into).skeleton
        return unpack(skeleton, bool(self.key), self.meshes, lambda _, tensor: fill(local_part(tensor), read_into))

    def freeze(self, part: Any) -> bytes:
        """For the small parts of a record, which are copied at once."""
        return freeze(part) if self.key else describe(part)

    def thaw(self, frozen: bytes, is_own: bool) -> Any:
        """`is_own`: it comes from the user's storage, not from another host."""
        return unpack(frozen, is_own or bool(self.key), self.meshes)

    def refreeze(self, frozen: bytes, is_own: bool) -> bytes:
        """Before it is passed on. Or a peer's bytes could get into a checkpoint unread, where they would be trusted."""
        return self.freeze(self.thaw(frozen, is_own)) if frozen and not self.key else frozen


class HeldRecords:
    """This host's records: those that earlier workers left, and this worker's own."""

    def __init__(
        self, memory: HeldMemory, codec: RecordCodec, serial: int, attempt: int, warn: Notify, is_in_order: bool = True
    ) -> None:
        """`is_in_order`: records with a lower serial number are of stages that are over."""
        self.inherited: dict[RecordLabel, int] = {}
        self.other_notes: list[str] = []
        self.reached = (-1, 0)  # the latest attempt that made a step here, and the furthest step that it began
        self._memory = memory
        self._serial = serial
        self._attempt = attempt
        self._warn = warn
        self._stale: list[int] = []
        self._reached_file = -1
        self._reached_map: mmap.mmap | None = None
        self._pinned = PinnedBuffer()
        self._slots: dict[tuple[str, int, int], int] = {}
        for fd in memory.inherited:
            if (owner := self._look_at(fd, codec)) in (-1, serial) or (is_in_order and owner < serial):
                self._stale.append(fd)

    def write(self, label: RecordLabel, front: bytes, body: Sequence[Any] | Iterator[Any] = ()) -> int:
        """The front goes in last, so a worker may be killed at any moment. Returns the file."""
        fd, offset = self._file(label.kind, label.rank, label.slot), len(front)
        if body:
            self._check_room(_PREFIX.unpack_from(front)[-1] - _size(fd))
            os.pwrite(fd, bytes(_PREFIX.size), 0)
        for piece in body:
            offset = _write_all(fd, piece, offset)
        _write_all(fd, front, 0)
        return fd

    def write_state(self, label: RecordLabel, front: bytes, packed: PackedState) -> int:
        with contextlib.closing(self._pinned.pieces_of(packed.tensors)) as body:
            return self.write(label, front, body)

    def note_reached(self, step: int) -> None:
        if self._reached_map is None:  # at every step, so with no system call
            os.ftruncate(fd := self._file("reached", 0, 0), _REACHED.size)
            self._reached_map = mmap.mmap(fd, _REACHED.size)
        self._reached_map[:] = _REACHED.pack(self._serial, self._attempt, step)

    @contextlib.contextmanager
    def unless_host_has(self, label: RecordLabel) -> Iterator[bool]:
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

    def drop_unneeded(self, chosen: RecordLabel | None) -> None:
        """Or a job that fails again and again at one step would leave more with each attempt."""
        newest = {}
        for label in sorted(self.inherited, key=lambda label: label.attempt):
            if label.kind != "snapshot" or (chosen and (label.step, label.attempt) == (chosen.step, chosen.attempt)):
                newest[label.kind, label.world_size, label.rank, label.step, label.updates] = self.inherited[label]
        needed = {*newest.values(), self._reached_file}
        for fd in [fd for fd in self._stale if fd not in needed]:
            os.ftruncate(fd, 0)

    def keep_only(self, point: int | None) -> None:
        """For a trainer: of the inherited records, those of the point that it goes on from."""
        needed = {fd for label, fd in self.inherited.items() if point in (label.updates, label.earlier_step)}
        for fd in set(self._stale) - needed - {self._reached_file}:
            os.ftruncate(fd, 0)

    def discard(self, label: RecordLabel) -> None:
        os.pwrite(self._file(label.kind, label.rank, label.slot), bytes(_PREFIX.size), 0)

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
                    f"no state is kept in the memory of {socket.gethostname()}: {more / 1e9:.1f} GB is over "
                    "half of what is free. A restart may go back to the last checkpoint."
                )
                raise NoRoomError

    def _file(self, *slot: Any) -> int:
        if slot not in self._slots:
            self._slots[slot] = self._memory.new_file()
        return self._slots[slot]

    def _look_at(self, fd: int, codec: RecordCodec) -> int:
        """Returns which Progress it belongs to."""
        if len(data := os.pread(fd, _PREFIX.size, 0)) == _REACHED.size:
            serial, attempt, step = _REACHED.unpack(data)
            if serial == self._serial and (attempt, step) > self.reached:
                self.reached, self._reached_file = (attempt, step), fd
            return int(serial)
        try:
            label = codec.read_front(file_reader(fd)).label
        except (ValueError, EOFError):
            return -1
        if label.serial == self._serial:
            self.inherited[label] = fd
        elif label.note and label.kind != "own":
            self.other_notes.append(label.note)
        return label.serial


def body_of(packed: PackedState) -> Iterator[memoryview]:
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


class PeerAddress(msgspec.Struct, frozen=True, array_like=True):
    ip: str
    port: int
    token: bytes  # anyone who reaches the process group's store can read it, so the run's key counts too


class RecordServer:
    """A caller either asks for a record, or from then on sends copies of its own. It listens only while ranks start."""

    def __init__(self, spec: WorkerSpec, held: HeldRecords, codec: RecordCodec) -> None:
        self.pass_on: Callable[[], Iterable[Any]] = tuple  # the pieces of a record that this rank is itself fetching
        self._held = held
        self._codec = codec
        ip, token = spec.pin.ips[0], secrets.token_bytes(16)
        self._listener = Listener(
            sockets.listen_within(ip, spec.pin.ports),
            codec.key + token,
            self._serve,
            start_thread=start_thread,
            admission_s=_CONNECT_S,
        )
        self.address = PeerAddress(ip, self._listener.port, token)

    def stop_listening(self) -> None:
        self._listener.close()

    def _serve(self, connection: Connection) -> None:
        wanted = connection.receive(RecordLabel | None)
        connection.admit()
        with contextlib.suppress(EOFError, ValueError):  # the caller has the error to report
            if wanted is None:
                connection.write(_DONE)
                self._keep_copies(connection)
            elif wanted in self._held.inherited:
                _send_file(connection, self._held.inherited[wanted])
            else:
                for piece in self.pass_on():
                    connection.write(piece)

    def _keep_copies(self, connection: Connection) -> None:
        while True:
            front = self._codec.read_front(connection.read_into)
            body = read_pieces(connection.read_into, front.tensor_bytes) if front.tensor_bytes else ()
            self._held.write(front.label, front.raw, body)
            if front.label.kind == "snapshot":
                connection.write(_DONE)


class RecordMirror:
    """Sends copies of this rank's records to a rank on another host."""

    def __init__(self, address: PeerAddress, key: bytes) -> None:
        self._connection = _call(address, key, None)
        self._connection.read(len(_DONE))
        self._connection.admit()  # a host that stays silent ends the attempt

    def send(self, front: bytes) -> None:
        with contextlib.suppress(OSError):  # that rank has died, which the script is about to learn
            self._connection.write(front)

    def send_snapshot(self, fd: int, size: int) -> None:
        """Returns once the other host has it all."""
        _send_file(self._connection, fd, size)
        self._connection.read(len(_DONE))

    def close(self) -> None:
        self._connection.close()


@contextlib.contextmanager
def fetching(address: PeerAddress, label: RecordLabel, key: bytes) -> Iterator[ReadInto]:
    try:
        with contextlib.closing(_call(address, key, label)) as connection:
            connection.admit(_SILENCE_S)
            yield connection.read_into
    except (OSError, EOFError) as error:
        # In Gloo's words, by which the run knows that a peer's death would explain it.
        raise RuntimeError(f"Read error: Progress cannot fetch its state from {address.ip}: {error}") from error


def _call(address: PeerAddress, key: bytes, wanted: RecordLabel | None) -> Connection:
    connection = Connection.dial(address.ip, address.port, key + address.token, _CONNECT_S, _CONNECT_S)
    connection.send(wanted)
    return connection


def _send_file(connection: Connection, fd: int, size: int = 0) -> None:
    for piece in read_pieces(file_reader(fd), size or os.fstat(fd).st_size):
        connection.write(piece)


class _RankInventory(msgspec.Struct, frozen=True, array_like=True):
    host: int
    address: PeerAddress | None
    labels: list[RecordLabel]  # only from a host's first rank
    reached: tuple[int, int]


class StateTransfer:
    """Tells the ranks what each host holds, and brings each its records. Making one waits for every rank."""

    def __init__(self, spec: WorkerSpec, group: StoreGroup, held: HeldRecords, codec: RecordCodec) -> None:
        self._rank = group.rank
        self._host = spec.node_rank
        self._held = held
        self._codec = codec
        self._whole: tuple[RecordLabel, Any] | None = None
        self._has_whole = Latch()
        self._server = None
        if spec.node_count > 1 and group.size > 1:
            self._server = RecordServer(spec, held, codec)
            self._server.pass_on = self._pass_on
        labels = list(held.inherited) if spec.local_rank == 0 else []
        own = _RankInventory(self._host, self._server.address if self._server else None, labels, held.reached)
        self._members = group.gather(own, _RankInventory)
        self._ranks_on: dict[int, list[int]] = defaultdict(list)
        self._holders: dict[RecordLabel, list[int]] = defaultdict(list)
        for rank, member in enumerate(self._members):
            self._ranks_on[member.host].append(rank)
            for label in member.labels:
                self._holders[label].append(rank)

    @property
    def labels(self) -> list[RecordLabel]:
        return list(self._holders)

    @property
    def last_attempt(self) -> int:
        """That made a step, as far as the hosts know. -1 if none did."""
        return max(member.reached for member in self._members)[0]

    @property
    def reached(self) -> int | None:
        """The furthest step that the last attempt began, if any host knows."""
        attempt, step = max(member.reached for member in self._members)
        return step if attempt >= 0 else None

    def read(self, label: RecordLabel) -> Any:
        if label in self._held.inherited:
            return self._codec.read(file_reader(self._held.inherited[label]))
        return self._fetch(self._holders[label][0], label)

    def read_whole(self, newest: RecordLabel) -> Any:
        """Any copy of that state will do. It crosses the network only to hosts that have none, and once to each."""
        copies = [label for label in self._holders if _is_same_state(label, newest)]
        if newest.kind == "snapshot":  # only that rank's has the weights
            copies = [newest]
        if here := next((label for label in copies if label in self._held.inherited), None):
            return self.read(here)
        first = self._ranks_on[self._host][0]
        if self._rank != first:
            return self._fetch(first, newest)
        label = copies[self._host % len(copies)]
        self._whole = (label, self.read(label))
        self._has_whole.set()
        return self._whole[1]

    def open_mirror(self) -> RecordMirror | None:
        """To a rank on the next host, if there is one."""
        hosts = sorted(self._ranks_on)
        there = self._ranks_on[hosts[(hosts.index(self._host) + 1) % len(hosts)]]
        address = self._members[there[self._ranks_on[self._host].index(self._rank) % len(there)]].address
        return RecordMirror(address, self._codec.key) if address else None

    def close(self) -> None:
        """Once every rank has what it needs."""
        self._whole = None
        if self._server:
            self._server.stop_listening()

    def _fetch(self, rank: int, label: RecordLabel) -> Any:
        address = self._members[rank].address
        assert address
        with fetching(address, label, self._codec.key) as read_into:
            return self._codec.read(read_into)

    def _pass_on(self) -> Iterator[Any]:
        self._has_whole.wait()
        assert self._whole
        label, state = self._whole
        packed = self._codec.pack(state)
        yield self._codec.front(label, packed)
        yield from body_of(packed)


def _is_same_state(one: RecordLabel, other: RecordLabel) -> bool:
    return all(
        getattr(one, name) == getattr(other, name) for name in ("kind", "world_size", "step", "updates", "earlier_step")
    )


class RestorePlan(NamedTuple):
    state: RecordLabel
    goes_back: bool = False  # to the state's earlier mark
    own: RecordLabel | None = None  # where these are None, the rank that left the state stands in
    forward: RecordLabel | None = None


def choose_plan(held: Collection[RecordLabel], rank: int, world_size: int) -> RestorePlan | None:
    """What this rank goes on from. Every rank comes to the same answer."""
    whole = [label for label in held if label.kind == "whole"]
    if whole:
        return _from_survivor(max(whole, key=_newness), held, rank, world_size)
    snapshots: dict[tuple[int, int], dict[int, RecordLabel]] = defaultdict(dict)
    for label in held:
        if label.kind == "snapshot" and label.world_size == world_size:
            snapshots[label.step, label.attempt][label.rank] = label  # two attempts need not agree on a step's bits
    complete = [when for when, by_rank in snapshots.items() if len(by_rank) == world_size]
    return RestorePlan(snapshots[max(complete)][rank]) if complete else None


def by_rank(held: Collection[RecordLabel], kind: str, step: int, world_size: int) -> dict[int, RecordLabel]:
    found = [label for label in held if (label.kind, label.step, label.world_size) == (kind, step, world_size)]
    return {label.rank: label for label in sorted(found, key=_newness)}


def _from_survivor(state: RecordLabel, held: Collection[RecordLabel], rank: int, world_size: int) -> RestorePlan:
    """A rank may have died before it finished a step that the others did. If it has objects of its own, all go back."""
    size = state.world_size
    now, before = by_rank(held, "own", state.step, size), by_rank(held, "own", state.earlier_step, size)
    differ = any(len({label.checksum for label in own.values()}) > 1 for own in (now, before))
    goes_back = world_size == size and len(now) < size and len(before) == size and differ
    step = state.earlier_step if goes_back else state.step
    own, forward = before if goes_back else now, by_rank(held, "forward", step, size)
    return RestorePlan(state, goes_back, own.get(rank), forward.get(rank))


def _newness(label: RecordLabel) -> tuple[int, ...]:
    return label.updates, label.step, label.attempt, -label.rank, label.slot, label.checksum


class RestoredState(NamedTuple):
    state: TrainingState
    source: Source
    label: RecordLabel | None = None
    goes_back: bool = False  # the state is that after a whole step, and its mark is the one before
    buffers_after: bytes = b""  # this rank's, after the step that is to be finished


def from_memory(transfer: StateTransfer, rank: int, world_size: int) -> RestoredState | None:
    if not (chosen := choose_plan(transfer.labels, rank, world_size)):
        return None
    if chosen.state.kind == "snapshot":
        return RestoredState(transfer.read(chosen.state), "snapshot", chosen.state)
    state: TrainingState = transfer.read_whole(chosen.state)
    mark, updated = state.mark, state.updated
    if chosen.goes_back:
        assert state.earlier_mark
        updated = updated._replace(position=mark.position._replace(step=mark.position.step - 1))
        mark = state.earlier_mark
    own = transfer.read(chosen.own) if chosen.own else mark.own
    buffers, data = transfer.read(chosen.forward) if chosen.forward else (b"", b"")
    state = state._replace(mark=mark._replace(own=own, buffers=buffers or mark.buffers, data=data), updated=updated)
    after = by_rank(transfer.labels, "forward", updated.position.step + 1, state.world_size).get(rank)
    buffers_after = transfer.read(after)[0] if after and state.is_past_mark else b""
    return RestoredState(state, "memory", chosen.state, chosen.goes_back, buffers_after)
