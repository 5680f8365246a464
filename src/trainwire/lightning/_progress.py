"""`Progress` for Lightning's Trainer. It leans on private names of the fit loop, which has no public way in."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from torch.utils.data import DataLoader

from trainwire.lightning._library import pl
from trainwire.torch._progress.data import STEP, LoaderPass
from trainwire.torch._progress.loops import SAVE_EVERY, SNAPSHOT_EVERY
from trainwire.torch._progress.objects import StatefulObjects
from trainwire.torch._progress.recovery import Recovery, check_options
from trainwire.torch._progress.state import LoopPosition


class ProgressCallback(pl.Callback):
    """After a restart, `trainer.fit()` goes on at the batch that failed, with no checkpoint code.

    ```py
    trainer = Trainer(callbacks=[ProgressCallback()])
    ```

    It serves DDP and a single device, and does nothing under other strategies. The arguments are those of
    `trainwire.torch.Progress`.
    """

    def __init__(
        self,
        *,
        save_every: int | str | timedelta | None = SAVE_EVERY,
        snapshot_every: int = SNAPSHOT_EVERY,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self._options = check_options(save_every, snapshot_every, directory)
        self._recovery: Recovery | None = None
        self._target: LoopPosition | None = None  # until its batch begins
        self._step = 0
        self._pass: LoaderPass | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recovery": None, "_pass": None}

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Loads the state, if there is one to go on from."""
        is_served = isinstance(trainer.strategy, pl.strategies.DDPStrategy | pl.strategies.SingleDeviceStrategy)
        if not is_served or isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
            warnings.warn(f"ProgressCallback does nothing under {type(trainer.strategy).__name__}.", stacklevel=1)
            return
        given = {"model": pl_module, "scaler": getattr(trainer.precision_plugin, "scaler", None)}
        given |= {f"optimizer{number or ''}": one for number, one in enumerate(trainer.optimizers)}
        given |= {f"scheduler{number or ''}": one.scheduler for number, one in enumerate(trainer.lr_scheduler_configs)}
        self._recovery = Recovery(self._options, {}, can_go_back=False)
        self._recovery.attach(StatefulObjects(given | {"trainer": _FitLoopState(trainer)}, alike=["trainer"]))
        self._target = self._recovery.mark.position if self._recovery.mark else None
        self._step = self._target.step if self._target else 0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Takes over the training loader, in order to skip the batches that are done."""
        if not self._take_over_loader(trainer) and self._target and self._target.item:
            warnings.warn(
                "ProgressCallback can skip batches only in one DataLoader, so some will repeat.", stacklevel=1
            )

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Takes over a loader that Lightning has made anew."""
        self._take_over_loader(trainer)

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, index: int) -> None:
        """Seeds the step, and notes the place."""
        if not (recovery := self._recovery):
            return
        if self._target:
            self._target = None
            recovery.load_small_state()
        recovery.seeds.reseed(STEP, self._step, 1)
        position = LoopPosition(self._step, epoch=trainer.current_epoch, item=index)
        recovery.begin_step(self._pass.with_sizes(position) if self._pass else position)
        is_read_ahead = trainer.num_training_batches == float("inf")
        if self._pass and not is_read_ahead and (state := self._pass.state()):
            recovery.note_data(state)

    def on_train_batch_end(self, *_: Any) -> None:
        """Notes that the step is done."""
        if self._recovery:
            self._recovery.end_step(self._step)
            self._recovery.end_loop("finished")
            self._step += 1

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Writes the last checkpoint."""
        if self._recovery:
            self._recovery.end_training("finished")

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        """Writes the last checkpoint, if all ranks have got equally far."""
        if self._recovery:
            self._recovery.note_broken_step()
            self._recovery.end_training("failed")

    def _take_over_loader(self, trainer: pl.Trainer) -> bool:
        combined = trainer.fit_loop._combined_loader
        loader, *others = combined.flattened
        if not self._recovery or others or not isinstance(loader, DataLoader):
            return False
        recovery = self._recovery

        def one_pass() -> Iterator[Any]:
            start = self._target or LoopPosition(self._step, epoch=trainer.current_epoch)
            self._pass = LoaderPass(loader, start._replace(is_resized=False), recovery, is_counted=True)
            for _, batch in self._pass:
                yield batch

        combined.flattened = [_Loader(loader, one_pass)]
        iter(trainer.fit_loop._data_fetcher)
        return True


class _Loader:
    def __init__(self, loader: DataLoader[Any], one_pass: Callable[[], Iterator[Any]]) -> None:
        self._loader = loader
        self._one_pass = one_pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._one_pass()


class _FitLoopState:
    """The fit loop's, as they were before the current batch was fetched, and the callbacks' states."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._is_loaded = False

    def state_dict(self) -> dict[str, Any]:
        loops = self._trainer.fit_loop.state_dict()
        loops["state_dict"].pop("combined_loader", None)
        batches = loops["epoch_loop.batch_progress"]
        batches["is_last_batch"] = False
        for counts in (batches["total"], batches["current"]):
            counts["ready"] = counts["started"]
        callbacks = {callback.state_key: callback.state_dict() for callback in self._trainer.callbacks}
        return {"state": (loops, copy.deepcopy(callbacks))}  # a tuple is one entry of a checkpoint

    def given(self) -> dict[str, Any]:
        """The callbacks' numbers, such as a patience, unless they come from a checkpoint."""
        numbers = {
            callback.state_key: {key: one for key, one in callback.state_dict().items() if type(one) in (int, float)}
            for callback in ([] if self._trainer.ckpt_path else self._trainer.callbacks)
        }
        return {"state": ({}, numbers)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        (loops, callbacks), fit_loop = state["state"], self._trainer.fit_loop
        if self._is_loaded:  # the first batch begins, and from here on this epoch is to be like any other
            fit_loop.epoch_loop.on_load_checkpoint(loops["epoch_loop.state_dict"])
            fit_loop.on_iteration_done()
            return
        self._is_loaded = True
        self._trainer._checkpoint_connector._loaded_checkpoint = {}  # that of `ckpt_path` is older
        fit_loop.load_state_dict(loops)
        for callback in self._trainer.callbacks:
            if callbacks.get(callback.state_key):
                callback.load_state_dict(callbacks[callback.state_key])
