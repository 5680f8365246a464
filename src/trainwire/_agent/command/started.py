"""A command that the agent has started. The workers that are found below it get a session, as forked ones do."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import queue
import secrets
import shlex
import shutil
import signal
import socket
import sys
from collections.abc import Collection, Mapping, Sequence
from concurrent import futures
from pathlib import Path

import msgspec

from trainwire._agent.command.finder import ABRUPT, FoundWorker, WorkerFinder
from trainwire._agent.command.runner import Invocation, invocation_file
from trainwire._agent.pool import DYING_S, WorkerPool
from trainwire._agent.protocol import events
from trainwire._agent.worker.heartbeat import StackDump
from trainwire._agent.worker.jobs import CommandJob
from trainwire._agent.worker.slurm import AS_TASKS_VARIABLE, task_variables
from trainwire._agent.worker.specs import WorkerSpec, inherited_variables
from trainwire._background import in_background
from trainwire._boot import _trainwire_launchers
from trainwire._boot._trainwire_launchers import HOSTS_VARIABLE, CommandHosts, offered_rank
from trainwire._boot._trainwire_ranks import AGENT_VARIABLE, AgentHere
from trainwire._boot._trainwire_trainers import FOLLOW_VARIABLE
from trainwire._boot._trainwire_watch import CLAIM_VARIABLE, WATCHER_VARIABLE

_STILL_RUNNING = "trainwire: the command has ended, and the run lasts until the workers that it has left have ended too"
_ORPHANS_S = 3.0
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_WRAPPER = """#!/bin/sh
case ":$PYTHONPATH:" in
*:{hooks}:*) ;;
*) export PYTHONPATH={hooks}"${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac
exec {program} "$@"
"""


class StartedCommand:
    """One thread at a time may call it, and its pool."""

    def __init__(
        self, job: CommandJob, spec: WorkerSpec, pool: WorkerPool, scratch: Path, environ: Mapping[str, str]
    ) -> None:
        """`spec`: of the first worker that was placed on this host."""
        self._spec = spec
        self._pool = pool
        self._news: queue.SimpleQueue[tuple[FoundWorker | None, int | None, events.Event]] = queue.SimpleQueue()
        self._serials: dict[FoundWorker, int] = {}  # of those with a session
        self._have_outcome: set[int] = set()
        self._is_warned = self._is_ending = self._has_signal = self._has_succeeded = self._is_over = False
        self._wake = pool.open_waker()
        name = f"trainwire-{secrets.token_hex(8)}"
        self._finder = WorkerFinder(name, (spec.node_rank, spec.node_count), self._post)
        outputs = pool.open_outputs()
        agent = AgentHere([os.fstat(fd).st_ino for fd in outputs], sys.implementation.cache_tag, _search_path())
        variables = _environment(job, spec, environ) | {WATCHER_VARIABLE: name, AGENT_VARIABLE: json.dumps(agent)}
        variables["PATH"] = _wrap_launchers(scratch / "bin", variables["PATH"])
        encoded = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        invocation = Invocation(list(map(os.fsencode, _words(job, scratch))), encoded)
        invocation_file(scratch).write_bytes(msgspec.msgpack.encode(invocation))
        self._control, theirs = socket.socketpair()
        pool.fork_runner([*outputs, theirs.detach()])
        self._following = in_background(self._follow_runner)

    def poll(self) -> events.Heard:
        """In place of the pool's."""
        if self._is_over:  # the next attempt must not take this one's end for its own
            return self._pool.poll()
        self._finder.oom.sample()
        heard = self._note(self._pool.poll())
        for _ in range(self._news.qsize()):
            heard += self._take(*self._news.get())
        if self._is_ending and not self._serials:  # or a script would go on to its next line
            self._signal(signal.SIGTERM)
        return heard

    def tell(self, orders: Sequence[tuple[int, events.Order]]) -> None:
        """Workers with a session take a signal themselves, since their launcher would cut their saving short."""
        self._pool.tell(orders)
        for rank, order in orders:
            self._is_warned |= isinstance(order, events.Preempting)
            if number := _signal_in(order):
                self._is_ending = True
                if not self._serials:
                    self._post(None, rank, events.TookNotice(by_handler=True))
                    self._signal(number)

    def examine(self, ranks: Collection[int]) -> dict[int, StackDump]:
        return self._finder.examine(ranks) | self._pool.examine(ranks)

    def end(self) -> events.Heard:
        """Returns the last words. What a command leaves behind when it succeeds runs on, until `close`."""
        if self._is_over:
            return []
        self._is_over = True
        if not self._has_succeeded:
            self._kill()
        self._finder.close()
        heard = [one for serial in self._serials.values() for one in self._pool.let_go(serial)]
        return heard + self._pool.drain(None)

    def close(self, kills_leftovers: bool) -> None:
        if kills_leftovers:
            self._kill()
        self.end()
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        self._wake.close()

    def _kill(self) -> None:
        with contextlib.suppress(OSError):
            self._control.sendall(bytes([signal.SIGKILL]))
        futures.wait([self._following], DYING_S)

    def _signal(self, number: int) -> None:
        if not self._has_signal:
            self._has_signal = True
            with contextlib.suppress(OSError):
                self._control.sendall(bytes([number]))

    def _follow_runner(self) -> None:
        with self._control.makefile("rb") as lines:
            code = int(lines.readline() or -signal.SIGKILL)
            in_background(self._tell_of_end, code)
            lines.read()

    def _tell_of_end(self, code: int) -> None:
        """A shell dies of a signal at once, while the workers still save. One that succeeds may not have waited."""
        if not self._finder.await_ends(_ORPHANS_S) and (code == 0 or self._is_ending or self._is_warned):
            if code == 0:
                self._post(None, None, events.Output("stderr", _STILL_RUNNING, False))
            self._finder.await_ends()
        self._post(None, None, events.CommandEnded(code))

    def _post(self, worker: FoundWorker | None, rank: int | None, event: events.Event) -> None:
        self._news.put((worker, rank, event))
        with contextlib.suppress(OSError):
            self._wake.send(b".", socket.MSG_DONTWAIT)

    def _take(self, worker: FoundWorker | None, rank: int | None, event: events.Event) -> events.Heard:
        if isinstance(event, events.CommandEnded):
            self._has_succeeded = event.code == 0
            return [*self._pool.drain(None), (None, event)]
        if isinstance(event, events.Alone | events.Output):
            return [(None, event)]
        last_words = events.Heard()
        if worker in self._serials:  # it says nothing else this way, so it has ended
            last_words = self._note(self._pool.let_go(self._serials.pop(worker)))
            if event is ABRUPT and rank in self._have_outcome:
                return last_words
        elif worker and worker.local_place and rank is not None and isinstance(event, events.Found):
            self._have_outcome.discard(rank)
            spec = self._spec_of(rank, event.size, *worker.local_place)
            self._serials[worker] = self._pool.adopt(spec, event.pid, worker.connection)
        return last_words if rank is None else [*last_words, (rank, event)]

    def _note(self, heard: events.Heard) -> events.Heard:
        for rank, event in heard:
            if isinstance(event, events.Returned | events.Raised) and rank is not None:
                self._have_outcome.add(rank)
                self._pool.tell([(rank, events.Release())])  # its launcher decides when its peers go
            self._is_ending |= self._is_warned and isinstance(event, events.TookNotice)
        return heard

    def _spec_of(self, rank: int, size: int, local_rank: int, local_size: int) -> WorkerSpec:
        return dataclasses.replace(
            self._spec,
            rank=rank,
            world_size=size,
            local_rank=local_rank,
            local_world_size=local_size,
            gpus=(local_rank,) if self._spec.gpus else (),
        )


