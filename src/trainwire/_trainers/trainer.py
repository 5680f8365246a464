"""What the trainers of all frameworks share."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypedDict, TypeVar

from trainwire._config import RunConfig, ScalingConfig, check_type, own_config
from trainwire._config.validation import ValidationConfig, own_validation_config
from trainwire._storage.checkpoint import Checkpoint, local_folder, own_checkpoint
from trainwire._storage.result import Result, holds_run, open_store
from trainwire._supervisor.context import Inputs
from trainwire._supervisor.datasets import DataConfig, check_datasets
from trainwire._supervisor.pickling import check_picklable, pack_function, takes_config
from trainwire._supervisor.run import run_job
from trainwire._trainers import saved_trainer
from trainwire._trainers.platform import platform_group
from trainwire._worker.process import Job
from trainwire._worker.specs import Framework

_Self = TypeVar("_Self", bound="Trainer")


class TrainerArguments(TypedDict, total=False):
    train_loop_config: Mapping[str, Any] | None
    scaling_config: ScalingConfig | None
    run_config: RunConfig | None
    datasets: Mapping[str, Any] | None
    dataset_config: DataConfig | None
    validation_config: ValidationConfig | None
    metadata: dict[str, Any] | None
    resume_from_checkpoint: Checkpoint | None


class Trainer:
    """As it stands, it runs plain workers, with no framework."""

    # For a trainer that an earlier release pickled
    _has_no_size = False
    validation_config: ValidationConfig | None = None

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Mapping[str, Any] | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Any] | None = None,
        dataset_config: DataConfig | None = None,
        validation_config: ValidationConfig | None = None,
        metadata: dict[str, Any] | None = None,
        resume_from_checkpoint: Checkpoint | None = None,
    ) -> None:
        takes_config(train_loop_per_worker)
        check_datasets(datasets, dataset_config)
        check_type("metadata", metadata, dict)
        try:
            json.dumps(metadata)
        except (TypeError, ValueError) as error:
            raise TypeError(f"metadata must be plain JSON: {error}.") from None
        self.train_loop_per_worker = train_loop_per_worker
        self.train_loop_config = train_loop_config
        self.scaling_config = own_config("scaling_config", scaling_config, ScalingConfig)
        self._has_no_size = scaling_config is None
        self.run_config = own_config("run_config", run_config, RunConfig)
        self.datasets = dict(datasets or {})
        self.data_config = dataset_config or DataConfig()
        self.validation_config = own_validation_config(validation_config)
        self.metadata = metadata or {}
        self.resume_from_checkpoint = resume_from_checkpoint and own_checkpoint(
            "resume_from_checkpoint", resume_from_checkpoint
        )

    def fit(self) -> Result:
        """Runs the function on every worker. Raises TrainingFailedError unless it returns on all."""
        # Copying checks them again: they may have been changed since they were made.
        scaling = own_config("scaling_config", self.scaling_config, ScalingConfig)
        config = own_config("run_config", self.run_config, RunConfig)
        if self.resume_from_checkpoint:
            local_folder(self.resume_from_checkpoint)  # refuses one that is not there
        check_picklable("validation_config", self.validation_config)
        job = Job(self._framework(), pack_function(self.train_loop_per_worker, self.train_loop_config))
        arguments = {"scaling_config": scaling, "run_config": config, "metadata": self.metadata, **self._configs()}
        saved = saved_trainer.files_for(arguments, list(self.datasets), job.function)
        inputs = Inputs(
            self.train_loop_config, self.datasets, self.data_config, self.metadata, self.resume_from_checkpoint, saved
        )
        inputs = replace(
            inputs, has_no_size=self._has_no_size and scaling == ScalingConfig(), validation=self.validation_config
        )
        if (group := platform_group(config, scaling)) and group.size > 1:
            from trainwire._trainers.joined.command import HostCommand
            from trainwire._trainers.joined.run import run_joined

            loop_config = json.dumps(self.train_loop_config, skipkeys=True, default=lambda value: type(value).__name__)
            return run_joined(
                HostCommand(group, repr((config.name, sys.argv, loop_config)), job, scaling, config, inputs)
            )
        return run_job(job, scaling, config, inputs)

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> bool:
        """Whether `path` is the directory of a run."""
        return holds_run(open_store(path, storage_filesystem))

    @classmethod
    def restore(
        cls: type[_Self],
        path: str | os.PathLike[str],
        train_loop_per_worker: Callable[..., Any] | None = None,
        train_loop_config: Mapping[str, Any] | None = None,
        *,
        storage_filesystem: Any = None,
        **arguments: Any,
    ) -> _Self:
        """A trainer whose `fit()` resumes the run in `path`. Any of the trainer's arguments replaces the stored one.

        Without `train_loop_per_worker` this unpickles the stored function, so restore only runs that you trust.
        """
        given = {"train_loop_per_worker": train_loop_per_worker, "train_loop_config": train_loop_config, **arguments}
        return cls(**saved_trainer.arguments_from(open_store(path, storage_filesystem), given, cls._config_classes()))

    def _framework(self) -> Framework:
        return Framework()

    def _configs(self) -> dict[str, Any]:
        """The framework's own config objects, by argument."""
        return {}

    @classmethod
    def _config_classes(cls) -> dict[str, type]:
        return {}
