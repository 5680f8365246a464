"""Makes the default process group in a worker, on the measured addresses."""

from __future__ import annotations

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from trainwire._worker.specs import WorkerSpec
from trainwire.torch._loop import get_device
from trainwire.torch._private_api import pin_gloo, stop_reverse_lookups

_store: dist.Store | None = None  # outlives the group, for code that destroys that and makes its own


def join(spec: WorkerSpec, store_fd: int | None, backend: str, timeout_s: float) -> None:
    global _store
    device = get_device()
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    if "TORCH_NCCL_BLOCKING_WAIT" not in os.environ:
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError(f"use_gpu=True, but PyTorch {torch.__version__} finds no CUDA device on this host.")
        torch.cuda.set_device(device)

    pin_gloo(spec.pin.ips)
    stop_reverse_lookups()
    timeout = timedelta(seconds=timeout_s)
    _store = dist.TCPStore(
        spec.store_ip,
        spec.store_port,
        is_master=store_fd is not None,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=store_fd,
    )
    # As under torchrun: a later init_process_group("env://") joins this store instead of binding its port.
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    store = dist.PrefixStore("trainwire", _store)
    dist.init_process_group(backend, store=store, rank=spec.rank, world_size=spec.world_size, timeout=timeout)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
