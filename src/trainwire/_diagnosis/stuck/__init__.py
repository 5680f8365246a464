"""Says why a job is stuck, from a snapshot of its ranks: `render(analyse(load(path)))`."""

from trainwire._diagnosis.stuck.rules import analyse
from trainwire._diagnosis.stuck.snapshot import RankState, Snapshot, encode, load
from trainwire._diagnosis.stuck.verdict import Verdict, render

__all__ = ["RankState", "Snapshot", "Verdict", "analyse", "encode", "load", "render"]
