"""Resumes Lightning's Trainer. It leans on private names of the fit loop, and stays out where one is missing."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from trainwire._agent.worker.session import own_session
from trainwire.lightning._library import pl
from trainwire.lightning._state import FitLoopState, continue_loggers
from trainwire.torch._progress.loops import SAVE_EVERY, SNAPSHOT_EVERY
from trainwire.torch._progress.recovery import ProgressOptions, check_options
from trainwire.torch._trainers.adapting import Patches, data_identity, is_nested, stay_out
from trainwire.torch._trainers.data import DataPlace
from trainwire.torch._trainers.objects import TrainedObjects, describe_weights, engine_obstacle
from trainwire.torch._trainers.points import AFTER_UPDATE, AT_END
from trainwire.torch._trainers.recovery import TrainerRecovery
from trainwire.torch._trainers.search import Training

_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
_MOST_BEST = 5
_NEEDED = (
    "fit_loop.on_advance_start",
    "fit_loop.on_iteration_done",
    "fit_loop.epoch_loop.automatic_optimization._training_step",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._results",
    "_checkpoint_connector._restore_modules_and_callbacks",
    "_signal_connector._original_handlers",
    "_teardown",
)


class ProgressCallback(pl.Callback):
    """Makes `trainer.fit()` resume as it does by itself under `trainwire run`, and adds regular checkpoints.

    ```py
    trainer = Trainer(callbacks=[ProgressCallback()])
    ```

    The arguments are those of `trainwire.torch.Progress`.
    """

    def __init__(
        self,
        *,
        save_every: int | str | timedelta | None = SAVE_EVERY,
        snapshot_every: int = SNAPSHOT_EVERY,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self._options = check_options(save_every, snapshot_every, directory)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Follows this call of `fit`, unless `trainwire run` does so already."""
        if stage == "fit":
            _follow(trainer)


def follow(trainer: Any, call_setup_hook: Callable[[], None]) -> None:
    """The ranks are connected by now, and the loggers have yet to start."""
    _follow(trainer)
    call_setup_hook()


def _follow(trainer: Any) -> None:
    if "_teardown" in vars(trainer):
        return
    options = next((one._options for one in trainer.callbacks if isinstance(one, ProgressCallback)), None)
    with Patches() as patches:
        obstacle = "" if (is_inner := patches.enter_context(is_nested())) else _obstacle(trainer)
        if obstacle:
            stay_out(obstacle, trainer.is_global_zero)
        elif not (is_inner or _is_tuning(trainer)):
            recovery = patches.enter_context(contextlib.closing(TrainerRecovery(_training(trainer), options)))
            _FollowedLoop(trainer, recovery, patches.pop_all(), options)


