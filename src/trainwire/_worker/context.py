"""What a training function calls."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trainwire._storage.checkpoint import Checkpoint

if TYPE_CHECKING:
    from trainwire._worker.reporter import Reporter
    from trainwire._worker.specs import WorkerSpec

_active: tuple[WorkerSpec, Reporter] | None = None


class TrainContext:
    """This worker's place in the run. Get it from `get_context()`."""

    def get_experiment_name(self) -> str:
        return current_spec("get_experiment_name").run_name

    def get_world_size(self) -> int:
        return current_spec("get_world_size").world_size

    def get_world_rank(self) -> int:
        return current_spec("get_world_rank").rank

    def get_local_rank(self) -> int:
        return current_spec("get_local_rank").local_rank

    def get_local_world_size(self) -> int:
        return current_spec("get_local_world_size").local_world_size

    def get_node_rank(self) -> int:
        return current_spec("get_node_rank").node_rank


def get_context() -> TrainContext:
    _session("get_context")
    return TrainContext()


def get_checkpoint() -> Checkpoint | None:
    """The checkpoint to resume from: the latest of an earlier run with the same name and storage."""
    path = current_spec("get_checkpoint").resume_from
    return Checkpoint(path) if path else None


def report(
    metrics: Mapping[str, Any], checkpoint: Checkpoint | None = None, checkpoint_dir_name: str | None = None
) -> None:
    """Records metrics, and copies the checkpoint's files before it returns. It waits for no other worker.

    Every worker should call it equally often: the files that ranks give in their nth call form one checkpoint.
    """
    _session("report")[1].report(metrics, checkpoint, checkpoint_dir_name)


def activate(spec: WorkerSpec, reporter: Reporter) -> None:
    global _active
    _active = (spec, reporter)


def current_spec(caller: str) -> WorkerSpec:
    return _session(caller)[0]


def _session(caller: str) -> tuple[WorkerSpec, Reporter]:
    if _active is None:
        raise RuntimeError(f"{caller}() works only inside a training function, run by a trainer's fit().")
    return _active
