"""Workers that stay alive between calls."""

from __future__ import annotations

import contextlib
import functools
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from trainwire._config import NetworkConfig, RunConfig, ScalingConfig
from trainwire._control.attempt import Attempt
from trainwire._control.failures import Failure, to_fault
from trainwire._control.pickling import pack
from trainwire._control.placer import Placer
from trainwire._control.policy import Fault
from trainwire._control.run import open_run
from trainwire._control.setting import Inputs
from trainwire._worker.events import Raised, Returned
from trainwire._worker.process import Job
from trainwire._worker.serving import serve
from trainwire._worker.specs import Framework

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
        engine: Literal["local", "ray"] | None = None,
        network: NetworkConfig | None = None,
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
        with self._ending_on_error():
            storage = held.enter_context(tempfile.TemporaryDirectory(prefix="trainwire-group-"))
            config = RunConfig("group", storage, engine=engine, network=network)
            job = Job(framework, pack(functools.partial(serve, framework)))
            setting, opened = held.enter_context(open_run(job, scaling, config, Inputs(), is_kept=False))
            attempt = Attempt(setting, opened, Placer(opened, scaling, setting.recorder.notify), 0)
            held.callback(attempt.close)
            self._crew, self._watch = attempt.crew, attempt.start(may_restart=False)
            self._idle = attempt.desk.idle
            self._watch.until(lambda: len(self._idle) == len(self._crew.host_of_rank))
        seats = [(host.node, gpus) for host in self._crew.hosts for gpus in host.gpus_by_worker]
        for rank, (node, gpus) in enumerate(seats):
            ip = node.contact.known_as or "127.0.0.1"
            self.workers.append(Worker(WorkerMetadata(node.name, ip, node.id, self._watch.pids[rank], list(gpus))))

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
        if self._close.alive and worker_index not in range(len(self.workers)):
            raise ValueError(f"execute_single(worker_index={worker_index!r}): the ranks are 0 to {len(self) - 1}.")
        return self._call([worker_index], functools.partial(func, *args, **kwargs))[0]

    def shutdown(self) -> None:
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

        def outcomes() -> dict[int, Returned | Raised | None]:
            return {rank: self._idle[rank][1].last for rank in ranks if rank in self._idle}

        def failures() -> list[Failure]:
            raised = {rank: last for rank, last in outcomes().items() if isinstance(last, Raised)}
            return [Failure(rank, self._crew.name_of_rank(rank), last) for rank, last in raised.items()]

        with self._ending_on_error():
            for rank in ranks:
                self._crew.answer(rank, self._idle.pop(rank)[0], packed)
            self._watch.until(lambda: len(outcomes()) == len(ranks) or bool(failures()))
            if not self._watch.until(lambda: len(outcomes()) == len(ranks), _AFTER_ERROR_S):
                raise self._watch.blame(failures())
        if failures():
            raise to_fault(failures()).error
        return [pickle.loads(last.value) for last in outcomes().values() if isinstance(last, Returned) and last.value]

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with self._held.pop_all():  # so that the run hears how it ended
                self.shutdown()
                if isinstance(error, Fault):
                    raise error.error from None
                raise