class _FollowedLoop:
    """Wraps the methods of the trainer's loops for one call of `fit`."""

    def __init__(
        self, trainer: Any, recovery: TrainerRecovery, patches: Patches, options: ProgressOptions | None
    ) -> None:
        self._trainer, self._recovery, self._patches, self._options = trainer, recovery, patches, options
        self._muted = patches.enter_context(Patches())
        self._state = FitLoopState(trainer)
        self._data = DataPlace([trainer.lightning_module, *trainer.callbacks])
        self._objects: TrainedObjects | None = None
        self._is_between_updates = True
        self._has_sigterm = False
        if recovery.found:
            continue_loggers(trainer, recovery.found.trackers)
        # A later checkpoint of the script's would be loaded in vain, and could make Lightning skip the loop.
        given = os.path.basename(_given_checkpoint(trainer))
        if recovery.job_checkpoint or (recovery.is_from_memory and recovery.found and given != recovery.found.given):
            patches.wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._load_instead)
        patches.wrap(trainer.fit_loop, "run", self._run)
        patches.wrap(trainer, "_teardown", self._end)

    def _load_instead(self, real: Callable[..., None], given: object, *more: Any) -> None:
        real(self._recovery.job_checkpoint or None, *more)

    def _end(self, real: Callable[[], None]) -> None:
        try:
            self._patches.close()
        finally:
            real()

    def _run(self, real: Callable[[], None]) -> None:
        trainer, patches = self._trainer, self._patches
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        engine = getattr(trainer.strategy, "deepspeed_engine", None)
        if engine and (obstacle := engine_obstacle(engine)):
            stay_out(obstacle, trainer.is_global_zero)
            return real()
        package = type(fit_loop).__module__.rpartition(".")[0]
        patches.wrap(importlib.import_module(f"{package}.fetchers")._DataFetcher, "__iter__", self._begin_pass)
        patches.wrap(fit_loop, "on_advance_start", self._begin_epoch)
        patches.wrap(fit_loop, "on_run_end", self._finish)
        patches.wrap(epoch_loop, "advance", self._advance)
        patches.wrap(epoch_loop.automatic_optimization, "run", self._optimize)
        patches.wrap(epoch_loop.automatic_optimization, "_training_step", self._note_outputs)
        patches.wrap(trainer, "save_checkpoint", self._save_checkpoint)
        try:
            return real()
        except BaseException as error:
            self._recovery.fail(error)
            raise

    def _begin_pass(self, real: Callable[[Any], Any], fetcher: Any) -> Any:
        if fetcher is self._trainer.fit_loop._data_fetcher:
            self._data.begin_pass(fetcher.combined_loader.flattened)
        return real(fetcher)

    def _begin_epoch(self, real: Callable[[], None]) -> None:
        trainer, recovery = self._trainer, self._recovery
        if not self._objects:
            self._attach()
        if (target := recovery.target) and target.part == AT_END:
            recovery.restore()
            if trainer.fit_loop.done:
                raise StopIteration
        elif target:
            self._state.go_to_epoch(recovery.saved_loop)
        real()

    def _attach(self) -> None:
        trainer, recovery, module = self._trainer, self._recovery, self._trainer.lightning_module
        engine = getattr(trainer.strategy, "deepspeed_engine", None)
        optimizers = {f"optimizer{number or ''}": one for number, one in enumerate(trainer.optimizers)}
        settings = {
            f"scheduler{number or ''}": one.scheduler for number, one in enumerate(trainer.lr_scheduler_configs)
        }
        settings["scaler"] = getattr(trainer.precision_plugin, "scaler", None)
        self._objects = TrainedObjects(_modules(trainer), optimizers, settings, engine)
        self._state.begin_training()
        if recovery.found and trainer.global_step > recovery.found.step and not recovery.is_from_memory:
            recovery.forget_state()  # the script has loaded a later checkpoint
        sizes = _sizes(trainer, with_workers=self._options is not None)
        recovery.attach(self._objects, self._state, self._data, trainer.model, sizes, module.automatic_optimization)
        self._put_off_lightnings_handler()

    def _put_off_lightnings_handler(self) -> None:
        """It would end the job before the ranks have agreed on a step at which to save."""
        before = self._trainer._signal_connector._original_handlers.get(signal.SIGTERM)
        if own_session() and self._recovery.saves_on_notice and before is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self._has_sigterm = True

    def _advance(self, real: Callable[[Any], None], fetcher: Any) -> None:
        trainer, recovery, data = self._trainer, self._recovery, self._data
        loop, engine = trainer.fit_loop.epoch_loop, self._objects and self._objects.engine
        if target := recovery.target:
            recovery.go_to_data(lambda: iter(fetcher), target.item, trainer.current_epoch == 0)
            fetcher.fetched = target.item + len(getattr(fetcher, "batches", ()))
            fetcher.done |= fetcher.length is not None and fetcher.fetched >= fetcher.length
            if target.part == AFTER_UPDATE:
                self._state.go_to_batch(recovery.saved_loop)
            else:
                recovery.restore()
        is_clean = not engine.micro_steps % engine.gradient_accumulation_steps() if engine else self._is_between_updates
        if is_clean and not (recovery.target or loop.restarting):
            recovery.before_step(trainer.global_step, trainer.current_epoch)
            if self._has_sigterm and recovery.has_notice and (session := own_session()):
                session.preemption.note_taken()
                trainer._signal_connector.received_sigterm = True
        data.before_fetch()
        data.taken += 1
        step = trainer.global_step
        real(fetcher)
        self._is_between_updates = trainer.global_step > step  # a module that optimizes by itself may accumulate too

    def _optimize(self, real: Callable[..., Any], *arguments: Any) -> Any:
        if self._recovery.target:  # its update has been made, and the library goes on with what follows that
            self._recovery.restore()
            self._trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()
            outputs = self._state.outputs
        else:
            outputs = real(*arguments)
            self._recovery.after_update()
        self._state.outputs = {}
        return outputs

    def _note_outputs(self, real: Callable[..., Any], *arguments: Any) -> Any:
        result = real(*arguments)
        self._state.outputs = {} if result.loss is None else result.asdict()
        return result

    def _finish(self, real: Callable[[], None]) -> None:
        if self._objects:
            self._recovery.finish(self._trainer.global_step, self._trainer.current_epoch)
        real()

    def _save_checkpoint(self, real: Callable[..., None], filepath: Any, *more: Any, **named: Any) -> None:
        trainer, is_weights_only = self._trainer, more[0] if more else named.get("weights_only")

        def best() -> list[str]:
            return [path for one in trainer.checkpoint_callbacks for path in getattr(one, "best_k_models", ())][
                -_MOST_BEST:
            ]

        with self._recovery.saving(os.fspath(filepath), trainer.global_step, not is_weights_only, best):
            real(filepath, *more, **named)


