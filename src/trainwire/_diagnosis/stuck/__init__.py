"""Says why a job is stuck, from a snapshot of its ranks: `render(analyse(load(path)))`."""

from trainwire._diagnosis.stuck.rules import analyse
from trainwire._diagnosis.stuck.snapshot import SNAPSHOT_FILE, RankState, Snapshot, encode, load
from trainwire._diagnosis.stuck.verdict import Verdict, render

__all__ = ["SNAPSHOT_FILE", "RankState", "Snapshot", "Verdict", "analyse", "encode", "load", "render"]
