"""What the fork server imports once for all of a host's workers."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from trainwire._agent.worker.forking import import_for_workers

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_TORCH = ("torch", "trainwire.torch._process_group")


def preload() -> bool:
    # The first optimizer or DDP model imports torch._dynamo, which takes as long as torch itself.
    return _import((*_TORCH, "torch._dynamo"))


def preload_without_dynamo() -> bool:
    return _import(_TORCH)


preload_for_check = preload_without_dynamo


def _import(modules: Sequence[str]) -> bool:
    is_ours = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")  # so that an import which asks for GPUs does not start CUDA
    may_fork = import_for_workers(modules, lambda: sys.modules["torch"].default_generator.seed())
    if is_ours:
        del os.environ[_NVML_CHECK]
    return may_fork
