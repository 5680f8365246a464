"""What users configure. Every value is checked here, before anything starts."""

from trainwire._run.config.checks import (
    check_choice,
    check_count,
    check_folder_name,
    check_seconds,
    check_type,
    own_config,
    refuse_if,
)
from trainwire._run.config.run import (
    ENGINES,
    RENDEZVOUS_TIMEOUT_S,
    CheckpointConfig,
    FailureConfig,
    NetworkConfig,
    RunConfig,
)
from trainwire._run.config.scaling import STRATEGIES, ScalingConfig, resources_of

__all__ = [
    "ENGINES",
    "RENDEZVOUS_TIMEOUT_S",
    "STRATEGIES",
    "CheckpointConfig",
    "FailureConfig",
    "NetworkConfig",
    "RunConfig",
    "ScalingConfig",
    "check_choice",
    "check_count",
    "check_folder_name",
    "check_seconds",
    "check_type",
    "own_config",
    "refuse_if",
    "resources_of",
]
