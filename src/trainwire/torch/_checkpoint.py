"""A checkpoint that holds one PyTorch model."""

from __future__ import annotations

import copy
import functools
import os
from typing import TYPE_CHECKING, Any

from trainwire._run.storage.checkpoint import ModelCheckpoint

if TYPE_CHECKING:
    import torch


class TorchCheckpoint(ModelCheckpoint):
    """A checkpoint that holds one PyTorch model, or its weights, as `model.pt`.

    To open one that a run has stored, write `TorchCheckpoint(checkpoint.path, checkpoint.filesystem)`.
    """

    MODEL_FILENAME = "model.pt"

    @classmethod
    def from_state_dict(cls, state_dict: dict[str, Any], *, preprocessor: Any = None) -> TorchCheckpoint:
        """Saves the weights in a new temporary folder, without the prefix that DDP gives their names."""
        import torch
        from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

        weights: Any = copy.copy(state_dict)
        if hasattr(weights, "_metadata"):  # the next call changes that too
            weights._metadata = copy.copy(weights._metadata)
        consume_prefix_in_state_dict_if_present(weights, "module.")
        return cls._saved(functools.partial(torch.save, weights), cls.MODEL_FILENAME, preprocessor)

    @classmethod
    def from_model(cls, model: torch.nn.Module, *, preprocessor: Any = None) -> TorchCheckpoint:
        """Pickles the whole model into a new temporary folder. Its class must be importable where it is loaded."""
        import torch

        return cls._saved(functools.partial(torch.save, model), cls.MODEL_FILENAME, preprocessor)

    def get_model(self, model: torch.nn.Module | None = None) -> torch.nn.Module:
        """Returns the stored model, or `model` with the stored weights. Open only checkpoints that you trust."""
        import torch

        with self.as_directory() as folder:
            stored = torch.load(os.path.join(folder, self.MODEL_FILENAME), map_location="cpu", weights_only=False)
        if isinstance(stored, torch.nn.Module):
            return stored
        if model is None:
            raise ValueError(f"{self} holds only weights, so get_model(model) needs the model to load them into.")
        model.load_state_dict(stored)
        return model
