"""`ray.util`. Its `sgd` is `trainwire.sgd`, and every other name is Ray's own."""

from trainwire._ray_names import answer_for_missing_names as _answer_for_missing_names

_answer_for_missing_names(__name__)
