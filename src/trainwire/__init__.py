"""Multi-node training on addresses that were measured, not guessed."""

from trainwire._config import NetworkConfig, RunConfig, ScalingConfig
from trainwire._connect import connect
from trainwire._errors import NetworkError, TrainingFailedError
from trainwire._storage.checkpoint import Checkpoint
from trainwire._storage.result import Result
from trainwire._worker.context import TrainContext, get_checkpoint, get_context, report

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "NetworkConfig",
    "NetworkError",
    "Result",
    "RunConfig",
    "ScalingConfig",
    "TrainContext",
    "TrainingFailedError",
    "connect",
    "get_checkpoint",
    "get_context",
    "report",
]
