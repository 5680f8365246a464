"""A GPU that runs out of memory. The messages have the form that PyTorch's allocator gives them."""

import subprocess

import pytest

from tests.support import events_of, write
from trainwire._agent.protocol.events import GpuHoldings
from trainwire._diagnosis.gpu_memory import explain_full_gpu

GIB = 1 << 30
JOB = """
    import os, sys, torch

    model = torch.nn.Linear(4096, 4096, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        if step == eval(sys.argv[2], {"attempt": int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))}):
            raise torch.OutOfMemoryError(sys.argv[1])
        model(torch.ones(4096)).sum().backward()
        optimizer.step()
"""


def message(asked=2, free=1, allocated=77, unused=1, total=80, own=None):
    process = f"Including non-PyTorch memory, this process has {own:.2f} GiB memory in use. " if own else ""
    return (
        f"CUDA out of memory. Tried to allocate {asked:.2f} GiB. GPU 0 has a total capacity of {total:.2f} GiB of "
        f"which {free * 1024:.2f} MiB is free. {process}Of the allocated memory {allocated:.2f} GiB is allocated by "
        f"PyTorch, and {unused:.2f} GiB is reserved by PyTorch but unallocated."
    )


def held(weights, gradients=0, optimizer=0, to_come=0, is_sharded=False):
    return GpuHoldings(*(GIB * size for size in (weights, gradients, weights, optimizer, to_come)), is_sharded, 0)


@pytest.mark.parametrize(
    ("text", "holdings", "cause", "fix"),
    [
        (message(), held(5, 5, 10), "held by activations and temporary tensors (57.0 GiB)", "batch by 2 or more"),
        (message(asked=200), held(5, 5, 10), "asked for 200.0 GiB", "batch by 8 or more"),
        (message(), held(28, to_come=56), "weights (28.0 GiB)", "over at least 2 GPUs, or train with LoRA"),
        (message(), held(28, to_come=56, is_sharded=True), "weights", "at least 1.4 times as many GPUs"),
        (message(allocated=60, unused=18), held(5), "fragmentation (18.0 GiB)", "expandable_segments"),
        (message(allocated=30, own=32), held(5), "other processes (47.0 GiB)", "End the other processes"),
        (message(allocated=30), held(5), "other processes (46.5 GiB)", "End the other processes"),
    ],
)
def test_it_says_what_held_the_memory_and_the_smallest_change(text, holdings, cause, fix):
    verdict = explain_full_gpu(text, holdings)
    assert cause in verdict.cause and fix in verdict.fix, verdict
    assert verdict.is_jobs_own == ("other processes" not in cause)


def test_a_message_without_figures_gets_no_verdict():
    assert explain_full_gpu("CUDA error: out of memory", held(1)) is None


@pytest.mark.parametrize(
    ("launcher", "text", "step", "attempts"),
    [
        ([], message(0.2, 0.1, 0.8, 0, 1), "1", 2),
        ([], message(0.2, 0.1, 0.8, 0, 1), "attempt + 1", 3),
        pytest.param([], message(allocated=30), "1", 4, marks=pytest.mark.slow),
        pytest.param(["--", "torchrun", "--standalone"], message(0.2, 0.1, 0.8, 0, 1), "1", 2, marks=pytest.mark.slow),
    ],
    ids=["same-step", "other-steps", "another-process", "below-a-command"],
)
def test_restarts_end_when_the_job_itself_fills_the_gpu_at_the_same_step(tmp_path, launcher, text, step, attempts):
    ours = ["trainwire", "run", "--name=run", f"--storage-path={tmp_path}", "--max-restarts=3", *launcher]
    words = [*ours, write(tmp_path / "job.py", JOB), text, step]
    ended = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert len(events_of(tmp_path / "run", "attempt_started")) == attempts, ended.stderr
    assert ("at step 1 twice in a row" in ended.stderr) == (attempts == 2)
    if attempts < 4:
        said = " ".join(ended.stderr.split())
        assert all(part in said for part in ("optimizer state (128 MiB)", "weights (64 MiB)", "gradients (64 MiB)"))