def _obstacle(trainer: Any) -> str:
    try:
        for path in _NEEDED:
            functools.reduce(getattr, path.split("."), trainer)
    except AttributeError:
        return f"Lightning {sys.modules[type(trainer.fit_loop).__module__.partition('.')[0]].__version__}"
    session, device = own_session(), trainer.strategy.root_device.type
    kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    takes_iterator = "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters
    obstacles = {
        type(trainer.strategy).__name__: not kinds & _STRATEGIES,
        f"a device of the type {device}": device not in ("cpu", "cuda"),
        "a training_step that takes dataloader_iter": takes_iterator,
        "a trainer that does not span the run's workers": session and session.spec.world_size != trainer.world_size,
    }
    return next((name for name, applies in obstacles.items() if applies), "")


def _is_tuning(trainer: Any) -> bool:
    """Such a trial runs the fit loop again and again, and puts everything back."""
    finders = {"LearningRateFinder", "BatchSizeFinder"}
    return bool(trainer.fast_dev_run) or any(
        kind.__name__ in finders for one in trainer.callbacks for kind in type(one).__mro__
    )


def _training(trainer: Any) -> Training:
    module, source = trainer.lightning_module, trainer.fit_loop._data_source.instance
    numbers = {name: value for name, value in dict(module.hparams).items() if isinstance(value, int | float)}
    settings = {f"the hyperparameter {name}": str(value) for name, value in numbers.items()}
    settings |= {"the module": type(module).__name__, "accumulate_grad_batches": str(trainer.accumulate_grad_batches)}
    settings |= describe_weights(module)
    data = data_identity(getattr(source, "dataset", None))
    stage = (trainer.default_root_dir, sys.argv[1:], trainer.max_steps, trainer.max_epochs, data)
    return Training(settings, ascii(stage), _given_checkpoint(trainer))


def _given_checkpoint(trainer: Any) -> str:
    """`trainer.ckpt_path` is set only once it is loaded. Until then it is an argument of `Trainer._run`."""
    runs = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "_run")
    path = next((names.get("ckpt_path") for names in runs if names.get("self") is trainer), None)
    return os.fspath(path or "")


def _sizes(trainer: Any, with_workers: bool) -> dict[str, object]:
    """The place in the data depends on these."""
    loader = trainer.fit_loop._combined_loader.flattened[0]
    size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", 0)
    sizes: dict[str, object] = (
        {"the batch size, over all workers,": size * trainer.world_size} if with_workers else {"the batch size": size}
    )
    with contextlib.suppress(TypeError, AttributeError, NotImplementedError):
        sizes["the length of the data"] = len(loader.dataset)
    return sizes


def _modules(trainer: Any) -> dict[str, torch.nn.Module]:
    """Beside the model, a callback may hold one that follows it, such as an average."""
    others = {
        f"callback{number} {name}": value
        for number, callback in enumerate(trainer.callbacks)
        for name, value in vars(callback).items()
        if isinstance(value, torch.nn.Module) and value is not trainer.lightning_module
    }
    return {"model": trainer.lightning_module, **others}
