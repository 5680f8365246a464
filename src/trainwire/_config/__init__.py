"""What users configure. Every value is checked here, before anything starts."""

from trainwire._config.checks import (
    check_choice,
    check_count,
    check_folder_name,
    check_seconds,
    check_type,
    own_config,
    refuse_if,
)
from trainwire._config.network import RENDEZVOUS_TIMEOUT_S, NetworkConfig
from trainwire._config.run import ENGINES, CheckpointConfig, FailureConfig, RunConfig
from trainwire._config.scaling import STRATEGIES, ScalingConfig, resources_of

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
