"""Gives Ray Train's own trainers the measured addresses: pass one of these as their backend's config."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainwire.ray._tensorflow import TensorflowConfig
    from trainwire.ray._torch import TorchConfig

__all__ = ["TensorflowConfig", "TorchConfig"]


def __getattr__(name: str) -> Any:
    # Each imports its framework, and few have both.
    if name == "TorchConfig":
        from trainwire.ray._torch import TorchConfig

        return TorchConfig
    if name == "TensorflowConfig":
        from trainwire.ray._tensorflow import TensorflowConfig

        return TensorflowConfig
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
