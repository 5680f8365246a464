"""The store and the default process group of a worker."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from trainwire._agent.worker.specs import WorkerSpec
from trainwire._agent.worker.threads import Latch, start_thread
from trainwire._boot._trainwire_hooks import pin_frameworks
from trainwire._boot._trainwire_torch import connect_store

_LEAVE_S = 5.0

_leaving, _left = Latch(), Latch()
_store: dist.Store | None = None  # outlives the group, for code that destroys that and makes its own


def open_store(spec: WorkerSpec, store_fd: int | None, timeout_s: float) -> dist.Store:
    """Leaves the worker as torchrun would: ready for `init_process_group`."""
    global _store
    if "TORCH_NCCL_BLOCKING_WAIT" not in os.environ:
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    pin_frameworks()
    _store = connect_store(spec.store_ip, spec.store_port, store_fd, timeout_s)
    if not spec.store_is_first:
        # No rendezvous then starts a server, not even tcp:// on another port. Ray Train's users do not expect that.
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    return _store


def devices_of(spec: WorkerSpec) -> list[torch.device]:
    return [torch.device("cuda", index) for index in spec.gpus] or [torch.device("cpu")]


def join(spec: WorkerSpec, store_fd: int | None, backend: str, timeout_s: float) -> None:
    device = devices_of(spec)[0]
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError(f"use_gpu=True, but PyTorch {torch.__version__} finds no CUDA device on this host.")
        torch.cuda.set_device(device)
    else:  # or Accelerate and Transformers ignore the group, and each worker trains a model of its own
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    store = dist.PrefixStore("trainwire", open_store(spec, store_fd, timeout_s))
    timeout = timedelta(seconds=timeout_s)
    dist.init_process_group(backend, store=store, rank=spec.rank, world_size=spec.world_size, timeout=timeout)
    start_thread(_exit_if_stuck)  # now, since Python 3.12 starts none as it exits


def first_claim(key: str, value: str) -> str:
    """The value of whichever worker gave one for `key` first. It waits for no peer."""
    if _store is None:
        return value
    return _store.compare_set(f"trainwire-claims/{key}", "", value).decode()


def leave() -> None:
    """On NCCL, this waits for every CUDA graph that has captured a collective to be freed, which may be never."""
    if dist.is_initialized():
        _leaving.set()
        if torch.cuda.is_initialized():
            gc.collect()
        try:
            dist.destroy_process_group()
        finally:
            _left.set()


def _exit_if_stuck() -> None:
    """By then all ranks have returned, and the exit handlers of the user's code have run."""
    _leaving.wait()
    time.sleep(_LEAVE_S)
    if not _left.is_set:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        os._exit(0)
