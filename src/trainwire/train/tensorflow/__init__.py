"""`ray.train.tensorflow`: the names of `trainwire.tensorflow`."""

from trainwire._ray_names import answer_for_missing_names as _answer_for_missing_names
from trainwire.tensorflow import *  # noqa: F403
from trainwire.tensorflow import __all__ as __all__

_answer_for_missing_names(__name__)
