"""What each end of the agent protocol withholds and refuses where there is no secret, and so no trust.

No payload, path or file crosses. A folder is known only by a digest, which a host compares with those of its own.
"""

from __future__ import annotations

import dataclasses
import hashlib
import os
import pickle
import re
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

import msgspec
from msgspec.structs import replace

from trainwire._agent.protocol import events, requests
from trainwire._agent.protocol.client import AgentClient
from trainwire._agent.protocol.events import NEEDS_SECRET
from trainwire._agent.resources import visible_gpus
from trainwire._agent.worker.specs import JobInputs
from trainwire._hosts.joined.agent import JoinedAgent
from trainwire._hosts.joined.messages import MAX_WORKERS_ON_HOST
from trainwire._link.channel import Stream
from trainwire._net import messages as probe
from trainwire._net.explain.words import printable
from trainwire._net.report import parse_ip
from trainwire._net.settings import forwarded_variables
from trainwire._run.storage.files import Piece, name_of
from trainwire._run.storage.index import load_index
from trainwire._run.storage.paths import Place, locate
from trainwire._run.storage.run_directory import DEFAULT_STORAGE
from trainwire._run.storage.stores import LocalStore

_GIVE_SECRET_OR_DISK = "Set TRAINWIRE_SECRET on every host, or give all a storage path on a shared disk"
_HARMLESS = (requests.Probe, requests.OpenStore, requests.ReservePorts, requests.Examine, requests.EndWorkers)
_INTERFACES = re.compile(r"[\w.,:=@+^ -]*")
_ENDPOINT = re.compile(r"[\[\]0-9a-fA-F.:]+")
_BROADCAST_BYTES = 64 << 20  # the most that broadcast_from_rank_zero takes
_MAX_UNANSWERED = 10_000


class UntrustedClient(AgentClient):
    """The supervisor's end."""

    def __init__(self, stream: Stream, wake: Callable[[], None], host_name: str) -> None:
        super().__init__(stream, wake, limit_bytes=2 * _BROADCAST_BYTES)
        self._host_name = host_name
        self._unanswered = 0
        self._ranks: set[int | None] = {None}

    def call(self, request: requests.Request) -> Future[requests.Reply]:
        match request:
            case requests.Prepare():
                folder, attempt = os.path.split(request.staging)
                staging = os.path.join(digest(os.path.basename(folder)), attempt)
                return super().call(requests.Prepare(request.gpus, request.threads, request.has_port_range, staging))
            case requests.StartWorkers():
                self._ranks, self._unanswered = {None, *(place.rank for place in request.places)}, 0
                resume_from = request.resume_from and digest(os.path.relpath(request.resume_from, request.run_path))
                return super().call(requests.StartWorkers(request.places, resume_from))
            case requests.ReadPieces():  # only a share without files gets so far
                return _replied([Piece(b".")])
        if isinstance(request, _HARMLESS):
            return super().call(request)
        return _replied(None, f"sending files {NEEDS_SECRET}")

    def tell(self, orders: Sequence[tuple[int, events.Order]]) -> None:
        self._unanswered -= sum(isinstance(order, events.Answer) for _, order in orders)
        super().tell([(rank, _bare_order(order)) for rank, order in orders])

    def check_event(self, rank: int | None, event: events.Event) -> events.Event:
        if isinstance(event, events.Found) and len(self._ranks) <= MAX_WORKERS_ON_HOST:
            self._ranks.add(rank)  # the supervisor heeds that only for a command
        if rank not in self._ranks:
            raise ValueError(f"rank {rank} does not run there")
        match event := _bare_event(event):
            case events.Wrote():
                raise ValueError("it has none of the run's files")
            case events.Reported() if event.checkpoint_name is not None:
                return replace(event, checkpoint_name=None)
            case events.Asked(number, question):
                # Each takes memory here, and then its answer does, until that is acknowledged.
                self._unanswered += 1
                if self._unanswered > _MAX_UNANSWERED or self._channel.kept_bytes > _BROADCAST_BYTES * len(self._ranks):
                    raise ValueError("it asks and asks, and takes no answer")
                return events.Asked(number, self._check_question(question))
        return event

    def _check_question(self, question: events.Question) -> events.Question:
        match question:
            case events.Share() if question.folder and question.stock[0]:
                cause = f"{self._host_name} has files for it, and does not see that folder. {_GIVE_SECRET_OR_DISK}"
                return events.Share(question.report, storage_error=cause)
            case events.Share() if question.folder:
                return events.Share(question.report, None, question.folder)
            case events.Share():
                paths = [Path(name_of(name)) for name in question.manifest or ()]
                if question.in_place or any(path.is_absolute() or ".." in path.parts for path in paths):
                    raise ValueError("a file lies outside its checkpoint")
            case events.NextBatches():
                raise ValueError(f"reading a dataset {NEEDS_SECRET}")
            case events.ReadLine():
                raise ValueError(f"a debugger's prompt {NEEDS_SECRET}")
            case events.NextCall():
                raise ValueError("only a WorkerGroup takes calls")
        return question


