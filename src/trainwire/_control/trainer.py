"""What the trainers of all frameworks share."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from trainwire._config import RunConfig, ScalingConfig, check_type
from trainwire._control.pickling import pack_function, takes_config
from trainwire._control.run import run_job
from trainwire._storage.result import Result
from trainwire._worker.process import Job
from trainwire._worker.specs import Framework


class Trainer(abc.ABC):
    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        train_loop_config: Mapping[str, Any] | None,
        scaling_config: ScalingConfig | None,
        run_config: RunConfig | None,
    ) -> None:
        takes_config(train_loop_per_worker)
        check_type("scaling_config", scaling_config, ScalingConfig)
        check_type("run_config", run_config, RunConfig)
        self.train_loop_per_worker = train_loop_per_worker
        self.train_loop_config = train_loop_config
        self.scaling_config = scaling_config or ScalingConfig()
        self.run_config = run_config or RunConfig()

    @abc.abstractmethod
    def _framework(self) -> Framework: ...

    def fit(self) -> Result:
        """Runs the function on every worker. Raises TrainingFailedError unless it returns on all."""
        # Copying checks them again: they may have been changed since they were made.
        scaling, config = dataclasses.replace(self.scaling_config), dataclasses.replace(self.run_config)
        job = Job(self._framework(), pack_function(self.train_loop_per_worker, self.train_loop_config))
        return run_job(job, scaling, config)
