"""Adds tensors among the ranks of one host.

The memory is a file in /dev/shm that has no name, so it ends with the last process that maps it. The host's first
rank, its leader, hands it to the others over Unix sockets, which proves that they share it. The same sockets carry the
barriers: a rank that waits is asleep, and wakes at once if a peer dies.
"""

from __future__ import annotations

import mmap
import os
import shutil
import socket
import struct
import tempfile
import weakref
from typing import NamedTuple

import torch

FOLDER = "/dev/shm"
ALIGNMENT = 64

_SHARE_OF_FREE = 0.25  # of /dev/shm and of open files: DataLoader's workers need the rest
_MAX_ROW = 4 << 20
_MIN_ROW = 128 << 10
_JOIN_TIMEOUT_S = 60.0
_LONGEST_TIMEOUT_S = 2_000_000  # poll(2) counts milliseconds in 31 bits
_PLACE = struct.Struct("qq")
_CREDENTIALS = struct.Struct("iII")

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def identify_host() -> str:
    """The same for ranks that can probably share memory: one kernel, one network namespace, one user, one /dev/shm."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()} {os.stat('/proc/self/ns/net').st_ino} {os.geteuid()} {os.stat(FOLDER).st_dev}"


class _Socket(socket.socket):
    def __del__(self) -> None:
        self.close()  # a DDP model has no `close`, so this is no leak to warn of


class _Chunk(NamedTuple):
    """One round of a sum. Each rank writes the others' columns into its row, and then adds up its own column."""

    place: bytes  # all ranks must be at the same one
    for_others: list[tuple[slice, torch.Tensor]]  # parts of the values, and where in the row they go
    own: slice
    column: list[torch.Tensor]
    total: torch.Tensor


