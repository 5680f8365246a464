"""Needs no framework. It checkpoints each step, and does what the files in the folder of its first argument say."""

import os
import sys
import tempfile
import time
from pathlib import Path

import trainwire

orders, rank = Path(sys.argv[1]), int(os.environ["RANK"])
checkpoint = trainwire.get_checkpoint()
step = first = int(Path(checkpoint.path, f"rank{rank % 2}").read_text()) + 1 if checkpoint else 0
is_warned = False
while is_warned or not trainwire.collective.broadcast_from_rank_zero((orders / "finish").exists()):
    if rank == 1 and (orders / "raise").exists():
        (orders / "raise").unlink()
        raise KeyError("as told")
    if rank == 1 and (orders / "hang").exists():
        (orders / "hang").unlink()
        time.sleep(600)
    was_warned, is_warned = is_warned, trainwire.get_preemption_info() is not None
    if was_warned:  # one checkpoint is enough
        time.sleep(0.05)
        continue
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"rank{rank}").write_text(str(step))
        trainwire.report({"step": step, "first": first, "warned": is_warned}, trainwire.Checkpoint(folder))
    time.sleep(0.05)
    step += 1
