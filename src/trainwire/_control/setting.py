"""What stays the same through all attempts of a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainwire._config import RunConfig
from trainwire._control.callbacks import TrainRunContext
from trainwire._control.datasets import DataConfig
from trainwire._control.recorder import Recorder
from trainwire._storage.checkpoint import Checkpoint
from trainwire._storage.run_directory import RunDirectory
from trainwire._worker.process import Job


@dataclass(frozen=True)
class Inputs:
    """What a trainer brings, and a script does not."""

    train_loop_config: Mapping[str, Any] | None = None
    datasets: Mapping[str, Any] = field(default_factory=dict)
    data_config: DataConfig = field(default_factory=DataConfig)
    metadata: dict[str, Any] = field(default_factory=dict)
    first_checkpoint: Checkpoint | None = None
    saved_files: Mapping[str, bytes] = field(default_factory=dict)  # for `restore`


@dataclass(frozen=True)
class Setting:
    job: Job
    inputs: Inputs
    context: TrainRunContext
    run: RunDirectory
    recorder: Recorder

    @property
    def config(self) -> RunConfig:
        return self.context.run_config
