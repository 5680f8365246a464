"""What the fork server imports once for all of a host's workers."""

from __future__ import annotations

import os
import sys

from trainwire._worker.forking import import_for_workers

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
# The first optimizer or DDP model imports torch._dynamo, which takes as long as torch itself.
_MODULES = ("torch", "torch._dynamo", "trainwire.torch._process_group")


def preload() -> bool:
    is_ours = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")  # so that an import which asks for GPUs does not start CUDA
    may_fork = import_for_workers(_MODULES, lambda: sys.modules["torch"].default_generator.seed())
    if is_ours:
        del os.environ[_NVML_CHECK]
    return may_fork
