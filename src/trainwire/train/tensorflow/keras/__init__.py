"""`ray.train.tensorflow.keras`: the names of `trainwire.tensorflow.keras`."""

from trainwire._ray_names import answer_for_missing_names as _answer_for_missing_names
from trainwire.tensorflow.keras import *  # noqa: F403
from trainwire.tensorflow.keras import __all__ as __all__

_answer_for_missing_names(__name__)
