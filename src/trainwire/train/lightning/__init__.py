"""`ray.train.lightning`: the names of `trainwire.lightning`."""

from trainwire._ray_names import answer_for_missing_names as _answer_for_missing_names
from trainwire.lightning import *  # noqa: F403
from trainwire.lightning import __all__ as __all__

_answer_for_missing_names(__name__)
