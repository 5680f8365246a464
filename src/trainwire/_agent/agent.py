"""Does on one host all that the supervisor asks."""

from __future__ import annotations

import functools
import itertools
import os
import pickle
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from trainwire._agent import results
from trainwire._agent.check import start_check
from trainwire._agent.command.started import StartedCommand
from trainwire._agent.detached import DetachedRun, find_run, replace_run
from trainwire._agent.job_checkpoints import JobCheckpointFiles
from trainwire._agent.pool import WorkerPool
from trainwire._agent.protocol import requests
from trainwire._agent.protocol.events import Heard, Order
from trainwire._agent.protocol.project import Needed, ProjectManifest
from trainwire._agent.resources import UsageSampler
from trainwire._agent.server import AgentServer
from trainwire._agent.transfer import offer_transfer
from trainwire._agent.tunnels import HostTunnels
from trainwire._agent.worker.jobs import CommandJob
from trainwire._agent.worker.process import job_file
from trainwire._agent.worker.specs import WorkerSpec, gpu_variables
from trainwire._agent.workspace import Workspace
from trainwire._net.ports import LIBRARY, preload_variables
from trainwire._net.probe import sockets
from trainwire._net.probe.prober import Prober
from trainwire._net.report import PortRange
from trainwire._run.storage.files import FolderWriter, Piece, read_pieces

_INBOX = "checkpoints"  # in the scratch folder