def _signal_in(order: events.Order) -> int:
    match order:
        case events.Interrupt():
            return signal.SIGINT
        case events.Terminate() | events.HostSignalled():
            return signal.SIGTERM
        case events.Preempting() if signal.SIGTERM in order.signals:
            return signal.SIGTERM
    return 0


def _words(job: CommandJob, scratch: Path) -> list[str]:
    if not job.default_config:
        return list(job.words)
    index, text = job.default_config
    (scratch / "accelerate.yaml").write_text(text, encoding="utf-8")
    return [*job.words[:index], f"--config_file={scratch / 'accelerate.yaml'}", *job.words[index:]]


def _wrap_launchers(folder: Path, path: str) -> str:
    """Many scripts overwrite PYTHONPATH, by which our hooks reach a launcher. Returns the PATH that puts it back."""
    folder.mkdir(exist_ok=True)
    hooks = shlex.quote(os.path.dirname(_trainwire_launchers.__file__))
    for name in _LAUNCHERS:
        if program := shutil.which(name, path=path):
            script = _WRAPPER.format(hooks=hooks, program=shlex.quote(os.path.abspath(program)))
            (folder / name).write_bytes(os.fsencode(script))
            (folder / name).chmod(0o700)
    return f"{folder}{os.pathsep}{path}"


