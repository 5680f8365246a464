"""The agent of a member that has no secret. It runs only its own job, and touches only folders that it finds itself."""

from __future__ import annotations

import os
import pickle
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.msgpack import decode
from msgspec.structs import asdict, replace

from trainwire._agent.protocol import events, requests
from trainwire._agent.resources import visible_gpus
from trainwire._agent.worker.specs import HostSpec, WorkerSpec
from trainwire._hosts.joined.agent import JoinedAgent
from trainwire._hosts.joined.messages import MAX_WORKERS_ON_HOST
from trainwire._hosts.joined.plain import (
    GIVE_SECRET_OR_DISK,
    NEEDS_SECRET,
    PlainAnswer,
    PlainHost,
    PlainWorker,
    digest,
    repickled,
    unpickled,
)
from trainwire._net import messages as probe
from trainwire._net.explain.words import printable
from trainwire._net.pin import tf_config
from trainwire._net.settings import forwarded_variables
from trainwire._run.storage.index import load_index
from trainwire._run.storage.paths import Place, locate
from trainwire._run.storage.run_directory import DEFAULT_STORAGE
from trainwire._run.storage.stores import LocalStore


class PlainAgent(JoinedAgent):
    def __init__(self, *arguments: Any) -> None:
        self._staging: Path | None = None  # None: this host does not see the run directory
        self._questions: dict[tuple[int | None, int], events.Question] = {}
        super().__init__(*arguments)

    def handle(self, request: requests.Request) -> object:
        match request:
            case requests.Probe(probe.Describe(variables, given)):
                return super().handle(requests.Probe(probe.Describe(forwarded_variables(variables), given)))
            case requests.Prepare():
                self._prepare(self._host_spec(decode(request.spec, type=PlainHost)))
                return self._staging is not None, b""
            case requests.StartWorkers() if len(request.specs) <= MAX_WORKERS_ON_HOST:
                specs = [self._worker_spec(decode(spec, type=PlainWorker)) for spec in request.specs]
                self._start_workers(pickle.dumps(self._own.job), list(map(pickle.dumps, specs)))
                return None
            case requests.ReservePorts() if request.count <= MAX_WORKERS_ON_HOST:
                return super().handle(request)
            case requests.Probe() | requests.OpenStore() | requests.Examine() | requests.EndWorkers():
                return super().handle(request)
        raise PermissionError(f"{type(request).__name__} {NEEDS_SECRET}")

    def tell(self, orders: Sequence[tuple[int, events.Order]]) -> None:
        checked: list[tuple[int, events.Order]] = []
        for rank, order in orders:
            if not isinstance(order, events.Answer):
                checked.append((rank, order))
            elif (question := self._questions.pop((rank, order.number), None)) is not None:
                checked.append((rank, events.Answer(order.number, pickle.dumps(self._value(question, order.value)))))
        super().tell(checked)

    @property
    def _storage(self) -> Place:
        return locate(self._own.storage_path or DEFAULT_STORAGE, None, "the storage path")

    @property
    def _run_path(self) -> Path:
        return Path(self._storage.path, self._own.run_name)

    def _host_spec(self, host: PlainHost) -> HostSpec:
        assert self._own.job
        if host.gpus and not set(host.gpus) <= set(visible_gpus()):
            raise ValueError("it was given GPUs that it does not have")
        folders = () if self._storage.filesystem else self._run_path.glob(".staging-*")
        found = (folder / f"attempt{host.attempt}" for folder in folders if digest(folder.name) == host.staging)
        self._staging = next((folder for folder in found if os.access(folder.parent, os.W_OK)), None)
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(host.gpus)} if host.gpus else {}
        return HostSpec(
            "", variables, host.threads, os.getcwd(), "", None, self._own.job.reads_stdin, host.has_port_range
        )

    def _worker_spec(self, worker: PlainWorker) -> WorkerSpec:
        return WorkerSpec(
            **asdict(worker.place),
            run_name=self._own.run_name,
            run_path=str(self._run_path),
            storage=pickle.dumps(self._storage),
            tf_config=tf_config({"worker": worker.servers}, "worker", worker.place.rank) if worker.servers else "",
            connect_error=printable(worker.connect_error),
            staging=str(self._staging or ""),
            resume_from=self._checkpoint_to_resume(worker.resume_from) if worker.resume_from else "",
            shards={},
            metadata=self._own.metadata,
        )

    def _checkpoint_to_resume(self, wanted: bytes) -> str:
        for folder in (*self._checkpoints().values(), self._staging / "first") if self._staging else ():
            if digest(folder.relative_to(self._run_path)) == wanted:
                return str(folder)
        raise FileNotFoundError(f"the checkpoint to resume from is not in {self._run_path}")

    def _checkpoints(self) -> dict[str, Path]:
        """By name, as this host's own storage lists them."""
        store = LocalStore(self._run_path)
        index = load_index(store.read) if self._staging else None
        return {entry.name: store.local_copy(entry) for entry in index.checkpoints} if index else {}

    def _value(self, question: events.Question, data: bytes) -> object:
        try:
            answer = decode(data, type=PlainAnswer)
            if answer.error:
                return (RuntimeError if isinstance(question, events.Meet) else OSError)(printable(answer.error))
            if isinstance(question, events.Meet):
                return repickled(answer.data)
            if isinstance(question, events.ListCheckpoints):
                if question.series and answer.checkpoints and not self._staging:  # or its ranks would start afresh
                    cause = f"the checkpoint cannot reach {socket.gethostname()}. {GIVE_SECRET_OR_DISK}."
                    return RuntimeError(f"Cannot resume: {cause}")
                own = self._checkpoints()
                return True, [(name, str(own[name]), *rest) for name, *rest in answer.checkpoints if name in own]
        except (msgspec.DecodeError, ValueError, OSError) as error:
            return RuntimeError(f"Host 0's answer cannot be used: {error}")
        return answer.agreement if isinstance(question, events.AgreeOnPreemption) else None

    def _hear(self, heard: events.Heard) -> events.Heard:
        return [(rank, self._without_pickles(rank, event)) for rank, event in super()._hear(heard)]

    def _without_pickles(self, rank: int | None, event: events.Event) -> events.Event:
        match event:
            case events.Raised():
                return replace(event, exception=None)
            case events.Returned():
                return events.Returned(None)
            case events.Asked(number, question):
                self._questions[rank, number] = question
                if isinstance(question, events.Share) and question.folder:
                    return events.Asked(number, replace(question, folder=b"-"))
                if isinstance(question, events.Meet):
                    return events.Asked(number, replace(question, data=unpickled(question.data)))
        return event