class HostAgent:
    def __init__(
        self, secret: bytes, environ: dict[str, str], has_working_dir: bool, send_events: Callable[[Heard], None]
    ) -> None:
        """`has_working_dir`: a Ray runtime_env has put the user's files here already."""
        self._prober = Prober(secret, environ, start_check)
        self._environ = environ
        self._has_working_dir = has_working_dir
        self._send_events = send_events
        self._scratch: Path | None = None
        self._pool: WorkerPool | None = None
        self._pool_settings: object = None
        self._command: StartedCommand | None = None  # the latest
        self._command_environ: dict[str, str] = {}
        self._using_pool = threading.RLock()
        self._gpus: str | None = None
        self._usage: UsageSampler | None = None  # while there are workers
        self._store: socket.socket | None = None
        self._reserved: list[socket.socket] = []
        self._tunnels: HostTunnels | None = None
        self._workspaces: dict[Path, Workspace] = {}  # by the folder on the driver that each stands for
        self._job_checkpoints = JobCheckpointFiles(self._here, self._as_on_driver)
        self._detached: DetachedRun | None = None
        self._readers: dict[str, Iterator[Piece]] = {}

    @classmethod
    def start(cls, secret: bytes, environ: dict[str, str], has_working_dir: bool = False) -> AgentServer:
        return AgentServer(functools.partial(cls, secret, environ, has_working_dir))

    def handle(self, request: requests.Request) -> object:
        match request:
            case requests.Probe():
                return self._prober.handle(request.request)
            case requests.FindProject():
                return self._has_project(Path(os.fsdecode(request.root)), request.marker)
            case requests.OpenWorkspace():
                return self._open_workspace(request.manifest)
            case requests.FillWorkspace():
                return self._workspaces[Path(os.fsdecode(request.root))].fill()
            case _ if isinstance(request, requests.OfResults):
                return results.answer(request)
            case _ if isinstance(request, requests.OfJobCheckpoint):
                return self._job_checkpoints.answer(request)
            case requests.Prepare():
                return self._prepare(request)
            case requests.OpenStore():
                self._store = sockets.listen_within(request.ip, request.within)
                return self._store.getsockname()[1]
            case requests.ReservePorts():
                return self._reserve_ports(request.count, request.within)
            case requests.OpenTunnels():
                self._close_tunnels()
                self._tunnels = HostTunnels(request.own_ip, request.peers) if LIBRARY.exists() else None
                return self._tunnels is not None
            case requests.ForwardPorts() if self._tunnels:
                return self._tunnels.forward_all(request.ports)
            case requests.ExamineTunnels() if self._tunnels:
                return self._tunnels.take_states()
            case requests.OpenTransfer():
                return offer_transfer(request.ip, request.within, Path(os.fsdecode(request.folder)), request.sends)
            case requests.WritePieces():
                writer = FolderWriter(Path(os.fsdecode(request.folder)))
                for piece in request.pieces:
                    writer.write(piece)
            case requests.ReadPieces():
                return self._read_pieces(request.reader, Path(os.fsdecode(request.folder)))
            case requests.RemoveFolder():
                shutil.rmtree(request.folder, ignore_errors=True)
            case requests.StartWorkers():
                self._start_workers(request)
            case requests.Examine():
                with self._using_pool:
                    return self._workers.examine(request.ranks) if self._workers else {}
            case requests.EndWorkers():
                with self._using_pool:
                    if request.holds_state and self._pool:
                        self._send_events(self._pool.hold_state())
                self._end_workers()
            case requests.StartDetached():
                cwd, environ = self._here(request.cwd), self._environ | request.variables
                held = [fd for workspace in self._workspaces.values() for fd in workspace.hand_over()]
                self._detached = DetachedRun(request.words, request.name, request.storage, cwd, environ, held)
            case requests.FindRun():
                return find_run(request.name, request.storage)
            case requests.ReplaceRun():
                replace_run(Path(os.fsdecode(request.sent)), Path(os.fsdecode(request.place)))
            case requests.CheckDetached() if self._detached:
                return self._detached.news()
            case requests.LeaveDetached():
                self._close_workspaces()
                self._detached = None
        return None

    def tell(self, orders: Sequence[tuple[int, Order]]) -> None:
        with self._using_pool:
            if self._workers:
                self._workers.tell(orders)

    def forward_events(self, seconds: float) -> None:
        """In a thread of its own. Events are sent under the lock, so that none follows the end of its workers."""
        if pool := self._pool:
            pool.wait(seconds)
        else:
            time.sleep(seconds / 5)
        with self._using_pool:
            if self._workers:
                self._send_events(self._workers.poll())
            if self._usage and (usage := self._usage.poll()):
                self._send_events([(None, usage)])

    def stop(self) -> None:
        if self._detached:
            self._detached.end()
        self._stop_pool()
        self._close_workspaces()

    @property
    def _workers(self) -> StartedCommand | WorkerPool | None:
        return self._command or self._pool

    def _close_workspaces(self) -> None:
        while self._workspaces:
            self._workspaces.popitem()[1].close(is_handed_over=self._detached is not None)

    def _stop_pool(self) -> None:
        with self._using_pool:
            if self._command:
                self._command.close(kills_leftovers=False)
                self._command = None
            if self._pool:
                self._pool.stop()
                self._pool = None
        self._end_workers()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _has_project(self, root: Path, marker: str) -> bool:
        if workspace := self._workspaces.get(root):
            return workspace.is_settled
        return bool(marker) and (self._has_working_dir or os.path.exists(root / marker))

    def _open_workspace(self, manifest: ProjectManifest) -> Needed:
        if (root := Path(os.fsdecode(manifest.root))) not in self._workspaces:
            self._workspaces[root] = Workspace(manifest)
        return self._workspaces[root].open(manifest)

    def _here(self, path: str) -> str:
        """What stands on this host for a path of the driver's."""
        if self._as_on_driver(path) != path:  # the project may be a home, which holds its workspace too
            return path
        root = next((folder for folder in (Path(path), *Path(path).parents) if folder in self._workspaces), None)
        return str(self._workspaces[root].folder / Path(path).relative_to(root)) if root else path

    def _as_on_driver(self, path: str) -> str:
        for root, workspace in self._workspaces.items():
            for folder in (workspace.folder, workspace.folder.resolve()):
                if Path(path).is_relative_to(folder):
                    return str(root / Path(path).relative_to(folder))
        return path

    def _prepare(self, spec: requests.Prepare) -> tuple[bool, bytes]:
        # A spare may get other workers than it was made ready for, and a host's own folder may no longer do.
        folders = [workspace.folder for workspace in self._workspaces.values()]
        settings = (spec.gpus, spec.variables, spec.threads, folders)
        if not (self._pool and self._pool.is_alive and settings == self._pool_settings):
            self._stop_pool()
            self._start_pool(spec)
            self._pool_settings = settings
        sees_run = os.access(os.path.dirname(spec.staging), os.W_OK)  # on a full disk, the attempt has no folder yet
        return sees_run, os.fsencode(f"{self._scratch}/{_INBOX}")

    def _start_pool(self, spec: requests.Prepare) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="trainwire-"))
        path, cwd = [os.path.abspath(entry) for entry in sys.path], os.getcwd()
        sent: list[str] = []
        if spec.sources and (self._workspaces or not self._has_working_dir):
            # The snapshot comes before this host's own installation, which may lead into another version of it.
            drivers_path, drivers_cwd = list(map(os.fsdecode, spec.sources.search_path)), os.fsdecode(spec.cwd)
            sent = [here for entry in drivers_path if (here := self._here(entry)) != entry]
            path = list(dict.fromkeys([self._here(os.fsdecode(spec.sources.root)), *sent, *path, *drivers_path]))
            cwd = next(filter(os.path.isdir, [self._here(drivers_cwd), drivers_cwd]), cwd)
        env = ({"OMP_NUM_THREADS": str(spec.threads)} if spec.threads else {}) | self._environ | spec.variables
        listed = env.get("HIP_VISIBLE_DEVICES") if spec.gpus is None else ",".join(spec.gpus)
        env |= {} if listed is None else gpu_variables(listed, env)
        env |= preload_variables(env) if spec.has_port_range else {}
        shares_stdin = spec.reads_stdin and spec.sources is None  # on the driver's own host, as under torchrun
        self._gpus = env.get("CUDA_VISIBLE_DEVICES")
        self._pool = WorkerPool(self._scratch, spec.preload, path, cwd, env, shares_stdin)
        search_path = os.pathsep.join(filter(None, [*sent, env.get("PYTHONPATH")]))
        self._command_environ = env | {"PWD": cwd, "PYTHONPATH": search_path}
        self._prober.fork_check = self._pool.fork_check

    def _reserve_ports(self, count: int, within: PortRange | None) -> list[int]:
        self._reserved = sockets.reserve_ports(count, within)
        ports = [int(sock.getsockname()[1]) for sock in self._reserved]
        if sys.platform != "linux":  # elsewhere a server cannot bind a port that is held
            self._release_ports()
        return ports

    def _read_pieces(self, reader: str, folder: Path) -> list[Piece]:
        """The next few for this `reader`. Fewer than usual are the last."""
        pieces = self._readers.setdefault(reader, read_pieces(folder))
        if len(batch := list(itertools.islice(pieces, requests.PIECES_PER_CALL))) < requests.PIECES_PER_CALL:
            del self._readers[reader]
        return batch

    def _start_workers(self, request: requests.StartWorkers) -> None:
        assert self._scratch and self._pool
        job_file(self._scratch).write_bytes(request.job)
        inputs = pickle.loads(request.inputs)
        with self._using_pool:
            self._usage = UsageSampler(self._gpus)
            if request.is_command:
                self._start_command(pickle.loads(request.job), WorkerSpec.of(request.places[0], request, inputs))
                return
            for place in request.places:
                self._pool.fork(WorkerSpec.of(place, request, inputs), self._store)
                self._close_store()

    def _start_command(self, job: CommandJob, spec: WorkerSpec) -> None:
        assert self._scratch and self._pool
        if self._command:
            self._command.close(kills_leftovers=True)
        self._command = StartedCommand(job, spec, self._pool, self._scratch, self._command_environ)

    def _end_workers(self) -> None:
        with self._using_pool:
            self._usage = None
            if self._command:
                self._send_events(self._command.end())
            if self._pool:
                self._send_events(self._pool.end_workers())
        self._prober.close()
        self._release_ports()
        self._close_store()
        self._close_tunnels()
        self._readers.clear()
        if self._scratch:
            shutil.rmtree(self._scratch / _INBOX, ignore_errors=True)

    def _release_ports(self) -> None:
        while self._reserved:
            self._reserved.pop().close()

    def _close_tunnels(self) -> None:
        if self._tunnels:
            self._tunnels.close()
            self._tunnels = None

    def _close_store(self) -> None:
        if self._store:
            self._store.close()
            self._store = None
