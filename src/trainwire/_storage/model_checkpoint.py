"""What the checkpoint classes of the frameworks share."""

from __future__ import annotations

import os
import pickle
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle

from trainwire._storage.checkpoint import Checkpoint

_Self = TypeVar("_Self", bound="ModelCheckpoint")
_PREPROCESSOR_KEY = "preprocessor_pkl"  # Ray's, so that checkpoints move between the two


class ModelCheckpoint(Checkpoint):
    """A checkpoint that holds one model, and perhaps the preprocessor of its data."""

    def get_preprocessor(self) -> Any:
        """Returns the stored preprocessor, or None. It is unpickled, so open only checkpoints that you trust."""
        stored = self.get_metadata().get(_PREPROCESSOR_KEY)
        return None if stored is None else pickle.loads(bytes.fromhex(stored))

    def set_preprocessor(self, preprocessor: Any) -> None:
        """Stores any object that can be pickled in the checkpoint's metadata."""
        self.update_metadata({_PREPROCESSOR_KEY: cloudpickle.dumps(preprocessor).hex()})

    @classmethod
    def _saved(
        cls: type[_Self], save: Callable[[str], object], name: str, preprocessor: Any, folder: str | None = None
    ) -> _Self:
        """`save` gets the path of `name` in the folder, which by default is a new temporary one."""
        if folder is not None and not os.path.isdir(folder):
            raise ValueError(f"{cls.__name__}.from_model(path): {folder} is not a folder.")
        checkpoint = cls(folder or tempfile.mkdtemp(prefix="checkpoint_"))
        save(os.path.join(checkpoint.path, name))
        if preprocessor is not None:
            checkpoint.set_preprocessor(preprocessor)
        return checkpoint
