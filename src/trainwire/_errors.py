"""The exceptions that users catch."""

from __future__ import annotations

from collections.abc import Mapping


class TrainingFailedError(RuntimeError):
    """A run did not finish. `worker_failures` maps ranks to what they raised, the root cause first."""

    __module__ = "trainwire"

    def __init__(self, message: str, worker_failures: Mapping[int, BaseException] | None = None) -> None:
        super().__init__(message)
        self.worker_failures = dict(worker_failures or {})


class NetworkError(TrainingFailedError):
    """The network cannot carry the job. `code` is one of the stable codes in docs/errors.md."""

    __module__ = "trainwire"

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code
