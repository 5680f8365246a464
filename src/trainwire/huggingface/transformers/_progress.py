"""Resumes Transformers' Trainer. It leans on the private names in `_NEEDED`, and stays out where one is missing."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sized
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from trainwire._agent.worker.session import own_session
from trainwire.huggingface.transformers._state import TrainerLoopState, continuing_trackers
from trainwire.torch._progress.loops import SAVE_EVERY, SNAPSHOT_EVERY
from trainwire.torch._progress.recovery import ProgressOptions, check_options
from trainwire.torch._trainers.adapting import Patches, data_identity, is_nested, keep_warm, stay_out
from trainwire.torch._trainers.data import DataPlace
from trainwire.torch._trainers.objects import TrainedObjects, describe_weights, engine_obstacle
from trainwire.torch._trainers.points import AFTER_UPDATE, AT_END
from trainwire.torch._trainers.recovery import TrainerRecovery
from trainwire.torch._trainers.search import Training

_NEEDED = ("_run_epoch", "_get_grad_norm", "_clip_grad_norm", "_load_rng_state", "_save_checkpoint", "_evaluate")
_OF_EPOCH = {"epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch"}
_OF_RESUMING = {"resume_from_checkpoint", "epochs_trained", "steps_trained_in_current_epoch"}
_SETTINGS = ("learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps", "seed", "data_seed")
_SETTINGS_OF_OPTIMIZER = ("optim", "lr_scheduler_type", "warmup_steps", "adam_beta1", "adam_beta2")


class ProgressCallback(TrainerCallback):
    """Makes `trainer.train()` resume as it does by itself under `trainwire run`, and adds regular checkpoints.

    ```py
    trainer.add_callback(ProgressCallback(trainer))
    ```

    It needs the trainer, since Transformers lets no callback choose where training begins. The other arguments are
    those of `trainwire.torch.Progress`.
    """

    def __init__(
        self,
        trainer: Trainer,
        *,
        save_every: int | str | timedelta | None = SAVE_EVERY,
        snapshot_every: int = SNAPSHOT_EVERY,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError(f"ProgressCallback takes a transformers.Trainer, not {type(trainer).__name__}.")
        options, real = check_options(save_every, snapshot_every, directory), trainer.train

        def train(*arguments: Any, **named: Any) -> Any:
            if self not in trainer.callback_handler.callbacks:
                raise RuntimeError("ProgressCallback: also pass it to trainer.add_callback().")
            return _train(trainer, real, options, arguments, named)

        trainer.train = train


def follow(trainer: Trainer, train: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """In place of `Trainer.train`."""
    return _train(trainer, train, None, arguments, named)


def _train(
    trainer: Trainer,
    train: Callable[..., Any],
    options: ProgressOptions | None,
    arguments: tuple[Any, ...],
    named: dict[str, Any],
) -> Any:
    with is_nested() as is_inside_another:
        if is_inside_another:
            return train(*arguments, **named)
        if obstacle := _obstacle(trainer, has_trial=any(arguments[1:2]) or named.get("trial") is not None):
            stay_out(obstacle, trainer.args.process_index == 0)
            return train(*arguments, **named)
        given = arguments[0] if arguments else named.pop("resume_from_checkpoint", None)
        path = _last_checkpoint(trainer) if given is True else os.fspath(given or "")
        recovery = TrainerRecovery(_training(trainer, path), options)
        if recovery.found and (not path or os.path.basename(path.rstrip("/")) != recovery.found.given):
            given = None  # it would be loaded in vain, and some hosts may lack it
        with contextlib.closing(recovery), Patches() as patches:
            _FollowedLoop(trainer, recovery, patches, refuses_changes=options is not None)
            try:
                return train(recovery.job_checkpoint or given, *arguments[1:], **named)
            except BaseException as error:
                recovery.fail(error)
                raise


class _FollowedLoop:
    """Wraps the trainer's methods for one call of `train`."""

    def __init__(self, trainer: Trainer, recovery: TrainerRecovery, patches: Patches, refuses_changes: bool) -> None:
        self._trainer, self._recovery, self._patches = trainer, recovery, patches
        self._refuses_changes = refuses_changes
        self._muted = patches.enter_context(Patches())  # what is not to run before the target
        self._data = DataPlace([trainer, *trainer.callback_handler.callbacks])
        self._epoch = 0
        self._loader: Any = None
        self._batches: Iterator[Any] | None = None  # in place of the library's, in the epoch that is resumed
        self._is_exhausted = False
        self._target = (0, 0)  # the epoch and the batch
        patches.wrap(trainer.callback_handler, "on_train_begin", self._begin_training)

    def _begin_training(self, real: Callable[..., Any], args: Any, state: Any, *more: Any, **named: Any) -> Any:
        trainer, recovery, patches = self._trainer, self._recovery, self._patches
        with Patches() as briefly:
            if recovery.found:
                briefly.set(state, "global_step", recovery.found.step)  # as when the library resumes
                briefly.enter_context(continuing_trackers(trainer, recovery.found.trackers))
            control = real(args, state, *more, **named)
        engine = trainer.model_wrapped if trainer.is_deepspeed_enabled else None
        if obstacle := _obstacle_of_loop(trainer, engine):
            stay_out(obstacle, recovery.is_rank_zero)
            return control
        settings = {"scheduler": trainer.lr_scheduler, "scaler": getattr(trainer.accelerator, "scaler", None)}
        objects = TrainedObjects(_modules(trainer), {"optimizer": trainer.optimizer}, settings, engine)
        self._state = TrainerLoopState(trainer)
        sizes = _sizes(trainer, self._refuses_changes)
        recovery.attach(objects, self._state, self._data, trainer.model_wrapped, sizes, sees_updates=True)
        patches.wrap(trainer, "_run_epoch", self._run_epoch)
        patches.wrap(trainer, "get_batch_samples", self._fetch)
        patches.wrap(trainer, "_get_grad_norm", self._note_grad_norm)
        patches.wrap(trainer, "_save_checkpoint", self._save_checkpoint)
        patches.wrap(trainer.callback_handler, "on_optimizer_step", self._after_update)
        if (session := own_session()) and session.spec.may_restart and session.spec.local_rank == 0:
            keep_warm(_base_files(trainer.model))
        if recovery.target:
            self._mute_until_target()
        return control

    def _mute_until_target(self) -> None:
        trainer, target = self._trainer, self._recovery.target
        assert target
        self._target = (target.epoch, target.item)
        self._muted.set(trainer, "_evaluate", lambda *_, **__: {})  # `eval_on_start`
        self._muted.set(trainer.callback_handler, "on_epoch_begin", lambda args, state, control: control)

    def _run_epoch(self, real: Callable[..., None], **named: Any) -> None:
        trainer, recovery, epoch = self._trainer, self._recovery, named["epoch"]
        self._epoch, self._loader, self._batches, self._is_exhausted = epoch, named["train_dataloader"], None, False
        is_librarys_resume = named["resume_from_checkpoint"] is not None and epoch == named["epochs_trained"]
        with Patches() as in_epoch:
            if recovery.target:
                if not self._enter_epoch(named, in_epoch):
                    return
            else:
                self._data.begin_pass([self._loader], named["steps_trained_in_current_epoch"] * is_librarys_resume)
            real(**named)
        if trainer.control.should_training_stop or epoch + 1 >= trainer.state.num_train_epochs:
            recovery.finish(trainer.state.global_step, epoch)

    def _enter_epoch(self, named: dict[str, Any], in_epoch: Patches) -> bool:
        """Returns False for an epoch that is done. Otherwise it has the library count from the target's batch."""
        trainer, recovery, target = self._trainer, self._recovery, self._recovery.target
        assert target
        if target.part == AT_END and not self._state.has_steps_left(recovery.saved_loop):
            self._muted.close()
            recovery.restore()
            trainer.control.should_training_stop = True
            recovery.finish(target.step, target.epoch)
            return False
        epoch, item = self._target
        if not recovery.saved_data:  # as the library works it out
            epoch, steps = divmod(target.step, named["num_update_steps_per_epoch"])
            item = steps * trainer.args.gradient_accumulation_steps
        is_between_epochs = target.part == AT_END and item >= named["steps_in_epoch"]
        if self._epoch < epoch + is_between_epochs:
            return False
        self._muted.close()
        if is_between_epochs:
            recovery.restore()
            item = 0
        trainer.state.epoch = self._epoch
        trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
        self._data.begin_pass([self._loader], item)
        named.update(resume_from_checkpoint="", epochs_trained=self._epoch, steps_trained_in_current_epoch=item)
        in_epoch.set(trainer, "_load_rng_state", lambda *_: None)
        self._muted.set(trainer.args, "ignore_data_skip", False)
        self._muted.set(sys.modules[Trainer.__module__], "skip_first_batches", lambda loader, *_: loader)
        return True

    def _fetch(self, real: Callable[..., Any], batches: Iterator[Any], *more: Any, **named: Any) -> Any:
        recovery, data = self._recovery, self._data
        if target := recovery.target:
            self._muted.close()
            self._batches = recovery.go_to_data(lambda: iter(self._loader), data.taken, self._epoch == 0)
            if target.part == AFTER_UPDATE:
                self._skip_step()
            else:
                recovery.restore()
        if not (recovery.target or self._is_exhausted):
            self._muted.close()
            recovery.before_step(self._trainer.state.global_step, self._epoch)
        data.before_fetch()
        fetched = real(batches if self._batches is None else self._batches, *more, **named)
        data.taken += len(fetched[0])
        self._is_exhausted = not fetched[0]
        return fetched

    def _skip_step(self) -> None:
        """Its update has been made. The library goes through it with no work, and then does what follows."""
        trainer, muted = self._trainer, self._muted
        norm = self._recovery.saved_loop.get("grad_norm")

        def restore(*_: object, **__: object) -> None:
            muted.close()
            self._recovery.restore()

        muted.set(trainer, "training_step", lambda *_, **__: torch.zeros_like(trainer._tr_loss))
        for name in ("_clip_grad_norm", "_get_grad_norm"):
            muted.set(trainer, name, lambda *_, **__: norm)
        muted.set(trainer.callback_handler, "call_event", lambda event, args, state, control, **_: control)
        muted.set(trainer.optimizer, "step", restore)

    def _note_grad_norm(self, real: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._state.grad_norm = real(*arguments, **named)
        return self._state.grad_norm

    def _after_update(self, real: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._state.grad_norm = None
        self._recovery.after_update()
        return real(*arguments, **named)

    def _save_checkpoint(self, real: Callable[..., None], *arguments: Any, **named: Any) -> None:
        trainer, step = self._trainer, self._trainer.state.global_step

        def folder_of(step: int) -> str:
            return os.path.join(trainer.args.output_dir, f"checkpoint-{step}")

        def best() -> list[str]:
            return [folder_of(trainer.state.best_global_step)] if trainer.state.best_global_step else []

        with self._recovery.saving(folder_of(step), step, not trainer.args.save_only_model, best):
            real(*arguments, **named)


def _obstacle(trainer: Trainer, has_trial: bool) -> str:
    has_names = all(hasattr(Trainer, name) for name in _NEEDED)
    if not (has_names and inspect.signature(Trainer._run_epoch).parameters.keys() >= _OF_EPOCH | _OF_RESUMING):
        return f"Transformers {transformers.__version__}"
    args, session = trainer.args, own_session()
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None) if trainer.is_fsdp_enabled else None
    obstacles = {
        "a search for hyperparameters": has_trial,
        "auto_find_batch_size": args.auto_find_batch_size,
        "FSDP of version 1": plugin is not None and getattr(plugin, "fsdp_version", 1) == 1,
        f"a device of the type {args.device.type}": args.device.type not in ("cpu", "cuda"),
        "a trainer that does not span the run's workers": session and session.spec.world_size != args.world_size,
    }
    return next((name for name, applies in obstacles.items() if applies), "")


def _obstacle_of_loop(trainer: Trainer, engine: Any) -> str:
    """What shows only once the library has set training up."""
    if not hasattr(trainer, "_tr_loss"):
        return f"the training loop of {type(trainer).__name__}"
    if engine:
        return engine_obstacle(engine)
    name = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__
    return "an optimizer that updates during the backward pass" if "Dummy" in name or "Lomo" in name else ""


def _training(trainer: Trainer, given: str) -> Training:
    args, data = trainer.args, trainer.train_dataset
    settings = {name: str(getattr(args, name, None)) for name in (*_SETTINGS, *_SETTINGS_OF_OPTIMIZER)}
    settings |= {"the trainer": type(trainer).__name__, **describe_weights(trainer.model)}
    settings["the length of train_dataset"] = str(len(data)) if isinstance(data, Sized) else "unknown"
    stage = (args.output_dir, sys.argv[1:], args.max_steps, args.num_train_epochs, data_identity(data))
    return Training(settings, ascii(stage), given)


def _sizes(trainer: Trainer, with_batch: bool) -> dict[str, object]:
    """The place in the data depends on these."""
    args, data = trainer.args, trainer.train_dataset
    batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    sizes: dict[str, object] = {"the batch size times gradient_accumulation_steps, over all workers": batch}
    return (sizes if with_batch else {}) | (
        {"the length of train_dataset": len(data)} if isinstance(data, Sized) else {}
    )


def _modules(trainer: Trainer) -> dict[str, torch.nn.Module]:
    """Beside the model, a subclass or a callback may hold one that follows it, such as a reference model."""
    holders = {"trainer": trainer, **{f"callback{n}": one for n, one in enumerate(trainer.callback_handler.callbacks)}}
    others = {
        f"{holder} {name}": value
        for holder, one in holders.items()
        for name, value in getattr(one, "__dict__", {}).items()
        if isinstance(value, torch.nn.Module) and value is not trainer.model and value is not trainer.model_wrapped
    }
    return {"model": trainer.model, **others}


def _last_checkpoint(trainer: Trainer) -> str:
    folder = trainer.args.output_dir
    return (get_last_checkpoint(folder) or "") if os.path.isdir(folder) else ""


def _base_files(model: Any) -> list[Path]:
    name = getattr(getattr(model, "config", None), "name_or_path", "")
    with contextlib.suppress(OSError, ValueError):
        if name and (config := transformers.utils.cached_file(name, "config.json", local_files_only=True)):
            return list(Path(config).parent.glob("*.safetensors"))
    return []
