"""`ray.air.session`: what `get_context()` answers, as plain functions."""

from __future__ import annotations

from typing import Any

from trainwire import get_checkpoint, get_context, get_dataset_shard, report

__all__ = [
    "get_checkpoint",
    "get_dataset_shard",
    "get_experiment_name",
    "get_local_rank",
    "get_local_world_size",
    "get_metadata",
    "get_node_rank",
    "get_trial_dir",
    "get_trial_id",
    "get_trial_name",
    "get_world_rank",
    "get_world_size",
    "report",
]


def get_experiment_name() -> str:
    """Returns the run's name."""
    return get_context().get_experiment_name()


def get_metadata() -> dict[str, Any]:
    """Returns the trainer's `metadata`."""
    return get_context().get_metadata()


def get_trial_name() -> str:
    """Returns the run's name. Older scripts know a run as a trial."""
    return get_context().get_trial_name()


def get_trial_id() -> str:
    """Returns the run's name."""
    return get_context().get_trial_id()


def get_trial_dir() -> str:
    """Returns the run directory."""
    return get_context().get_trial_dir()


def get_world_size() -> int:
    """Returns the number of workers on all hosts."""
    return get_context().get_world_size()


def get_world_rank() -> int:
    """Returns this worker's number among all workers, from 0."""
    return get_context().get_world_rank()


def get_local_rank() -> int:
    """Returns this worker's number on its host, from 0."""
    return get_context().get_local_rank()


def get_local_world_size() -> int:
    """Returns the number of workers on this host."""
    return get_context().get_local_world_size()


def get_node_rank() -> int:
    """Returns this host's number, from 0."""
    return get_context().get_node_rank()