def _search_path() -> list[str]:
    """The folders that hold trainwire and its libraries."""
    packages = (sys.modules[name] for name in ("trainwire", "msgspec", "psutil", "cloudpickle"))
    return list(dict.fromkeys(os.path.dirname(package.__path__[0]) for package in packages))


def _environment(job: CommandJob, spec: WorkerSpec, environ: Mapping[str, str]) -> dict[str, str]:
    hosts = CommandHosts(
        rank=spec.node_rank,
        workers=list(spec.workers_by_host),
        on_gpus=bool(spec.gpus),
        visible_gpus=environ.get("CUDA_VISIBLE_DEVICES", ""),
        address=spec.store_ip,
        port=spec.store_port,
        own_address=spec.pin.ips[0],
        were_given=job.has_given_hosts,
        replace_any=job.is_launcher,
        restarts=spec.attempt,
    )
    layout = {
        "NNODES": spec.node_count,
        "NODE_RANK": spec.node_rank,
        "NPROC_PER_NODE": spec.local_world_size,
        "MASTER_ADDR": spec.store_ip,
        "MASTER_PORT": spec.store_port,
    }
    variables = {prefix + name: str(value) for name, value in layout.items() for prefix in ("", "PET_")}
    variables |= {HOSTS_VARIABLE: json.dumps(hosts), "TORCHELASTIC_RESTART_COUNT": str(spec.attempt)}
    variables[FOLLOW_VARIABLE] = str(int(spec.resumes_trainers))
    if spec.world_size > 1:
        variables["FORCE_TORCHRUN"] = "1"  # or LLaMA-Factory ignores the others on a host with fewer than two GPUs
    if job.is_python and spec.world_size == spec.node_count > 1:
        variables |= offered_rank(hosts, is_certain=False)
    if environ.get(AS_TASKS_VARIABLE):  # as under `srun --ntasks-per-node=1`
        one_each = {"rank": spec.node_rank, "world_size": spec.node_count, "local_rank": 0, "local_world_size": 1}
        variables |= task_variables(dataclasses.replace(spec, **one_each))  # type: ignore[arg-type]
    path, folder = environ.get("PATH", os.defpath), os.path.dirname(sys.executable)
    variables["PATH"] = path if folder in path.split(os.pathsep) else path + os.pathsep + folder
    left_over = ("LOCAL_RANK", CLAIM_VARIABLE, AS_TASKS_VARIABLE)
    own = {name: value for name, value in environ.items() if name not in left_over}
    return {"PYTHONUNBUFFERED": "1"} | own | variables | inherited_variables(spec.pin, "", spec.connect_error, own)
