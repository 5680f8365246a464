"""Does on one host all that the driver asks. Engines differ only in how they carry calls to it."""

from __future__ import annotations

import itertools
import os
import pickle
import shutil
import socket
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from trainwire._net import messages
from trainwire._net.probe import sockets
from trainwire._net.probe.prober import Prober
from trainwire._net.report import PortRange
from trainwire._ports import preload_variables
from trainwire._storage.files import FolderWriter, Piece, read_pieces
from trainwire._worker.events import Heard, Order
from trainwire._worker.pool import WorkerPool
from trainwire._worker.process import Job, job_file
from trainwire._worker.sources import search_path
from trainwire._worker.specs import HostSpec, WorkerSpec
from trainwire._worker.stacks import Finding
from trainwire._worker.transfer import Door, open_door
from trainwire._worker.working_directory import Listing

CHECKPOINTS_FOLDER = "checkpoints"  # in the scratch folder
PIECES_PER_CALL = 8


class HostAgent:
    def __init__(self, secret: bytes, environ: dict[str, str], has_working_dir: bool = False) -> None:
        """`has_working_dir`: a Ray runtime_env has put the user's files here already."""
        self._prober = Prober(secret, environ)
        self._environ = environ
        self._has_working_dir = has_working_dir
        self._scratch: Path | None = None
        self._pool: WorkerPool | None = None
        self._store: socket.socket | None = None
        self._reserved: list[socket.socket] = []
        self._copy: Path | None = None
        self._readers: dict[str, Iterator[Piece]] = {}

    def has_working_directory(self, listing: Listing) -> bool:
        return self._has_working_dir or self._pool is not None or listing.is_here()

    def make_working_directory(self) -> str:
        self._copy = _lasting_folder()
        return str(self._copy)

    def prepare(self, spec: HostSpec) -> tuple[bool, str]:
        """Has the framework imported, unless it is. Returns whether this host sees the run, and its scratch folder."""
        if not (self._pool and self._pool.is_alive):
            self.stop()
            self._start_pool(spec)
        return os.access(spec.staging, os.W_OK), str(self._scratch)

    def _start_pool(self, spec: HostSpec) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="trainwire-"))
        path, cwd = [os.path.abspath(entry) for entry in sys.path], os.getcwd()
        if spec.sources and not self._has_working_dir:
            root = Path(spec.sources.root)
            if self._copy and root.is_relative_to(spec.cwd):
                root = self._copy / root.relative_to(spec.cwd)
            unpacked = self._scratch / "sources"
            path = search_path(spec.sources, root, _lasting_folder if spec.is_script else lambda: unpacked)
            cwd = str(self._copy or (spec.cwd if os.access(spec.cwd, os.X_OK) else cwd))
        env = {"OMP_NUM_THREADS": str(spec.threads), **self._environ, **spec.variables}
        env |= preload_variables(env) if spec.has_port_range else {}
        shares_stdin = spec.is_script and spec.sources is None  # on the driver's own host, as under torchrun
        self._pool = WorkerPool(self._scratch, spec.preload, path, cwd, env, shares_stdin)

    def probe(self, request: messages.Request) -> messages.Reply:
        return self._prober.handle(request)

    def open_store(self, ip: str, within: PortRange | None) -> int:
        """Binds the store's port now, so that no other program can take it, and only on the chosen address."""
        self._store = sockets.listen_within(ip, within)
        return int(self._store.getsockname()[1])

    def reserve_ports(self, count: int, within: PortRange | None) -> list[int]:
        self._reserved = sockets.reserve_ports(count, within)
        ports = [int(sock.getsockname()[1]) for sock in self._reserved]
        if sys.platform != "linux":  # elsewhere a server cannot bind a port that is held
            self._release_ports()
        return ports

    def open_door(self, ip: str, within: PortRange | None, folder: str, sends: bool) -> Door:
        return open_door(ip, within, Path(folder), sends)

    def write_pieces(self, folder: str, pieces: Sequence[Piece]) -> None:
        writer = FolderWriter(Path(folder))
        for piece in pieces:
            writer.write(piece)

    def read_pieces(self, reader: str, folder: str) -> tuple[list[Piece], bool]:
        """The next few for this `reader`, and whether they are the last."""
        pieces = list(itertools.islice(self._readers.setdefault(reader, read_pieces(Path(folder))), PIECES_PER_CALL))
        if is_last := len(pieces) < PIECES_PER_CALL:
            del self._readers[reader]
        return pieces, is_last

    def remove_folder(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def start_workers(self, job: Job, specs: Sequence[WorkerSpec]) -> None:
        assert self._scratch and self._pool
        job_file(self._scratch).write_bytes(pickle.dumps(job))
        for spec in specs:
            self._pool.fork(spec, self._store)
            self._close_store()

    def poll(self, seconds: float) -> Heard:
        assert self._pool
        return self._pool.poll(seconds)

    def tell(self, orders: Sequence[tuple[int, Order]]) -> None:
        assert self._pool
        self._pool.tell(orders)

    def examine(self, ranks: Collection[int]) -> dict[int, Finding]:
        assert self._pool
        return self._pool.examine(ranks)

    def kill_workers(self) -> bool:
        return not self._pool or self._pool.kill_workers()

    def end_workers(self) -> Heard:
        """Leaves the host ready for another attempt."""
        heard = self._pool.end_workers() if self._pool else Heard()
        self._prober.close()
        self._release_ports()
        self._close_store()
        self._readers.clear()
        if self._scratch:
            shutil.rmtree(self._scratch / CHECKPOINTS_FOLDER, ignore_errors=True)
        return heard

    def stop(self) -> None:
        if self._pool:
            self._pool.stop()
            self._pool = None
        self.end_workers()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _release_ports(self) -> None:
        while self._reserved:
            self._reserved.pop().close()

    def _close_store(self) -> None:
        if self._store:
            self._store.close()
            self._store = None


def _lasting_folder() -> Path:
    """Not deleted after the run, since a script may write its results beside itself."""
    return Path(tempfile.mkdtemp(prefix="trainwire-copy-"))
