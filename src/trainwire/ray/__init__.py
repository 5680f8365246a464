"""Gives Ray Train's own trainers the measured addresses: pass one of these as their backend's config."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainwire.ray._tensorflow import TensorflowConfig
    from trainwire.ray._torch import TorchConfig

__all__ = ["TensorflowConfig", "TorchConfig"]


def _load(name: str) -> object:
    # Each imports its framework, and few have both.
    if name == "TorchConfig":
        from trainwire.ray._torch import TorchConfig

        return TorchConfig
    if name == "TensorflowConfig":
        from trainwire.ray._tensorflow import TensorflowConfig

        return TensorflowConfig
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # or a checker would accept any name
    __getattr__ = _load
