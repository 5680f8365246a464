"""`ray.train.collective`: the names of `trainwire.collective`."""

from trainwire._ray_names import answer_for_missing_names as _answer_for_missing_names
from trainwire.collective import *  # noqa: F403
from trainwire.collective import __all__ as __all__

_answer_for_missing_names(__name__)
