"""The usual errors of NCCL and CUDA, each with its cause and a fix. The life cycle imports this, so it stays pure."""

from __future__ import annotations

import re
import textwrap
from typing import Literal, NamedTuple

from trainwire._net.explain import codes


class KnownError(NamedTuple):
    pattern: str
    code: str
    what: str  # the rest of a sentence that begins with the rank
    cause: str
    fix: str
    # "host": the machine is at fault. "job": this rank is. "anywhere": a peer's failure can cause it too.
    origin: Literal["host", "job", "anywhere"] = "job"

    @property
    def advice(self) -> str:
        parts = {"Cause": f"{self.cause} ({self.code})", "Fix": self.fix}
        return "\n".join(
            textwrap.fill(text, 100, initial_indent=title.ljust(9), subsequent_indent=" " * 9, break_on_hyphens=False)
            for title, text in parts.items()
        )


# The first that matches counts, so a detail comes before the general error that NCCL wraps it in.
_KNOWN = (
    KnownError(
        r"uncorrectable (ECC|NVLink) error|cudaErrorECCUncorrectable",
        codes.GPU_FAULT,
        "had a GPU hardware error",
        "A GPU has had a hardware error that it could not correct. The script is not at fault.",
        "`nvidia-smi -q -d ECC` and the Xid lines of `dmesg` show which GPU it is. Leave the host out with --exclude "
        "until that GPU has been reset or replaced.",
        "host",
    ),
    KnownError(
        r"GPU is lost|fallen off the bus|system not yet initialized|Driver/library version mismatch"
        r"|unsupported display driver / cuda driver combination",
        codes.GPU_FAULT,
        "lost its GPU",
        "The host's driver cannot use a GPU: the GPU is gone, the driver was upgraded while it ran, or the fabric "
        "manager is not running.",
        "Run `nvidia-smi` on that host. Restart the host, or leave it out with --exclude.",
        "host",
    ),
    KnownError(
        r"CUDA out of memory|CUDA error: out of memory|Cuda failure (2 )?'out of memory'|CUBLAS_STATUS_ALLOC_FAILED"
        r"|HIP out of memory",
        codes.GPU_OUT_OF_MEMORY,
        "ran out of GPU memory",
        "The GPU's memory is full. The job needs more than it has, or another process holds some of it.",
        "Lower the batch size, use mixed precision or activation checkpointing, or shard the model with FSDP. "
        "`nvidia-smi` lists other processes. If much is reserved but unallocated, set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    ),
    KnownError(
        r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
        codes.DUPLICATE_GPU,
        "shares a GPU with another rank",
        "Two ranks use one GPU, which NCCL does not allow. Usually the script leaves every rank on cuda:0.",
        'Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before the first collective, and start no more '
        "workers on a host than it has GPUs.",
    ),
    KnownError(
        r"CUDA error: invalid device ordinal",
        codes.NO_SUCH_GPU,
        "asked for a GPU that is not there",
        "The script asked for a GPU that this worker does not see.",
        "Choose the device by LOCAL_RANK, not by RANK, and give each worker a GPU with --gpus 1 or use_gpu=True.",
    ),
    KnownError(
        r"driver version is insufficient|NVIDIA driver on your system is too old|no kernel image is available",
        codes.CUDA_MISMATCH,
        "cannot run on its GPU",
        "This build of PyTorch does not suit the host's driver or its GPU.",
        "Install a build for a CUDA version that `nvidia-smi` shows as supported, or upgrade the driver.",
    ),
    KnownError(
        r"failed to extend /dev/shm|(creating|attaching to) shared memory segment /dev/shm/nccl",
        codes.SMALL_SHM,
        "ran out of shared memory",
        "NCCL could not get shared memory, because /dev/shm is too small or full.",
        "With Docker pass --shm-size=8g; on Kubernetes mount an emptyDir of medium Memory at /dev/shm.",
    ),
    KnownError(
        r"Call to ibv_(reg_mr|create_cq|create_qp)\w* failed with error Cannot allocate memory",
        codes.LOW_LOCKED_MEMORY,
        "could not lock memory",
        "NCCL could not lock memory for RDMA, because the limit on locked memory is too low.",
        "Run `ulimit -l unlimited` where the job is started, or with Docker pass --ulimit memlock=-1.",
    ),
    KnownError(
        r"Got completion from peer|Call to ibv_modify_qp failed",
        codes.RDMA_ERROR,
        "had an RDMA error",
        "An RDMA transfer failed: a peer has died, a link is down, or the two ports cannot reach each other.",
        "If no other rank failed first, run `trainwire doctor --collectives`, which finds the host at fault.",
        "anywhere",
    ),
    KnownError(
        r"Watchdog caught collective operation timeout|watchdog got stuck",
        codes.COLLECTIVE_TIMEOUT,
        "timed out in a collective",
        "A collective did not finish in time. This rank only waited: another one was slow, took a different branch, "
        "or could not be reached.",
        "Make every rank call the same collectives in the same order. If one is rightly busy for long, raise the "
        "timeout of init_process_group. `trainwire doctor --collectives` tests the hosts.",
        "anywhere",
    ),
    KnownError(
        r"unhandled system error|ncclSystemError",
        codes.NCCL_SYSTEM_ERROR,
        "had a system error in NCCL",
        "A system call failed inside NCCL, most often a connection to a peer. The line after `Last error` names it.",
        "Run `trainwire doctor --collectives` on these hosts. NCCL_DEBUG=INFO shows more.",
        "anywhere",
    ),
)


def recognise(text: str) -> KnownError | None:
    return next((known for known in _KNOWN if re.search(known.pattern, text)), None)
