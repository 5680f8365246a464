"""The exceptions that users catch."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass


class WorkerFailures(Mapping[int, BaseException]):
    """What each rank raised. Loading an exception imports the user's modules, so that waits until it is asked for."""

    def __init__(self, failures: Mapping[int, tuple[bytes | None, str]]) -> None:
        """By rank: the pickled exception, and the words that stand in for one that does not load."""
        self._failures = failures
        self._loaded: dict[int, BaseException] = {}

    def __getitem__(self, rank: int) -> BaseException:
        if rank not in self._loaded:
            pickled, words = self._failures[rank]
            self._loaded[rank] = RuntimeError(words)
            # Its __init__ may take other arguments, and its module may parse ours as it is imported.
            with contextlib.suppress(Exception, SystemExit):
                if pickled:
                    self._loaded[rank] = pickle.loads(pickled)
        return self._loaded[rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self._failures)

    def __len__(self) -> int:
        return len(self._failures)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[object, ...]:
        return WorkerFailures, (self._failures,)


class TrainingFailedError(RuntimeError):
    """A run did not finish. `worker_failures` maps ranks to what they raised, the root cause first."""

    __module__ = "trainwire"

    def __init__(self, message: str, worker_failures: Mapping[int, BaseException] | None = None) -> None:
        super().__init__(message)
        self.worker_failures = worker_failures or {}


class NetworkError(TrainingFailedError):
    """The network cannot carry the job. `code` is stable, and `trainwire explain CODE` says what it means."""

    __module__ = "trainwire"

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class WorkerGroupError(TrainingFailedError):
    """A worker raised, died or hung, or its host was lost."""

    __module__ = "trainwire"


class ControllerError(TrainingFailedError):
    """The fault was not a worker's: no room on the cluster, storage that failed, or a callback that raised."""

    __module__ = "trainwire"

    def __init__(self, message: str, controller_failure: BaseException | None = None) -> None:
        super().__init__(message)
        self.controller_failure = controller_failure or RuntimeError(message)


@dataclass(frozen=True)
class PreemptionInfo:
    """Which hosts are about to go, by Ray's node id, and when: in Unix milliseconds, or None if unknown."""

    deadline_ms: int | None
    preempted_node_to_ranks: dict[str, list[int]]

    @property
    def preempted_node_ids(self) -> list[str]:
        """The hosts that are about to go."""
        return sorted(self.preempted_node_to_ranks)

    @property
    def preempted_ranks(self) -> list[int]:
        """The ranks on those hosts."""
        return sorted(rank for ranks in self.preempted_node_to_ranks.values() for rank in ranks)


class PreemptionError(TrainingFailedError):
    """The run was pre-empted, and may not restart."""

    __module__ = "trainwire"

    def __init__(self, message: str, preemption_info: PreemptionInfo | None = None) -> None:
        super().__init__(message)
        self.preemption_info = preemption_info
