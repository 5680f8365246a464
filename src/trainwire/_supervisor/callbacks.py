"""The user's hooks into a run."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from trainwire import _printing
from trainwire._errors import ControllerError
from trainwire._run.config import RunConfig, ScalingConfig
from trainwire._run.storage.checkpoint import Checkpoint


@dataclass(frozen=True)
class TrainRunContext:
    """What a callback is told about its run. `local_path` is the run directory, or its local working copy."""

    run_id: str
    run_config: RunConfig  # with its name and storage_path filled in
    scaling_config: ScalingConfig
    train_loop_config: Mapping[str, Any] | None = None
    local_path: str = ""  # the run directory; for remote storage, its working copy

    def get_run_config(self) -> RunConfig:
        """Returns `run_config`, with its name and storage path filled in."""
        return self.run_config


class UserCallback:
    """Subclass it, and list an instance in `RunConfig(callbacks=...)`. It runs in the driver, so keep it quick."""

    def before_run(self, run_context: TrainRunContext) -> None:
        """Once, before any worker is placed."""

    def after_report(
        self, run_context: TrainRunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        """Once all ranks have made a report, and its checkpoint is stored. `metrics` is in the order of ranks."""

    def after_exception(self, run_context: TrainRunContext, worker_exceptions: Mapping[int, Exception]) -> None:
        """When workers have failed, before any restart."""

    def after_run(self, run_context: TrainRunContext, error: BaseException | None) -> None:
        """Once, when the workers have gone. `error` is what `fit()` is about to raise."""


def call_hook(context: TrainRunContext, hook: str, **arguments: Any) -> None:
    """From the loop, which a `print` to a stalled reader must not hold up."""
    with (
        contextlib.redirect_stdout(_printing.queued(sys.stdout)),
        contextlib.redirect_stderr(_printing.queued(sys.stderr)),
    ):
        for callback in context.run_config.callbacks:
            _call(callback, hook, context, *arguments.values())


@contextlib.contextmanager
def around_run(context: TrainRunContext) -> Iterator[None]:
    """Each callback that has heard of the start hears of the end, whatever the others raise."""

    def end(callback: UserCallback, _kind: object, error: BaseException | None, _frames: object) -> None:
        _call(callback, "after_run", context, error)

    with contextlib.ExitStack() as started:
        for callback in context.run_config.callbacks:
            _call(callback, "before_run", context)
            started.push(functools.partial(end, callback))
        yield


def is_in_callback(frame: FrameType | None) -> bool:
    return frame is not None and any(caller.f_code is _call.__code__ for caller, _ in traceback.walk_stack(frame))


def _call(callback: UserCallback, hook: str, *arguments: Any) -> None:
    """Ray's callbacks lack the hooks that only ours have."""
    try:
        if method := getattr(callback, hook, None):
            method(*arguments)
    except Exception as error:
        raise ControllerError(f"{type(callback).__name__}.{hook} raised {error!r}", error) from error
