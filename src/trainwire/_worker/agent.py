"""Does on one host all that the driver asks. Engines differ only in how they carry calls to it."""

from __future__ import annotations

import os
import pickle
import shutil
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from trainwire._net import messages
from trainwire._net.probe import sockets
from trainwire._net.probe.prober import Prober
from trainwire._storage.files import Piece, write_piece
from trainwire._worker.pool import Heard, WorkerPool
from trainwire._worker.process import Job, job_file, spec_file
from trainwire._worker.sources import search_path
from trainwire._worker.specs import HostSpec, WorkerSpec
from trainwire._worker.working_directory import Listing


class HostAgent:
    def __init__(self, secret: bytes, environ: dict[str, str], has_working_dir: bool = False) -> None:
        """`has_working_dir`: a Ray runtime_env has put the user's files here already."""
        self._prober = Prober(secret)
        self._environ = environ
        self._has_working_dir = has_working_dir
        self._scratch: Path | None = None
        self._pool: WorkerPool | None = None
        self._store: socket.socket | None = None
        self._reserved: list[socket.socket] = []
        self._copy: Path | None = None

    def has_working_directory(self, listing: Listing) -> bool:
        return self._has_working_dir or listing.is_here()

    def receive_working_directory(self, piece: Piece) -> str:
        self._copy = self._copy or _lasting_folder()
        write_piece(self._copy, piece)
        return str(self._copy)

    def prepare(self, spec: HostSpec) -> bool:
        """Starts importing the framework. Returns whether this host sees the run directory."""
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
        self._pool = WorkerPool(self._scratch, spec.preload, path, cwd, env)
        return os.access(spec.staging, os.W_OK)

    def probe(self, request: messages.Request) -> messages.Reply:
        return self._prober.handle(request)

    def open_store(self, ip: str) -> int:
        """Binds the store's port now, so that no other program can take it, and only on the chosen address."""
        self._store = sockets.listen(ip, 0)
        return int(self._store.getsockname()[1])

    def reserve_ports(self, count: int) -> list[int]:
        self._reserved = [sockets.reserve_port() for _ in range(count)]
        ports = [int(sock.getsockname()[1]) for sock in self._reserved]
        if sys.platform != "linux":  # elsewhere a server cannot bind a port that is held
            self._release_ports()
        return ports

    def receive_checkpoint(self, piece: Piece) -> str:
        assert self._scratch
        write_piece(self._scratch / "checkpoint", piece)
        return str(self._scratch / "checkpoint")

    def start_workers(self, job: Job, specs: Sequence[WorkerSpec]) -> None:
        assert self._scratch and self._pool
        job_file(self._scratch).write_bytes(pickle.dumps(job))
        for spec in specs:
            spec_file(self._scratch, spec.rank).write_bytes(pickle.dumps(spec))
            self._pool.fork(spec.rank, self._store)
            self._close_store()

    def poll(self, seconds: float) -> Heard:
        assert self._pool
        return self._pool.poll(seconds)

    def release(self) -> None:
        assert self._pool
        self._pool.release()

    def stop(self) -> None:
        if self._pool:
            self._pool.stop()
            self._pool = None
        self._prober.close()
        self._release_ports()
        self._close_store()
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
