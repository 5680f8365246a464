"""Multi-node training on addresses that were measured, not guessed."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from trainwire import _ray_names

# As `ray` has them. They are not in __all__, where `import *` could hide a script's own names.
from trainwire._ray_names import init as init
from trainwire._ray_names import is_initialized as is_initialized
from trainwire._ray_names import shutdown as shutdown

if _typing.TYPE_CHECKING:
    from trainwire._agent.worker.context import (
        TrainContext,
        annotate,
        get_all_reported_checkpoints,
        get_checkpoint,
        get_context,
        get_dataset_shard,
        get_preemption_info,
        report,
    )
    from trainwire._connect import connect
    from trainwire._errors import (
        ControllerError,
        NetworkError,
        PreemptionError,
        PreemptionInfo,
        TrainingFailedError,
        WorkerGroupError,
    )
    from trainwire._run.config import CheckpointConfig, FailureConfig, NetworkConfig, RunConfig, ScalingConfig
    from trainwire._run.config.run import ValidationConfig, ValidationFn, ValidationTaskConfig
    from trainwire._run.storage.checkpoint import (
        Checkpoint,
        CheckpointConsistencyMode,
        CheckpointUploadMode,
        ReportedCheckpoint,
        ReportedCheckpointStatus,
    )
    from trainwire._run.storage.result import Result
    from trainwire._supervisor.callbacks import TrainRunContext, UserCallback
    from trainwire._supervisor.datasets import DataConfig
    from trainwire._supervisor.worker_group import WorkerGroup

__version__ = "0.1.0"

TRAIN_DATASET_KEY = "train"
"""The usual name of the training data in a trainer's `datasets`."""

__all__ = [
    "TRAIN_DATASET_KEY",
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointConsistencyMode",
    "CheckpointUploadMode",
    "ControllerError",
    "DataConfig",
    "FailureConfig",
    "NetworkConfig",
    "NetworkError",
    "PreemptionError",
    "PreemptionInfo",
    "ReportedCheckpoint",
    "ReportedCheckpointStatus",
    "Result",
    "RunConfig",
    "ScalingConfig",
    "TrainContext",
    "TrainRunContext",
    "TrainingFailedError",
    "UserCallback",
    "ValidationConfig",
    "ValidationFn",
    "ValidationTaskConfig",
    "WorkerGroup",
    "WorkerGroupError",
    "annotate",
    "connect",
    "get_all_reported_checkpoints",
    "get_checkpoint",
    "get_context",
    "get_dataset_shard",
    "get_preemption_info",
    "report",
]

# Searched in this order, the lightest first.
_HOMES = (
    "_errors",
    "_run.config",
    "_run.config.run",
    "_connect",
    "_run.storage.checkpoint",
    "_agent.worker.context",
    "_run.storage.result",
    "_supervisor.callbacks",
    "_supervisor.datasets",
    "_supervisor.worker_group",
)


def _load(name: str) -> object:
    """Names are imported on first use, since most commands need few. So `train.torch` works too."""
    for home in _HOMES if name in __all__ else ():
        if value := getattr(_importlib.import_module(f"trainwire.{home}"), name, None):
            globals()[name] = value
            return value
    return _ray_names.look_up(__name__, name)


def __dir__() -> list[str]:
    # Not the submodules: help() loads every name listed here, and some need a library that may be missing.
    return [*__all__, "__version__", "init", "is_initialized", "shutdown"]


if not _typing.TYPE_CHECKING:  # or a checker would accept any name
    __getattr__ = _load
    _sys.meta_path.append(_ray_names.AliasFinder())
