"""Says why a job is stuck, from a snapshot of its ranks: `render(analyse(load(path)))`."""

from trainwire._diagnosis.stuck.rules import analyse
from trainwire._diagnosis.stuck.snapshot import RankState, StallSnapshot, encode, load
from trainwire._diagnosis.stuck.verdict import StallVerdict, render

__all__ = ["RankState", "StallSnapshot", "StallVerdict", "analyse", "encode", "load", "render"]
