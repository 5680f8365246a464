"""Lightning's Trainer inside a TorchTrainer: it takes the run's ranks, device and process group, and reports to it."""

from __future__ import annotations

import secrets
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Any

import torch

from trainwire import CheckpointUploadMode, ValidationTaskConfig, get_context
from trainwire._run.config import check_choice, check_count
from trainwire.lightning._library import LightningEnvironment, SIGTERMException, pl
from trainwire.torch import get_device
from trainwire.torch._saved_folder import report_saved

# Leaves SIGTERM to the run. Lightning takes it in a main thread, which Ray Train's functions never have and ours do.
# Its handler makes a collective that the peers do not expect, and then exits with code 0, so a stopped run would count
# as finished.


class LeavesSigterm(pl.strategies.Strategy):
    """Lightning puts its handler in after `setup`, and has no setting against it."""

    _handler_before: Any = None

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        self._handler_before = signal.getsignal(signal.SIGTERM)

    def on_train_start(self) -> None:
        self._take_back()
        super().on_train_start()

    def on_validation_start(self) -> None:
        self._take_back()
        super().on_validation_start()

    def on_test_start(self) -> None:
        self._take_back()
        super().on_test_start()

    def on_predict_start(self) -> None:
        self._take_back()
        super().on_predict_start()

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if isinstance(exception, SIGTERMException):  # it came before the loop began
            raise RuntimeError("Lightning stopped early, because a worker got SIGTERM.") from None

    def _take_back(self) -> None:
        is_lightnings = type(signal.getsignal(signal.SIGTERM)).__module__.startswith(f"{pl.__name__}.")
        if is_lightnings and self._handler_before is not None:
            signal.signal(signal.SIGTERM, self._handler_before)
            self._handler_before = None  # the run's handler would keep the strategy from being pickled


class RayLightningEnvironment(LightningEnvironment):
    """Pass it in `plugins`. Lightning's own arithmetic would assume hosts of equal size."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return get_context().get_world_size()

    def global_rank(self) -> int:
        return get_context().get_world_rank()

    def local_rank(self) -> int:
        return get_context().get_local_rank()

    def node_rank(self) -> int:
        return get_context().get_node_rank()

    def set_world_size(self, size: int) -> None:
        """The run decides it."""

    def set_global_rank(self, rank: int) -> None:
        """The run decides it."""

    def teardown(self) -> None:
        """Leaves WORLD_SIZE set, for whatever the training function does next."""


class _PlacedByTheRun(LeavesSigterm):
    @property
    def root_device(self) -> torch.device:
        return get_device()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        context = get_context()
        return {"num_replicas": context.get_world_size(), "rank": context.get_world_rank()}


class RayDDPStrategy(_PlacedByTheRun, pl.strategies.DDPStrategy):
    """Lightning's DDPStrategy. The process group exists already: set its backend and timeout in TorchConfig."""


class RayFSDPStrategy(_PlacedByTheRun, pl.strategies.FSDPStrategy):
    """Lightning's FSDPStrategy, on the worker's own device."""


class RayDeepSpeedStrategy(_PlacedByTheRun, pl.strategies.DeepSpeedStrategy):
    """Lightning's DeepSpeedStrategy, on the worker's own device."""


def prepare_trainer(trainer: pl.Trainer) -> pl.Trainer:
    """Checks that the trainer will use the run's ranks and devices, and returns it."""
    strategy = trainer.strategy
    if not isinstance(strategy, RayDDPStrategy | RayFSDPStrategy | RayDeepSpeedStrategy):
        raise RuntimeError(
            f"prepare_trainer: the Trainer's strategy is {type(strategy).__name__}. Pass strategy=RayDDPStrategy(), "
            "RayFSDPStrategy() or RayDeepSpeedStrategy(), from trainwire.lightning."
        )
    if not isinstance(strategy.cluster_environment, RayLightningEnvironment):
        raise RuntimeError(
            f"prepare_trainer: the Trainer's cluster environment is {type(strategy.cluster_environment).__name__}. "
            "Pass plugins=[RayLightningEnvironment()], from trainwire.lightning."
        )
    return trainer


class RayTrainReportCallback(pl.Callback):
    """After every `checkpoint_frequency` epochs, reports the logged metrics, `epoch`, `step` and `checkpoint.ckpt`."""

    CHECKPOINT_NAME = "checkpoint.ckpt"

    def __init__(
        self,
        checkpoint_upload_mode: CheckpointUploadMode | None = None,
        validation: bool | ValidationTaskConfig = False,
        checkpoint_frequency: int = 1,
    ) -> None:
        self.validation = validation
        self.checkpoint_upload_mode = checkpoint_upload_mode or CheckpointUploadMode.SYNC
        mode = getattr(self.checkpoint_upload_mode, "value", self.checkpoint_upload_mode)
        check_choice("RayTrainReportCallback(checkpoint_upload_mode={!r})", mode, ("SYNC", "ASYNC"))
        self.checkpoint_frequency = check_count(
            "RayTrainReportCallback(checkpoint_frequency={!r})", checkpoint_frequency, 1
        )

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if (trainer.current_epoch + 1) % self.checkpoint_frequency:
            return
        metrics = {**trainer.callback_metrics, "epoch": trainer.current_epoch, "step": trainer.global_step}
        # Sharded strategies make every rank write to the path that rank 0 names, each on its own host.
        folder = trainer.strategy.broadcast(Path(tempfile.gettempdir(), f"trainwire-lightning-{secrets.token_hex(8)}"))
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # other users share the temporary folder
            trainer.save_checkpoint(folder / self.CHECKPOINT_NAME, weights_only=False)
            report_saved(
                metrics, folder, checkpoint_upload_mode=self.checkpoint_upload_mode, validation=self.validation
            )
        finally:
            shutil.rmtree(folder, ignore_errors=True)
