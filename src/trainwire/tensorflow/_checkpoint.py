"""A checkpoint that holds one Keras model."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Callable
from typing import Any

from trainwire._run.storage.checkpoint import ModelCheckpoint

KERAS_FILE = "model.keras"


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
