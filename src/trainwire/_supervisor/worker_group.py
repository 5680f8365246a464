"""Workers that stay alive between calls."""

from __future__ import annotations

import contextlib
import functools
import pickle
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from trainwire._agent.protocol.events import Raised, Returned, Value
from trainwire._agent.worker.jobs import FunctionJob
from trainwire._agent.worker.process import serve
from trainwire._agent.worker.specs import Framework
from trainwire._run.config import NetworkConfig, RunConfig, ScalingConfig
from trainwire._supervisor.context import Inputs
from trainwire._supervisor.lifecycle import messages
from trainwire._supervisor.lifecycle.failures import Failure, Fault, root_cause, to_fault
from trainwire._supervisor.lifecycle.table import RUNNING
from trainwire._supervisor.pickling import pack
from trainwire._supervisor.run import open_run
from trainwire._supervisor.signals import SignalCatcher

_T = TypeVar("_T")
_Self = TypeVar("_Self", bound="WorkerGroup")

_AFTER_ERROR_S = 5.0


@dataclass(frozen=True)
class WorkerMetadata:
    hostname: str
    node_ip: str
    node_id: str
    pid: int
    gpu_ids: list[str]


@dataclass(frozen=True)
class Worker:
    metadata: WorkerMetadata


class WorkerGroup:
    """Places workers as a trainer would, and runs functions on them. Other keywords are ScalingConfig's.

    `workers` is in the order of ranks. Use the group from one thread, and `shutdown()` it, or use `with`.
    """

    def __init__(
        self,
        num_workers: int = 1,
        resources_per_worker: dict[str, float] | None = None,
        *,
        use_gpu: bool | None = None,
        engine: Literal["local", "ray", "ssh"] | None = None,
        network: NetworkConfig | None = None,
        hosts: str | Sequence[str] | None = None,
        **placement: Any,
    ) -> None:
        use_gpu = bool((resources_per_worker or {}).get("GPU")) if use_gpu is None else use_gpu
        scaling = ScalingConfig(
            num_workers=num_workers, use_gpu=use_gpu, resources_per_worker=resources_per_worker, **placement
        )
        framework, held = self._framework(), contextlib.ExitStack()
        self._held = held
        self._close = weakref.finalize(self, held.close)
        self.workers: list[Worker] = []
        self._signals = SignalCatcher()
        self._fault: Fault | None = None  # what has ended the group
        with self._ending_on_error():
            storage = held.enter_context(tempfile.TemporaryDirectory(prefix="trainwire-group-"))
            config = RunConfig("group", storage, engine=engine, network=network, hosts=hosts)
            job = FunctionJob(framework, pack(functools.partial(serve, framework)))
            _, self._supervisor = held.enter_context(
                open_run(job, scaling, config, Inputs(may_restart=False), self._signals, False)
            )
            self._run_until(lambda: bool(self._supervisor.state.ranks.connected))
            self._started = started = self._supervisor.workers
            self._run_until(lambda: len(started.requests.idle) == len(started.agents.host_of_rank))
        seats = [(host.node, gpus) for host in started.agents.hosts for gpus in host.gpus_by_worker]
        for rank, (node, gpus) in enumerate(seats):
            ip = node.contact.known_as or "127.0.0.1"
            self.workers.append(Worker(WorkerMetadata(node.name, ip, node.id, started.pids[rank], list(gpus))))

    def __len__(self) -> int:
        return len(self.workers)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def execute(self, func: Callable[..., _T], *args: Any, **kwargs: Any) -> list[_T]:
        """Runs `func` on all workers at once, and returns their results by rank. Raises WorkerGroupError.

        The group survives an exception, unless it leaves other workers stuck.
        """
        return self._call(range(len(self.workers)), functools.partial(func, *args, **kwargs))

    def execute_single(self, worker_index: int, func: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
        """Runs `func` on the worker of one rank, and returns its result."""
        if self._close.alive and worker_index not in range(len(self.workers)):
            raise ValueError(f"execute_single(worker_index={worker_index!r}): the ranks are 0 to {len(self) - 1}.")
        return self._call([worker_index], functools.partial(func, *args, **kwargs))[0]

    def shutdown(self) -> None:
        """Ends the workers, and frees their hosts."""
        self.workers = []
        self._close()

    def _framework(self) -> Framework:
        return Framework()

    def _call(self, ranks: Sequence[int], call: Callable[[], _T]) -> list[_T]:
        if not self._close.alive:
            raise RuntimeError("This WorkerGroup has been shut down.")
        try:
            packed = pack(call)
        except Exception as error:
            raise TypeError(f"The function or its arguments cannot be pickled for the workers: {error}.") from None

        started, idle = self._started, self._started.requests.idle

        def outcomes() -> dict[int, Returned | Raised | None]:
            return {rank: idle[rank][1].last for rank in ranks if rank in idle}

        def failures() -> list[Failure]:
            raised = {rank: last for rank, last in outcomes().items() if isinstance(last, Raised)}
            return [started.failure(rank, started.agents.name_of_rank[rank], last) for rank, last in raised.items()]

        with self._ending_on_error():
            self._signals.start()
            for rank in ranks:
                started.agents.answer(rank, idle.pop(rank)[0], Value(payload=packed))
            self._run_until(lambda: len(outcomes()) == len(ranks) or bool(failures()))
            deadline = time.monotonic() + _AFTER_ERROR_S
            self._run_until(lambda: len(outcomes()) == len(ranks) or time.monotonic() >= deadline)
            failed = failures()
            if len(outcomes()) < len(ranks) or (failed and root_cause(failed).is_echo and not self._links_work()):
                for failure in failed:
                    self._supervisor.feed(messages.WorkerEnded(failure))
                self._run_until(lambda: False)
        if failed:
            raise to_fault(failed).error
        return [pickle.loads(last.value) for last in outcomes().values() if isinstance(last, Returned) and last.value]

    def _links_work(self) -> bool:
        supervisor = self._supervisor
        supervisor.feed(messages.Stalled(is_urgent=True))
        self._run_until(lambda: supervisor.state.links.check_began is None or bool(supervisor.state.hosts.outages))
        return supervisor.state.links.broken_at is None and not supervisor.state.hosts.outages

    def _run_until(self, is_done: Callable[[], bool]) -> None:
        """Once the attempt is ending, only its end is worth waiting for."""
        supervisor = self._supervisor
        try:
            supervisor.run_until(lambda: supervisor.state.phase in RUNNING and is_done())
        finally:
            self._fault = supervisor.state.fault

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            with self._signals, self._shutting_down_on_error():
                yield
                if self._signals.caught:  # just too late for the loop to hear it
                    self._run_until(lambda: False)
        except KeyboardInterrupt:
            self.shutdown()
            raise

    @contextlib.contextmanager
    def _shutting_down_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with self._held.pop_all():  # so that the run hears how it ended
                self.shutdown()
                raise
