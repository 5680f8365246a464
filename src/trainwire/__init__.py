"""Multi-node training on addresses that were measured, not guessed."""

import importlib as _importlib
import typing as _typing

from trainwire._config import CheckpointConfig, FailureConfig, NetworkConfig, RunConfig, ScalingConfig
from trainwire._connect import connect
from trainwire._control.callbacks import UserCallback
from trainwire._control.datasets import DataConfig
from trainwire._errors import (
    ControllerError,
    NetworkError,
    PreemptionError,
    PreemptionInfo,
    TrainingFailedError,
    WorkerGroupError,
)
from trainwire._storage.checkpoint import (
    Checkpoint,
    CheckpointConsistencyMode,
    CheckpointUploadMode,
    ReportedCheckpoint,
    ReportedCheckpointStatus,
)
from trainwire._storage.result import Result
from trainwire._worker.context import (
    TrainContext,
    annotate,
    get_all_reported_checkpoints,
    get_checkpoint,
    get_context,
    get_dataset_shard,
    get_preemption_info,
    report,
)

if _typing.TYPE_CHECKING:
    from trainwire._control.worker_group import WorkerGroup

__version__ = "0.1.0"

__all__ = [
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
    "TrainingFailedError",
    "UserCallback",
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

_SUBMODULES = ("collective", "tensorflow", "torch")


def __getattr__(name: str) -> _typing.Any:
    """So that `train.torch` works after `import trainwire as train`."""
    if name == "WorkerGroup":  # it brings in the whole driver, which workers and most commands do not need
        return _importlib.import_module("trainwire._control.worker_group").WorkerGroup
    if name not in _SUBMODULES:
        raise AttributeError(f"module 'trainwire' has no attribute {name!r}")
    return _importlib.import_module(f"trainwire.{name}")
