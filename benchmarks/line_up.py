"""Times the verdict on a stuck job of many ranks, beside PyTorch's own analyser on the same made-up records."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Figures, compare
from tests.diagnosis.gpus import Gpu, snapshot_of
from trainwire._diagnosis import stuck

_STEPS = 32  # a rank sends this many finished calls of each group
_PEER = """
import sys, time
from torch.distributed.flight_recorder.fr_trace import main
began = time.perf_counter()
main([sys.argv[1], "--prefix", "rank"])
print(time.perf_counter() - began)
"""


def stuck_job(size: int) -> list[Gpu]:
    """Eight ranks share a model, and the last of all makes a call of its own."""
    gpus = [
        Gpu(rank, size, tp=range(rank - rank % 8, rank - rank % 8 + 8), dp=range(rank % 8, size, 8))
        for rank in range(size)
    ]
    for gpu in gpus:
        for _ in range(_STEPS):
            for line, group in enumerate(gpu.groups, start=1):
                gpu.call("all_reduce", [4096, 512], line, group)
        gpu.call("broadcast" if gpu.rank == size - 1 else "all_reduce", [4096, 512], is_done=False)
    return gpus


def main(repeats: int, size: int = 1024) -> None:
    gpus = stuck_job(size)
    with tempfile.TemporaryDirectory() as folder:
        saved, dumps = Path(folder, "stuck.json"), Path(folder, "dumps")
        saved.write_bytes(stuck.encode(snapshot_of(gpus)))
        dumps.mkdir()
        for gpu in gpus:
            (dumps / f"rank{gpu.rank}").write_bytes(gpu.dump())
        del gpus

        def ours() -> Figures:
            began = time.perf_counter()
            verdict = stuck.analyse(stuck.load(saved))
            stuck.render(verdict)
            assert (verdict.cause, verdict.ranks) == ("different-collective", (size - 1,))
            return {"seconds to read and line up": time.perf_counter() - began}

        def pytorchs() -> Figures:
            done = subprocess.run([sys.executable, "-c", _PEER, dumps], capture_output=True, text=True, check=True)
            return {"seconds to read and line up": float(done.stdout.split()[-1])}

        title = f"{size} ranks in three groups each; {saved.stat().st_size / 1e6:.0f} MB of records"
        compare(title, {"trainwire": ours, "PyTorch's fr_trace": pytorchs}, repeats)
