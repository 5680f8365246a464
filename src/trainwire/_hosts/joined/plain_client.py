"""The supervisor's end of the agent protocol where there is no secret. No pickle, path or file leaves or gets in."""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec
from msgspec.msgpack import encode
from msgspec.structs import replace

from trainwire._agent.protocol import events, requests
from trainwire._agent.protocol.client import AgentClient
from trainwire._agent.worker.specs import HostSpec, WorkerSpec
from trainwire._hosts.joined.plain import (
    GIVE_SECRET_OR_DISK,
    NEEDS_SECRET,
    Place,
    PlainAnswer,
    PlainHost,
    PlainWorker,
    digest,
    repickled,
    unpickled,
)
from trainwire._link.channel import Stream
from trainwire._run.storage.files import Piece, name_of

_AS_THEY_ARE = (requests.Probe, requests.OpenStore, requests.ReservePorts, requests.Examine, requests.EndWorkers)
_BROADCAST_BYTES = 64 << 20  # the most that broadcast_from_rank_zero takes
_LIMIT_BYTES = 2 * _BROADCAST_BYTES
_MAX_UNANSWERED = 10_000


class PlainClient(AgentClient):
    def __init__(self, stream: Stream, wake: Callable[[], None], host_name: str) -> None:
        super().__init__(stream, wake, _LIMIT_BYTES)
        self.send = self._send
        self._host_name = host_name
        self._unanswered = 0
        self._ranks: set[int | None] = {None}
        self._questions: dict[tuple[int, int], type] = {}

    def call(self, request: requests.Request) -> Future[requests.Reply]:
        if isinstance(request, requests.Prepare):
            return super().call(requests.Prepare(encode(_plain_host(pickle.loads(request.spec)))))
        if isinstance(request, requests.StartWorkers):
            workers = [_plain_worker(pickle.loads(spec)) for spec in request.specs]
            self._ranks = {None, *(worker.place.rank for worker in workers)}
            self._unanswered = 0
            return super().call(requests.StartWorkers(b"", list(map(encode, workers))))
        if isinstance(request, _AS_THEY_ARE):
            return super().call(request)
        if isinstance(request, requests.ReadPieces):  # only a share without files gets so far
            return _replied([Piece(b".")])
        return _replied(None, f"sending files {NEEDS_SECRET}")

    def take_events(self) -> events.Heard:
        try:
            return [(rank, self._checked(rank, event)) for rank, event in super().take_events()]
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            self.loss = self.loss or f"was lost: it has sent what no agent would ({error})."
            self.close()
            return []

    def _checked(self, rank: int | None, event: events.Event) -> events.Event:
        if rank not in self._ranks:
            raise ValueError(f"rank {rank} does not run there")
        match event:
            case events.Raised():
                return replace(event, exception=None)
            case events.Returned():
                return events.Returned(None)
            case events.Wrote():
                raise ValueError("it has none of the run's files")
            case events.Reported() if event.checkpoint_name is not None:
                return replace(event, checkpoint_name=None)
            case events.Asked(number, question) if rank is not None:
                self._count_question()
                self._questions[rank, number] = type(question)
                return events.Asked(number, self._checked_question(question))
        return event

    def _count_question(self) -> None:
        """Each takes memory here, and then its answer does, until that is acknowledged."""
        self._unanswered += 1
        if self._unanswered > _MAX_UNANSWERED or self._channel.kept_bytes > _BROADCAST_BYTES * len(self._ranks):
            raise ValueError("it asks and asks, and takes no answer")

    def _checked_question(self, question: events.Question) -> events.Question:
        match question:
            case events.Share() if question.folder and not question.stock[0]:  # a folder without files
                return events.Share(question.report, None, b"-")
            case events.Share() if question.folder:
                cause = f"{self._host_name} has files for it, and does not see that folder. {GIVE_SECRET_OR_DISK}"
                return events.Share(question.report, storage_error=cause)
            case events.Share():
                paths = [Path(name_of(name)) for name in question.manifest or ()]
                if question.in_place or any(path.is_absolute() or ".." in path.parts for path in paths):
                    raise ValueError("a file lies outside its checkpoint")
            case events.Meet():
                return events.Meet(question.call, repickled(question.data))
            case events.NextBatches():
                raise ValueError(f"reading a dataset {NEEDS_SECRET}")
            case events.NextCall():
                raise ValueError("only a WorkerGroup takes calls")
        return question

    def _send(self, message: msgspec.Struct) -> None:
        if isinstance(message, requests.Orders):
            message = requests.Orders([(rank, self._plain_order(rank, order)) for rank, order in message.by_rank])
        self._channel.send(message)

    def _plain_order(self, rank: int, order: events.Order) -> events.Order:
        if not isinstance(order, events.Answer):
            return order
        self._unanswered -= 1
        answer = _plain_answer(self._questions.pop((rank, order.number), None), pickle.loads(order.value))
        return events.Answer(order.number, encode(answer))


def _replied(value: object, error: str = "") -> Future[requests.Reply]:
    """Here, with no word to the host."""
    reply: Future[requests.Reply] = Future()
    reply.set_result(requests.Reply(0, msgspec.Raw(encode(value)), error))
    return reply


def _plain_host(spec: HostSpec) -> PlainHost:
    staging, gpus = Path(spec.staging), spec.variables.get("CUDA_VISIBLE_DEVICES", "")
    attempt = int(staging.name.removeprefix("attempt"))
    return PlainHost(
        gpus.split(",") if gpus else [], spec.threads, digest(staging.parent.name), attempt, spec.has_port_range
    )


def _plain_worker(spec: WorkerSpec) -> PlainWorker:
    return PlainWorker(
        Place(**{name: getattr(spec, name) for name in Place.__struct_fields__}),
        json.loads(spec.tf_config)["cluster"]["worker"] if spec.tf_config else [],
        spec.connect_error,
        digest(Path(spec.resume_from).relative_to(spec.run_path)) if spec.resume_from else b"",
    )


def _plain_answer(question: type | None, value: Any) -> PlainAnswer:
    if isinstance(value, Exception):
        return PlainAnswer(error=str(value) or repr(value))
    if question is events.Meet:
        return PlainAnswer(data=unpickled(value))
    if question is events.ListCheckpoints:
        return PlainAnswer(checkpoints=[(name, metrics, status) for name, _, metrics, status in value[1]])
    if question is events.AgreeOnPreemption:
        return PlainAnswer(agreement=value)
    return PlainAnswer()
