"""The TensorFlow trainer, TensorFlow's part in a run, and helpers for the training function's data and checkpoints."""

from __future__ import annotations

import functools
import os
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trainwire._agent.worker.forking import import_for_workers
from trainwire._agent.worker.specs import Framework, WorkerSpec
from trainwire._net.report import Backend
from trainwire._run.config import RunConfig, ScalingConfig, own_config
from trainwire._run.config.run import ValidationConfig
from trainwire._run.storage.checkpoint import Checkpoint, ModelCheckpoint
from trainwire._supervisor.datasets import DataConfig
from trainwire._supervisor.trainer import Trainer
from trainwire.tensorflow._keras_version import KerasUse, check_keras, keras_use, prefer_legacy_keras

_PEER_ERRORS = re.compile(r"Collective ops is aborted|[Cc]oordination service|Socket closed|Connection reset by peer")

KERAS_FILE = "model.keras"


@dataclass
class TensorflowConfig:
    """Has no settings, like Ray Train's."""


class TensorflowTrainer(Trainer):
    """Runs a function on each of several workers, with TF_CONFIG set for `MultiWorkerMirroredStrategy`.

    The function takes no argument, or one: `train_loop_config`.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Mapping[str, Any] | None = None,
        tensorflow_config: TensorflowConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Any] | None = None,
        dataset_config: DataConfig | None = None,
        validation_config: ValidationConfig | None = None,
        metadata: dict[str, Any] | None = None,
        resume_from_checkpoint: Checkpoint | None = None,
    ) -> None:
        own_config("tensorflow_config", tensorflow_config, TensorflowConfig)
        super().__init__(
            train_loop_per_worker,
            train_loop_config=train_loop_config,
            scaling_config=scaling_config,
            run_config=run_config,
            datasets=datasets,
            dataset_config=dataset_config,
            validation_config=validation_config,
            metadata=metadata,
            resume_from_checkpoint=resume_from_checkpoint,
        )

    def _framework(self) -> Framework:
        use = keras_use(self.train_loop_per_worker) if self.scaling_config.max_workers > 1 else None
        check_keras(use)
        return Tensorflow(keras_use=use)


def preload() -> bool:
    prefer_legacy_keras()
    return import_for_workers(["tensorflow"])


@dataclass(frozen=True)
class Tensorflow(Framework):
    """TensorFlow's part in a run, as the driver holds it."""

    keras_use: KerasUse | None = None
    preload = __name__
    writes_tf_config = True

    def needed_module(self) -> str:
        return "tensorflow"

    def backend(self, use_gpu: bool, shares_gpu: bool) -> Backend:
        return "grpc"

    def prepare(self, spec: WorkerSpec, store_fd: int | None) -> None:
        check_keras(self.keras_use)
        if self.keras_use:
            prefer_legacy_keras()
        self._choose_gpus(spec)
        if spec.shares_gpu:
            os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

    def blames_peer(self, error: BaseException) -> bool:
        return type(error).__module__.startswith("tensorflow") and _PEER_ERRORS.search(str(error)) is not None

    def _choose_gpus(self, spec: WorkerSpec) -> None:
        spec.hide_other_gpus()  # the strategy takes every GPU that it sees


class TensorflowScript(Tensorflow):
    preload = ""  # the script may set variables that the import reads

    def _choose_gpus(self, spec: WorkerSpec) -> None:
        """A script that was given none finds its own."""
        if spec.gpus:
            spec.hide_other_gpus()


def prepare_dataset_shard(tf_dataset_shard: Any) -> Any:
    """For a dataset that is this worker's share already: stops TensorFlow sharding it again, and prefetches."""
    import tensorflow as tf

    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return tf_dataset_shard.with_options(options).prefetch(tf.data.AUTOTUNE)


class TensorflowCheckpoint(ModelCheckpoint):
    """A checkpoint that holds one Keras model. It also opens what `ReportCheckpointCallback` has stored.

    To open one that a run has stored, write `TensorflowCheckpoint(checkpoint.path, checkpoint.filesystem)`.
    """

    MODEL_FILENAME_KEY = "_model_filename"

    @classmethod
    def from_model(cls, model: Any, *, preprocessor: Any = None) -> TensorflowCheckpoint:
        """Saves the model as `model.keras` in a new temporary folder."""
        return cls._saved_as(model.save, KERAS_FILE, preprocessor)

    @classmethod
    def from_h5(cls, file_path: str, *, preprocessor: Any = None) -> TensorflowCheckpoint:
        """Copies a model's `.h5` file into a new temporary folder."""
        if not (os.path.isfile(file_path) and os.fspath(file_path).endswith(".h5")):
            raise ValueError(f"TensorflowCheckpoint.from_h5(file_path): {file_path} is not an .h5 file.")
        return cls._saved_as(functools.partial(shutil.copy, file_path), os.path.basename(file_path), preprocessor)

    @classmethod
    def from_saved_model(cls, dir_path: str, *, preprocessor: Any = None) -> TensorflowCheckpoint:
        """Copies a SavedModel into a new temporary folder. Only Keras 2 can load that."""
        if not os.path.isdir(dir_path):
            raise ValueError(f"TensorflowCheckpoint.from_saved_model(dir_path): {dir_path} is not a folder.")
        return cls._saved_as(functools.partial(shutil.copytree, dir_path, dirs_exist_ok=True), ".", preprocessor)

    def get_model(self) -> Any:
        """Loads the model with `tf.keras`."""
        import tensorflow as tf

        with self.as_directory() as folder:
            name = self.get_metadata().get(self.MODEL_FILENAME_KEY, KERAS_FILE)
            return tf.keras.models.load_model(os.path.join(folder, name))

    @classmethod
    def _saved_as(cls, save: Callable[[str], object], name: str, preprocessor: Any) -> TensorflowCheckpoint:
        checkpoint = cls._saved(save, name, preprocessor)
        checkpoint.update_metadata({cls.MODEL_FILENAME_KEY: name})
        return checkpoint