class UntrustingAgent(JoinedAgent):
    """The host's end. It runs only its own job, and touches only folders that it finds itself."""

    _staging: Path | None = None  # None: this host does not see the run directory

    def handle(self, request: requests.Request) -> object:
        match request:
            case requests.Probe(probe.Describe(variables, given)):
                return super().handle(requests.Probe(probe.Describe(forwarded_variables(variables), given)))
            case requests.Prepare():
                super().handle(self._own_preparation(request))
                return self._staging is not None, b""
            case requests.StartWorkers() if len(request.places) <= MAX_WORKERS_ON_HOST:
                return super().handle(self._own_start(request))
            case requests.ReservePorts() if request.count > MAX_WORKERS_ON_HOST:
                raise ValueError("it was asked for too many ports")
        if not isinstance(request, _HARMLESS):
            raise PermissionError(f"{type(request).__name__} {NEEDS_SECRET}")
        return super().handle(request)

    def tell(self, orders: Sequence[tuple[int, events.Order]]) -> None:
        super().tell([(rank, self._with_own_folders(_bare_order(order))) for rank, order in orders])

    def _hear(self, heard: events.Heard) -> events.Heard:
        return [(rank, _bare_event(event)) for rank, event in super()._hear(heard)]

    @property
    def _storage(self) -> Place:
        return locate(self._own.storage_path or DEFAULT_STORAGE, None, "the storage path")

    @property
    def _run_path(self) -> Path:
        return Path(self._storage.path, self._own.run_name)

    def _own_preparation(self, asked: requests.Prepare) -> requests.Prepare:
        assert self._own.job
        if asked.gpus and not set(asked.gpus) <= set(visible_gpus()):
            raise ValueError("it was given GPUs that it does not have")
        wanted, _, number = asked.staging.partition(b"/attempt")
        folders = () if self._storage.filesystem else self._run_path.glob(".staging-*")
        found = (folder for folder in folders if digest(folder.name) == wanted and os.access(folder, os.W_OK))
        self._staging = next((folder / f"attempt{int(number)}" for folder in found), None)
        gpus, reads_stdin = asked.gpus or None, self._own.job.reads_stdin
        return requests.Prepare(gpus, asked.threads, asked.has_port_range, b"", reads_stdin=reads_stdin)

    def _own_start(self, asked: requests.StartWorkers) -> requests.StartWorkers:
        return requests.StartWorkers(
            list(map(_checked_place, asked.places)),
            resume_from=asked.resume_from and self._checkpoint_to_resume(asked.resume_from),
            staging=os.fsencode(self._staging or ""),
            run_name=os.fsencode(self._own.run_name),
            run_path=os.fsencode(self._run_path),
            inputs=pickle.dumps(JobInputs(pickle.dumps(self._storage), self._own.metadata)),
        )

    def _checkpoint_to_resume(self, wanted: bytes) -> bytes:
        for folder in (*self._checkpoints().values(), self._staging / "first") if self._staging else ():
            if digest(folder.relative_to(self._run_path)) == wanted:
                return os.fsencode(folder)
        raise FileNotFoundError(f"the checkpoint to resume from is not in {self._run_path}")

    def _checkpoints(self) -> dict[str, Path]:
        """By name, as this host's own storage lists them."""
        store = LocalStore(self._run_path)
        index = load_index(store.read) if self._staging else None
        return {entry.name: store.local_copy(entry) for entry in index.checkpoints} if index else {}

    def _with_own_folders(self, order: events.Order) -> events.Order:
        if not (isinstance(order, events.Answer) and isinstance(listed := order.value, events.Listed)):
            return order
        if listed.is_for_resuming and listed.checkpoints and not self._staging:  # or its ranks would start afresh
            cause = f"the checkpoint cannot reach {socket.gethostname()}. {_GIVE_SECRET_OR_DISK}."
            return replace(order, value=events.Refusal(f"Cannot resume: {cause}"))
        try:
            own = self._checkpoints()
        except (ValueError, OSError) as error:
            return replace(order, value=events.Refusal(printable(f"Cannot list the checkpoints here: {error}")))
        found = [replace(one, path=os.fsencode(own[one.name])) for one in listed.checkpoints if one.name in own]
        return replace(order, value=events.Listed(True, found))


def digest(place: str | bytes | Path) -> bytes:
    return hashlib.sha256(os.fsencode(place)).hexdigest().encode()


def _checked_place(place: requests.WorkerPlace) -> requests.WorkerPlace:
    """Its texts go into a worker's environment."""
    if place.store_ip:
        parse_ip(place.store_ip)
    if not all(map(_INTERFACES.fullmatch, place.pin.variables.values())):
        raise ValueError("a pin may name only interfaces")
    if not all(map(_ENDPOINT.fullmatch, place.servers)):
        raise ValueError("a server may be only an address and a port")
    return dataclasses.replace(place, connect_error=printable(place.connect_error))


def _bare_event(event: events.Event) -> events.Event:
    """Without payloads and paths."""
    match event:
        case events.Raised():
            return replace(event, exception=None)
        case events.Returned():
            return events.Returned(None)
        case events.Asked(number, events.Share() as share) if share.folder:
            return events.Asked(number, replace(share, folder=b"-"))
        case events.Asked(number, events.Meet(call, data)):
            return events.Asked(number, events.Meet(call, events.Value(data.plain)))
    return event


def _bare_order(order: events.Order) -> events.Order:
    """Without payloads and paths."""
    if not isinstance(order, events.Answer):
        return order
    match value := order.value:
        case events.Value():
            value = events.Value(value.plain)
        case events.Listed():
            value = replace(value, checkpoints=[replace(one, path=b"") for one in value.checkpoints])
        case events.Refusal():
            value = events.Refusal(printable(value.text), value.is_os_error)
        case events.Fetched() | events.PackedBatches():
            value = events.Refusal(f"sending files {NEEDS_SECRET}", is_os_error=True)
    return replace(order, value=value)


def _replied(value: object, error: str = "") -> Future[requests.Reply]:
    """Here, with no word to the host."""
    reply: Future[requests.Reply] = Future()
    reply.set_result(requests.Reply(0, msgspec.Raw(msgspec.msgpack.encode(value)), error))
    return reply
