"""`ray.train`: the names of `trainwire`."""

from trainwire import *  # noqa: F403
from trainwire import __all__ as __all__
from trainwire._ray_names import answer_for_missing_names as _answer_for_missing_names

_answer_for_missing_names(__name__)
