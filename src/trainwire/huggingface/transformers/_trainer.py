"""Transformers' Trainer inside a TorchTrainer: reporting its metrics and checkpoints, and feeding it Ray Data."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from trainwire import get_context
from trainwire._agent.worker.streamed_shard import Batches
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


# Lets Transformers' Trainer read Ray Data's batches.


def prepare_trainer(trainer: Trainer) -> Trainer:
    """Lets `train_dataset` and `eval_dataset` be a shard's `iter_torch_batches()`, and returns the same trainer."""
    if not isinstance(trainer, Trainer):
        raise TypeError(f"prepare_trainer takes a transformers.Trainer, not {type(trainer).__name__}.")
    workers = get_context().get_world_size()
    if trainer.args.world_size != workers:
        raise RuntimeError(
            f"prepare_trainer: the run has {workers} workers, but Transformers counts {trainer.args.world_size}, so "
            "each would train a model of its own. On CPUs, pass TrainingArguments(use_cpu=True)."
        )
    if not isinstance(trainer, _ReadsBatches):
        trainer.__class__ = type(type(trainer).__name__, (_ReadsBatches, type(trainer)), {})
    return trainer


class _ReadsBatches(Trainer):
    """Ray Data has sharded and batched already, which the Trainer's own loaders would do again."""

    def get_train_dataloader(self) -> Any:
        return _loader(self.train_dataset) if _is_ray_data(self.train_dataset) else super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str):
            data = self.eval_dataset[data]
        return _loader(data) if _is_ray_data(data) else super().get_eval_dataloader(eval_dataset)


class _TorchBatches(IterableDataset[Any]):
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


def _is_ray_data(data: object) -> bool:
    return isinstance(data, Batches) or (isinstance(data, Iterable) and type(data).__module__.startswith("ray.data."))


def _loader(batches: Iterable[Any]) -> DataLoader[Any]:
    return DataLoader(_TorchBatches(batches), batch_size=1, collate_fn=operator.itemgetter(0))
