"""`Progress` for Transformers' Trainer. Only `_TrainerLogState` and `_train_from` lean on its private names."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable, Sized
from datetime import timedelta
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from trainwire.torch._progress.data import STEP
from trainwire.torch._progress.loops import SAVE_EVERY, SNAPSHOT_EVERY
from trainwire.torch._progress.objects import StatefulObjects
from trainwire.torch._progress.recovery import Recovery, check_options
from trainwire.torch._progress.state import Bookmark, LoopPosition


class ProgressCallback(TrainerCallback):
    """After a restart, `trainer.train()` goes on at the step that failed, with no checkpoint code.

    ```py
    trainer.add_callback(ProgressCallback(trainer))
    ```

    It needs the trainer, since Transformers lets no callback choose where training begins. It does nothing under FSDP
    or DeepSpeed. The other arguments are those of `trainwire.torch.Progress`.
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
        self._options = check_options(save_every, snapshot_every, directory)
        self._trainer = trainer
        self._books = _TrainerLogState(trainer)
        self._recovery: Recovery | None = None
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            warnings.warn(
                "ProgressCallback does nothing under FSDP or DeepSpeed: use the Trainer's checkpoints.", stacklevel=2
            )
            return
        self._real_train: Callable[..., Any] = trainer.train
        trainer.train = self._train

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Loads the state, if there is one to go on from."""
        if not (recovery := self._recovery):
            return
        trainer = self._trainer
        given = {"model": trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        given |= {"scaler": getattr(trainer.accelerator, "scaler", None), "trainer": self._books}
        recovery.attach(StatefulObjects(given, alike=["trainer"]), _sizes(trainer))
        if recovery.mark:
            if hasattr(trainer.state, "compute_steps"):  # or the old intervals of logging, evaluation and saving stay
                trainer.state.compute_steps(trainer.args, trainer.state.max_steps)
            self._books.catch_up(recovery.thaw(recovery.mark.data))

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        """Seeds the step."""
        if self._recovery:
            self._recovery.seeds.reseed(STEP, state.global_step)
            self._recovery.begin_step(_position(state))

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Records this rank's share of the loss that is to be logged."""
        if self._recovery:
            self._recovery.note_data(self._books.loss, is_forward_over=True)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Notes that the step is done, before logging waits for the other ranks."""
        if self._recovery:
            self._recovery.end_step(state.global_step - 1)
            if not control.should_training_stop:  # a Trainer that resumes makes at least one step
                self._recovery.begin_step(_position(state))
            self._recovery.end_loop("finished")

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Writes the last checkpoint, before the Trainer may put its best weights into the model."""
        if control.should_training_stop:
            self.on_train_end()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """The same, after an evaluation that stops training early."""
        if self._trainer.is_in_train:
            self.on_epoch_end(args, state, control)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Writes the last checkpoint, unless that is done."""
        if self._recovery:
            self._recovery.end_training("finished")

    def _train(self, *args: Any, **kwargs: Any) -> Any:
        if self not in self._trainer.callback_handler.callbacks:
            raise RuntimeError("ProgressCallback: also pass it to trainer.add_callback().")
        self._recovery = recovery = Recovery(self._options, {}, can_go_back=False)
        try:
            return self._train_from(recovery.mark, *args, **kwargs)
        except BaseException:
            recovery.note_broken_step()
            recovery.end_training("failed")
            raise

    def _train_from(self, mark: Bookmark | None, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """The Trainer finds its place in the data by a checkpoint's state file, so it gets one with nothing else."""
        if not mark:
            return self._real_train(resume_from_checkpoint, *args, **kwargs)
        with tempfile.TemporaryDirectory() as folder:
            (state,) = mark.settings["trainer"]["state"]
            if not self._trainer.args.auto_find_batch_size:  # older releases would put the old one back
                state = state | {"train_batch_size": self._trainer.args.train_batch_size}
            TrainerState(**state).save_to_json(os.path.join(folder, TRAINER_STATE_NAME))
            self._trainer._load_from_checkpoint = lambda *_, **__: None
            try:
                return self._real_train(folder, *args, **kwargs)
            finally:
                del self._trainer._load_from_checkpoint


class _TrainerLogState:
    """The Trainer's state, and what it has yet to log."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._loaded: dict[str, Any] = {}

    @property
    def loss(self) -> float:
        """Summed since the last log entry. Before version 5, the Trainer kept that to itself."""
        return float(getattr(self._trainer, "_tr_loss", 0.0))

    def state_dict(self) -> dict[str, Any]:
        state, control = self._trainer.state, self._trainer.control
        return {
            "state": (vars(state) | {"log_history": list(state.log_history)},),  # a tuple is one entry of a checkpoint
            "loss": self.loss,
            "logged_at": getattr(self._trainer, "_globalstep_last_logged", state.global_step),
            "should_log": control.should_log,
            "should_evaluate": control.should_evaluate,
        }

    def given(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def catch_up(self, own_loss: float | None) -> None:
        """Does the logging and evaluation that the fault cut short."""
        trainer, loaded = self._trainer, self._loaded
        if (steps := trainer.state.global_step - loaded["logged_at"]) and hasattr(trainer, "_tr_loss"):
            loss = trainer._tr_loss.new_tensor(loaded["loss"] if own_loss is None else own_loss)
            if loaded["should_log"]:
                trainer.log({"loss": trainer.accelerator.gather(loss).mean().item() / steps})
            else:
                trainer._tr_loss += loss
                trainer._globalstep_last_logged = loaded["logged_at"]
        if loaded["should_evaluate"]:
            trainer.evaluate()


def _sizes(trainer: Trainer) -> dict[str, object]:
    """The Trainer works out its place in the data from these and the number of steps."""
    args, data = trainer.args, trainer.train_dataset
    batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    sizes: dict[str, object] = {"the batch size times gradient_accumulation_steps, over all workers": batch}
    return sizes | ({"the length of train_dataset": len(data)} if isinstance(data, Sized) else {})


def _position(state: TrainerState) -> LoopPosition:
    return LoopPosition(state.global_step, epoch=int(state.epoch or 0))
