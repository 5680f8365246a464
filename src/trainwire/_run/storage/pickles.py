"""Loads stored pickles, which name our classes and functions by the modules that held them when they were written."""

from __future__ import annotations

import io
import pickle
from typing import Any

# Below `trainwire`. The longest prefix that fits counts.
_MOVED = {
    "_config": "_run.config",
    "_config.network": "_run.config.run",
    "_config.validation": "_run.config.run",
    "_control": "_supervisor",
    "_ray_names.startup": "_ray_names",
    "_storage": "_run.storage",
    "_storage.model_checkpoint": "_run.storage.checkpoint",
    "_trainers": "_supervisor",
    "_worker": "_agent.worker",
    "callbacks._mlflow": "callbacks._tracker",
    "callbacks._sender": "callbacks._tracker",
    "callbacks._tensorboard": "callbacks._tracker",
    "callbacks._wandb": "callbacks._tracker",
    "huggingface.transformers._callback": "huggingface.transformers._trainer",
    "jax._framework": "jax._trainer",
    "lightgbm._callback": "lightgbm._trainer",
    "lightgbm._framework": "lightgbm._trainer",
    "lightgbm._pandas": "lightgbm._trainer",
    "lightning._callback": "lightning._trainer",
    "lightning._strategies": "lightning._trainer",
    "sgd.torch._creators": "sgd.torch._operator",
    "tensorflow._checkpoint": "tensorflow._trainer",
    "tensorflow._framework": "tensorflow._trainer",
    "tensorflow._loop": "tensorflow._trainer",
    "torch._checkpoint": "torch._loop",
    "torch._framework": "torch._trainer",
    "torch._progress.packing": "torch._progress.serialization",
    "torch._progress.position.Position": "torch._progress.state.LoopPosition",
    "torch._progress.state.Mark": "torch._progress.state.Bookmark",
    "torch._progress.state.State": "torch._progress.state.TrainingState",
    "torch._progress.state.Updated": "torch._progress.state.LastUpdate",
    "torch._samplers": "torch._sharding",
    "xgboost._callback": "xgboost._trainer",
    "xgboost._framework": "xgboost._trainer",
}


def present_place(module: str, name: str) -> tuple[str, str]:
    """A key of the table may end in the name itself, for one that has been renamed."""
    package, *parts = [*module.split("."), name]
    for length in range(len(parts), 0, -1) if package == "trainwire" else ():
        if moved := _MOVED.get(".".join(parts[:length])):
            *modules, name = [package, *moved.split("."), *parts[length:]]
            return ".".join(modules), name
    return module, name


class _StoredUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*present_place(module, name))


def load_stored(data: bytes) -> Any:
    return _StoredUnpickler(io.BytesIO(data)).load()
