"""`ray.train.huggingface.transformers`: the names of `trainwire.huggingface.transformers`."""

from trainwire._ray_names import answer_for_missing_names as _answer_for_missing_names
from trainwire.huggingface.transformers import *  # noqa: F403
from trainwire.huggingface.transformers import __all__ as __all__

_answer_for_missing_names(__name__)
