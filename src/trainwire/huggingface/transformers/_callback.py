"""Reports the metrics and checkpoints of Transformers' Trainer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from trainwire.torch._saved_folder import report_saved


class RayTrainReportCallback(TrainerCallback):
    """Each time the Trainer saves, reports the latest value of each logged metric, and the files under `checkpoint/`.

    Log and evaluate at the steps at which you save, or the metrics will be older than the checkpoint.
    """

    CHECKPOINT_NAME = "checkpoint"

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        metrics = {name: value for entry in state.log_history for name, value in entry.items()}
        # By its step: the folder with the highest number may be an earlier run's.
        folder = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        report_saved(metrics, folder, inside=self.CHECKPOINT_NAME)
