"""`ray.air.config`: the same classes as in `trainwire`."""

from trainwire import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig

__all__ = ["CheckpointConfig", "FailureConfig", "RunConfig", "ScalingConfig"]
