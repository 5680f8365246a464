"""`ray.train.huggingface`, which holds `transformers`."""

from trainwire._ray_names import answer_for_missing_names as _answer_for_missing_names

_answer_for_missing_names(__name__)
