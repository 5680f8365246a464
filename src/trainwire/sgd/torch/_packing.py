"""Models and states as bytes, for the way between the driver and the workers, and for files."""

from __future__ import annotations

import io
from typing import Any

import cloudpickle


def pack(value: Any) -> bytes:
    """Unlike a plain pickle, it opens on a host that lacks the GPU that its tensors were on."""
    import torch

    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=cloudpickle)
    return buffer.getvalue()


def unpack(packed: bytes, to_cpu: bool = False) -> Any:
    import torch

    def place(storage: Any, origin: str) -> Any:
        return storage.cuda() if origin.startswith("cuda") and not to_cpu and torch.cuda.is_available() else storage

    return torch.load(io.BytesIO(packed), map_location=place, weights_only=False)