class HostSum:
    """All of a host's ranks call `listen`, `connect` and `share`, with a barrier between them, and then the rest alike.

    The memory holds the sums, which stay until the same place is used again, and then one row for each rank.
    """

    def __init__(self, ranks: list[int], rank: int, sums_size: int, name: str, secret: bytes) -> None:
        self.ranks = ranks
        self._index = ranks.index(rank)
        self.is_leader = self._index == 0
        self._sums_size = sums_size
        self._address = f"\0trainwire-{name}"
        self._secret = secret
        self._peers: dict[int, socket.socket] = {}  # by rank: the leader's followers, or a follower's leader
        self._open: list[socket.socket] = []
        self._chunks: dict[tuple[int, int, torch.dtype], list[_Chunk]] = {}

    def listen(self) -> None:
        if len(_sockets) + len(self.ranks) > _SHARE_OF_FREE * os.sysconf("SC_OPEN_MAX"):
            raise OSError("so many models and workers would take too many open files")
        if self.is_leader:
            self._listener = self._keep(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            self._listener.bind(self._address)
            self._listener.listen(len(self.ranks))

    def connect(self) -> None:
        if not self.is_leader:
            leader = self._peers[self.ranks[0]] = self._keep(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            leader.connect(self._address)
            leader.send(b"%d %s" % (self.ranks[self._index], self._secret))

    def share(self) -> None:
        if not self.is_leader:
            descriptors = socket.recv_fds(self._peers[self.ranks[0]], 1, 1)[1]
            if descriptors:  # otherwise the leader says why
                with open(descriptors[0], "r+b", buffering=0) as file:
                    self._memory = mmap.mmap(file.fileno(), 0)
            return
        try:
            self._accept()
            with tempfile.TemporaryFile(dir=FOLDER) as file:
                os.posix_fallocate(file.fileno(), 0, self._choose_size())  # or a full tmpfs would be a SIGBUS later
                self._memory = mmap.mmap(file.fileno(), 0)
                for peer in self._peers.values():
                    socket.send_fds(peer, [b"m"], [file.fileno()])
        except BaseException:
            self.close()
            raise

    def set_timeout(self, seconds: float) -> None:
        for peer in self._peers.values():
            peer.settimeout(seconds if 0 < seconds < _LONGEST_TIMEOUT_S else None)

    def close(self) -> None:
        """Peers that wait for this rank fail at once."""
        _close(self._open)

    def sums_at(self, offset: int, like: torch.Tensor) -> torch.Tensor:
        """Not a view of a larger tensor: DDP reads a hook's result from the start of its storage."""
        return torch.frombuffer(self._memory, dtype=like.dtype, count=like.numel(), offset=offset)

    def add(self, values: torch.Tensor, scale: float, offset: int) -> None:
        """Leaves the sum of `values * scale` at `offset`, added in the order of the ranks. It overwrites `values`."""
        if len(self.ranks) == 1:
            torch.mul(values, scale, out=self.sums_at(offset, values))
            return
        key = (offset, values.numel(), values.dtype)
        if key not in self._chunks:
            self._chunks[key] = self._lay_out(offset, values)
        for place, for_others, own, column, total in self._chunks[key]:
            for part, row in for_others:
                torch.mul(values[part], scale, out=row)
            terms = [*column[: self._index], values[own].mul_(scale), *column[self._index + 1 :]]
            self._barrier(place)
            torch.add(terms[0], terms[1], out=total)
            for term in terms[2:]:
                total.add_(term)
            self._barrier(place)

    def await_leader(self) -> None:
        """The leader does not wait. What it has written by now, the others see afterwards."""
        for rank in self._peers:
            if self.is_leader:
                self._send(rank, b"done")
            else:
                self._expect(rank, b"done")

    def _keep(self, opened: socket.socket) -> socket.socket:
        opened = _Socket(fileno=opened.detach())
        opened.settimeout(_JOIN_TIMEOUT_S)
        self._open.append(opened)
        _sockets.add(opened)
        return opened

    def _accept(self) -> None:
        expected = {b"%d %s" % (rank, self._secret): rank for rank in self.ranks[1:]}
        while expected:
            peer = self._keep(self._listener.accept()[0])
            _, user, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
            if user != os.geteuid() or (greeting := peer.recv(256)) not in expected:
                raise OSError("a process that is not one of the job's asked for the memory")
            self._peers[expected.pop(greeting)] = peer
        self._listener.close()

    def _choose_size(self) -> int:
        free = shutil.disk_usage(FOLDER).free
        for_rows = int(free * _SHARE_OF_FREE) - self._sums_size
        wanted = min(_MAX_ROW, self._sums_size)
        row = min(wanted, for_rows // len(self.ranks) // ALIGNMENT * ALIGNMENT)
        if row < (least := min(wanted, _MIN_ROW)):
            needed = (self._sums_size + least * len(self.ranks)) / _SHARE_OF_FREE
            raise OSError(f"{FOLDER} has {free / 1e6:.1f} MB free, and this model needs {needed / 1e6:.1f} MB")
        return self._sums_size + row * len(self.ranks)

    def _lay_out(self, offset: int, like: torch.Tensor) -> list[_Chunk]:
        count, sums = len(self.ranks), self.sums_at(offset, like)
        rows = torch.frombuffer(self._memory, dtype=like.dtype, offset=self._sums_size).view(count, -1)
        chunks = []
        for start in range(0, len(sums), rows.shape[1]):
            length = min(rows.shape[1], len(sums) - start)
            low, high = length * self._index // count, length * (self._index + 1) // count
            for_others = [
                (slice(start + first, start + end), rows[self._index, first:end])
                for first, end in ((0, low), (high, length))
                if first < end
            ]
            own = slice(start + low, start + high)
            chunks.append(_Chunk(_PLACE.pack(offset, like.nbytes), for_others, own, list(rows[:, low:high]), sums[own]))
        return chunks

    def _barrier(self, place: bytes) -> None:
        # The last peer may go on as soon as all the others are here. For a follower, that one is the leader.
        *others, last = self._peers
        for rank in others:
            self._expect(rank, place)
        self._send(last, place)
        self._expect(last, place)
        for rank in others:
            self._send(rank, place)

    # The errors are worded as Gloo's are, since launchers tell by those words that a peer is to blame.

    def _send(self, rank: int, message: bytes) -> None:
        try:
            self._peers[rank].send(message, socket.MSG_NOSIGNAL)
        except ConnectionError:
            raise _peer_is_gone(rank) from None

    def _expect(self, rank: int, message: bytes) -> None:
        peer = self._peers[rank]
        try:
            received = peer.recv(_PLACE.size)
        except ConnectionError:
            received = b""
        except socket.timeout:  # noqa: UP041 - it is another class before Python 3.10
            waited = f"{1000 * (peer.gettimeout() or 0):.0f}ms"
            raise RuntimeError(f"Timed out waiting {waited} for recv of gradients from rank {rank}") from None
        if not received:
            raise _peer_is_gone(rank)
        if received != message:
            raise RuntimeError(f"Rank {rank} is adding up other gradients than rank {self.ranks[self._index]}")


def _peer_is_gone(rank: int) -> RuntimeError:
    return RuntimeError(f"Connection closed by peer: rank {rank} ended or failed while gradients were being added")


def _close(sockets: list[socket.socket]) -> None:
    for opened in sockets:
        opened.close()


# A forked child that kept the sockets open would hide its parent's death.
os.register_at_fork(after_in_child=lambda: _close(list(_sockets)))
