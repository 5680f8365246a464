"""What the trainers of all frameworks share."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypedDict, TypeVar

from trainwire._agent.worker.jobs import FunctionJob
from trainwire._agent.worker.script import WithConfig
from trainwire._agent.worker.specs import Framework
from trainwire._run.config import (
    CheckpointConfig,
    FailureConfig,
    NetworkConfig,
    RunConfig,
    ScalingConfig,
    check_type,
    own_config,
)
from trainwire._run.config.run import ValidationConfig, own_validation_config
from trainwire._run.storage.checkpoint import Checkpoint, local_folder, own_checkpoint
from trainwire._run.storage.metrics import to_plain
from trainwire._run.storage.pickles import load_stored
from trainwire._run.storage.result import Result, holds_run, open_store
from trainwire._run.storage.run_directory import FUNCTION_FILE, TRAINER_FILE
from trainwire._run.storage.stores import CheckpointStore
from trainwire._supervisor.context import Inputs
from trainwire._supervisor.datasets import DataConfig, check_datasets
from trainwire._supervisor.pickling import check_picklable, pack_function, takes_config
from trainwire._supervisor.platform import platform_group
from trainwire._supervisor.run import run_job

_Self = TypeVar("_Self", bound="Trainer")
FORMAT = 1
MAX_FUNCTION_BYTES = 16 << 20
# Not the storage, which may move, nor callbacks and the runtime_env, which may hold secrets.
_RUN_CONFIGS = {"failure_config": FailureConfig, "checkpoint_config": CheckpointConfig, "network": NetworkConfig}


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
        job = FunctionJob(self._framework(), pack_function(self.train_loop_per_worker, self.train_loop_config))
        arguments = {"scaling_config": scaling, "run_config": config, "metadata": self.metadata, **self._configs()}
        saved = files_for(arguments, list(self.datasets), job.function)
        inputs = Inputs(
            self.train_loop_config, self.datasets, self.data_config, self.metadata, self.resume_from_checkpoint, saved
        )
        inputs = replace(
            inputs, has_no_size=self._has_no_size and scaling == ScalingConfig(), validation=self.validation_config
        )
        if (group := platform_group(config, scaling)) and group.size > 1:
            from trainwire._supervisor.joined.host import HostCommand
            from trainwire._supervisor.joined.run import run_joined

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
        return cls(**arguments_from(open_store(path, storage_filesystem), given, cls._config_classes()))

    def _framework(self) -> Framework:
        return Framework()

    def _configs(self) -> dict[str, Any]:
        """The framework's own config objects, by argument."""
        return {}

    @classmethod
    def _config_classes(cls) -> dict[str, type]:
        return {}


def files_for(arguments: Mapping[str, Any], datasets: list[str], function: bytes) -> dict[str, bytes]:
    """A trainer's arguments, for `restore`. Ours are JSON; only the user's own code is pickled."""
    config: RunConfig = arguments["run_config"]
    parts = {name: _plain(getattr(config, name)) for name in (*_RUN_CONFIGS, "engine", "hosts")}
    stored = {name: parts if value is config else _plain(value) for name, value in arguments.items()}
    document = {"format": FORMAT, "arguments": stored, "datasets": datasets}
    is_small = len(function) <= MAX_FUNCTION_BYTES
    return {FUNCTION_FILE: function if is_small else b"", TRAINER_FILE: json.dumps(document, indent=1).encode()}


def arguments_from(store: CheckpointStore, given: Mapping[str, Any], classes: Mapping[str, type]) -> dict[str, Any]:
    if not holds_run(store):
        raise ValueError(f"restore(path): {store.place} is not a trainwire run directory.")
    stored, datasets = _read(store, {"scaling_config": ScalingConfig, **classes})
    arguments = stored | {name: value for name, value in given.items() if value is not None}
    if missing := sorted(set(datasets) - set(arguments.get("datasets", ()))):
        raise ValueError(f"restore(datasets): datasets are not stored, so pass {missing[0]!r} again.")
    if "train_loop_per_worker" not in arguments:
        function, config = _load_function(store)
        arguments = {"train_loop_per_worker": function, "train_loop_config": config} | arguments
    elif "train_loop_config" not in arguments and store.read(FUNCTION_FILE):
        arguments["train_loop_config"] = _load_function(store)[1]
    storage, _, name = store.place.path.rpartition("/")
    config = own_config("restore(run_config)", arguments.get("run_config"), RunConfig)
    where = {"name": name, "storage_path": storage or "/", "storage_filesystem": store.place.filesystem}
    return arguments | {"run_config": dataclasses.replace(config, **where)}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return to_plain(value)


def _read(store: CheckpointStore, classes: Mapping[str, type]) -> tuple[dict[str, Any], list[str]]:
    def build(fields: Mapping[str, Any], kinds: Mapping[str, type]) -> dict[str, Any]:
        return {name: kinds[name](**v) if name in kinds and v is not None else v for name, v in fields.items()}

    if (data := store.read(TRAINER_FILE)) is None:
        return {}, []
    try:
        document = json.loads(data)
        if document["format"] != FORMAT:
            raise ValueError(f"it has format {document['format']!r}, and this trainwire reads {FORMAT}")
        arguments = build(document["arguments"], classes)
        arguments["run_config"] = RunConfig(**build(arguments["run_config"], _RUN_CONFIGS))
        return arguments, list(document["datasets"])
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(
            f"restore(path): cannot read {store.place / TRAINER_FILE}: {error}. "
            "A new trainer with the same name and storage_path resumes without it."
        ) from None


def _load_function(store: CheckpointStore) -> tuple[Any, Any]:
    try:
        if not (data := store.read(FUNCTION_FILE)):
            raise FileNotFoundError(f"none was stored, or it was larger than {MAX_FUNCTION_BYTES >> 20} MiB")
        call = load_stored(data)
    except Exception as error:
        raise ValueError(
            f"restore(path): the stored training function cannot be loaded ({error}). "
            "Pass train_loop_per_worker and train_loop_config."
        ) from None
    return (call.function, call.config) if isinstance(call, WithConfig) else (call, None)
