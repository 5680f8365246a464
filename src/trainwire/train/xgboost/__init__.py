"""`ray.train.xgboost`: the names of `trainwire.xgboost`."""

from trainwire._ray_names import answer_for_missing_names as _answer_for_missing_names
from trainwire.xgboost import *  # noqa: F403
from trainwire.xgboost import __all__ as __all__

_answer_for_missing_names(__name__)
