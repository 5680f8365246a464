"""Reports Lightning's metrics and checkpoints."""

from __future__ import annotations

import secrets
import shutil
import tempfile
from pathlib import Path

from trainwire import CheckpointUploadMode, ValidationTaskConfig
from trainwire._run.config import check_choice, check_count
from trainwire.lightning._library import pl
from trainwire.torch._saved_folder import report_saved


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
