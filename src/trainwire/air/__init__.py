"""The names of Ray 2.x's `ray.air`, for scripts that still use them."""

from trainwire import Checkpoint, Result
from trainwire._ray_names import answer_for_missing_names as _answer_for_missing_names
from trainwire.air import session
from trainwire.air.config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig

__all__ = ["Checkpoint", "CheckpointConfig", "FailureConfig", "Result", "RunConfig", "ScalingConfig", "session"]

_answer_for_missing_names(__name__)
