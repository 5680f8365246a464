"""`ray.train.torch`: the names of `trainwire.torch`."""

from trainwire._ray_names import answer_for_missing_names as _answer_for_missing_names
from trainwire.torch import *  # noqa: F403
from trainwire.torch import __all__ as __all__

_answer_for_missing_names(__name__)
