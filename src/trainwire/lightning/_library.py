"""Lightning is published under two names. As in Ray Train, `lightning` wins where both are installed."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING or find_spec("lightning"):
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.utilities.exceptions import SIGTERMException
elif find_spec("pytorch_lightning"):
    import pytorch_lightning as pl
    from pytorch_lightning.plugins.environments import LightningEnvironment
    from pytorch_lightning.utilities.exceptions import SIGTERMException
else:
    raise ModuleNotFoundError("trainwire.lightning needs PyTorch Lightning: pip install lightning", name="lightning")

__all__ = ["LightningEnvironment", "SIGTERMException", "pl"]
