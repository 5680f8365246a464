"""The user's hooks into a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainwire._config import RunConfig, ScalingConfig
from trainwire._errors import ControllerError
from trainwire._storage.checkpoint import Checkpoint


@dataclass(frozen=True)
class TrainRunContext:
    run_id: str
    run_config: RunConfig  # with its name and storage_path filled in
    scaling_config: ScalingConfig
    train_loop_config: Mapping[str, Any] | None = None

    def get_run_config(self) -> RunConfig:
        return self.run_config


class UserCallback:
    """Subclass it, and list an instance in `RunConfig(callbacks=...)`. It runs in the driver, so keep it quick."""

    def after_report(
        self, run_context: TrainRunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        """Once all ranks have made a report, and its checkpoint is stored. `metrics` is in the order of ranks."""

    def after_exception(self, run_context: TrainRunContext, worker_exceptions: dict[int, Exception]) -> None:
        """When workers have failed, before any restart."""


def call_hook(context: TrainRunContext, hook: str, **arguments: Any) -> None:
    """Ray's callbacks lack the hooks that only ours have."""
    for callback in context.run_config.callbacks:
        try:
            if method := getattr(callback, hook, None):
                method(context, *arguments.values())
        except Exception as error:
            raise ControllerError(f"{type(callback).__name__}.{hook} raised {error!r}", error) from error
