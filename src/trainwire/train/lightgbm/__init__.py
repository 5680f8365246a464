"""`ray.train.lightgbm`: the names of `trainwire.lightgbm`."""

from trainwire._ray_names import answer_for_missing_names as _answer_for_missing_names
from trainwire.lightgbm import *  # noqa: F403
from trainwire.lightgbm import __all__ as __all__

_answer_for_missing_names(__name__)
