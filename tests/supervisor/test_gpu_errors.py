"""The errors of NCCL and CUDA, worded as in NCCL's and PyTorch's source. No GPU is needed to raise or print one."""

import os
import signal
import sys

import pytest

import trainwire
from trainwire._agent.protocol.events import Exited, Raised
from trainwire._supervisor.lifecycle.failures import Failure, known_error, to_fault

NCCL = (
    "torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1970, {}, NCCL version 2.20.5\n"
    "{}\nLast error:\n{}"
)
SYSTEM = (
    "unhandled system error (run with NCCL_DEBUG=INFO for details)",
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.",
)
USAGE = (
    "invalid usage (run with NCCL_DEBUG=WARN for details)",
    "ncclInvalidUsage: invalid usage.",
)
REFUSED = NCCL.format(*SYSTEM, "socketStartConnect: Connect to 10.0.0.2<41233> failed : Connection refused")
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
TIMEOUT = (
    "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=1, "
    "NumelOut=1, Timeout(ms)=600000) ran for 600031 milliseconds before timing out."
)


def failure(rank, event, *lines):
    event = Raised(event, event, None, blames_peer=False) if isinstance(event, str) else event
    return Failure(rank, f"gpu{rank}", event, lines, known=known_error(event, lines))


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (REFUSED, "nccl-system-error"),
        (NCCL.format(*SYSTEM, "Error: failed to extend /dev/shm/nccl-a1B2c3 to 9637892 bytes"), "small-shm"),
        (
            NCCL.format(*SYSTEM, "Call to ibv_reg_mr failed with error Cannot allocate memory"),
            "low-locked-memory",
        ),
        (NCCL.format(*USAGE, "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1b000"), "duplicate-gpu"),
        (NCCL.format(*USAGE, "Multiple Ranks are using the same GPU/Partition."), "duplicate-gpu"),
        (NCCL.format("unhandled cuda error", "", "Cuda failure 2 'out of memory'"), "gpu-out-of-memory"),
        (NCCL.format("", "", "NET/IB : Got completion from peer 10.0.0.2<5> with status=12 opcode=0"), "rdma-error"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", "gpu-out-of-memory"),
        ("torch.AcceleratorError: CUDA error: invalid device ordinal", "no-such-gpu"),
        ("RuntimeError: CUDA error: no kernel image is available for execution on the device", "cuda-mismatch"),
        (ECC, "gpu-fault"),
        (TIMEOUT, "collective-timeout"),
    ],
)
def test_an_error_gets_its_cause_and_a_fix(text, code):
    said = str(to_fault([failure(0, text)]).error)
    assert text in said
    assert f"({code})\nFix " in said


def test_other_errors_and_output_before_a_kill_get_no_guess():
    assert "Cause" not in str(to_fault([failure(0, "KeyError: 'out of memory'")]).error)
    assert "Cause" not in str(to_fault([failure(0, Exited(-9, False), "CUDA out of memory; trying less")]).error)


def test_the_failure_that_explains_the_others_comes_first_whenever_it_arrives():
    abort = Exited(-signal.SIGABRT, False)
    fault = to_fault([failure(0, abort, TIMEOUT), failure(1, REFUSED), failure(2, abort, f"  what():  {ECC}")])
    first, *_, timed_out, refused = str(fault.error).split("\n\n")
    assert first == "Rank 2 on gpu2 had a GPU hardware error, and aborted."
    assert (timed_out, refused) == (
        "Afterwards, rank 0 timed out in a collective",
        "Afterwards, rank 1 had a system error in NCCL",
    )
    assert (fault.host, fault.is_hardware, fault.is_widespread) == ("gpu2", True, False)


def test_the_watchdogs_words_are_found_above_a_long_stack(plain_fit):
    def train():
        print(f"terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  {TIMEOUT}")
        print(*(f"frame #{number}: <unknown function> + 0x1f (in libtorch_cuda.so)" for number in range(40)), sep="\n")
        sys.stdout.flush()
        os.abort()

    with pytest.raises(trainwire.TrainingFailedError, match=r"(?s)timed out in a collective.*\(collective-timeout\)"):
        plain_fit(train, workers=1)
