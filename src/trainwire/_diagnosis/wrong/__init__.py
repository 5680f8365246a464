"""Whether a job learns the wrong thing, from what its ranks have seen. A false alarm is worse than silence."""

from trainwire._diagnosis.wrong.comparison import RankComparison
from trainwire._diagnosis.wrong.verdict import WrongVerdict

__all__ = ["RankComparison", "WrongVerdict"]
