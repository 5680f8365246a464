"""What a start and a step cost beside torchrun, on two ranks of NCCL. With no GPU, it runs on Gloo."""

import statistics
import subprocess
import tempfile
import time

from benchmarks.harness import figures_in, in_turns
from tests.gpu.starts import JOB, best_device, trainwire_run


def beside_torchrun(repeats: int) -> None:
    device = best_device()
    ways = {"torchrun": "timed", "trainwire run": "timed", "with Progress": "timed_progress"}
    runs: dict[str, list[tuple[float, float]]] = {way: [] for way in ways}
    for way in in_turns(ways, repeats):
        with tempfile.TemporaryDirectory() as folder:
            torchrun = ["torchrun", "--standalone", "--nproc-per-node=2"]
            launcher = torchrun if way == "torchrun" else trainwire_run(folder, device, "--max-restarts=1")
            began = time.time()
            output = subprocess.check_output([*launcher, str(JOB), ways[way], device], text=True, timeout=200)
        first_step_at, step_ms = figures_in(output, "TIMED")
        runs[way].append((first_step_at - began, step_ms))
    print(f"DDP on two ranks ({device})   To the first step   A step     Over torchrun's")
    medians = {way: [statistics.median(column) for column in zip(*runs[way], strict=True)] for way in ways}
    for way, (start_s, step_ms) in medians.items():
        print(f"  {way:22} {start_s:14.1f} s {step_ms:9.2f} ms {step_ms / medians['torchrun'][1]:10.3f}")
