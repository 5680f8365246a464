"""The exceptions that users catch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


class TrainingFailedError(RuntimeError):
    """A run did not finish. `worker_failures` maps ranks to what they raised, the root cause first."""

    __module__ = "trainwire"

    def __init__(self, message: str, worker_failures: Mapping[int, BaseException] | None = None) -> None:
        super().__init__(message)
        self.worker_failures = dict(worker_failures or {})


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
