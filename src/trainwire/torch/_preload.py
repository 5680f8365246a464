"""What the fork server imports once for all of a host's workers."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_CUDA_ERROR_NOT_INITIALIZED = 3


def preload() -> bool:
    """Returns whether this process may still fork workers."""
    if sys.platform != "linux":
        return True  # macOS's system libraries do not survive a fork, so each worker imports for itself
    ours = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")  # so that an import which asks for GPUs does not start CUDA
    # The first optimizer or DDP model imports torch._dynamo, which takes as long as torch itself.
    for module in ("torch", "torch._dynamo", "trainwire.torch._process_group"):
        importlib.import_module(module)
    if ours:
        del os.environ[_NVML_CHECK]
    os.register_at_fork(after_in_child=_reseed_once)
    return not _cuda_has_started()


_server_pid = os.getpid()


def _reseed_once() -> None:
    """Workers must not share the random state that the import made. What they fork in turn is their own affair."""
    if os.getppid() == _server_pid:
        sys.modules["torch"].default_generator.seed()
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()


def _cuda_has_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)
