"""What makes it safe to import a framework once and fork workers from it."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import importlib
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Sequence

_CUDA_ERROR_NOT_INITIALIZED = 3
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def import_for_workers(modules: Sequence[str], reseed: Callable[[], object] = lambda: None) -> bool:
    """Returns whether this process may still fork."""
    if sys.platform != "linux":
        return True  # macOS's system libraries do not survive a fork, so each worker imports for itself
    for module in modules:
        importlib.import_module(module)
    server = os.getpid()

    def reseed_worker() -> None:
        # Workers must not share the random state that the import made. What they fork is their own affair.
        if os.getppid() == server:
            reseed()
            if "numpy.random" in sys.modules:
                sys.modules["numpy.random"].seed()

    os.register_at_fork(after_in_child=reseed_worker)
    return not gpus_have_started()


def import_torch_for_workers(*more: str, libraries: Sequence[str] = ()) -> bool:
    """`libraries`: dotted names that the script imports from those that are built on PyTorch."""
    is_ours = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")  # so that an import which asks for GPUs does not start CUDA
    may_fork = import_for_workers(("torch", *more), lambda: sys.modules["torch"].default_generator.seed())
    may_fork = may_fork and (not libraries or sys.platform != "linux" or _import_libraries(libraries))
    if is_ours:
        del os.environ[_NVML_CHECK]
    return may_fork


def _import_libraries(names: Sequence[str]) -> bool:
    for name in names:
        try:
            pkgutil.resolve_name(name.removesuffix(".*"))
        except AttributeError:  # the script may not get that far
            continue
        except Exception:  # the worker meets it again, with the script's line
            return False
    # DeepSpeed reads a worker's variables as it is imported, and no thread outlives a fork.
    return not ("deepspeed" in sys.modules or threading.active_count() > 1 or gpus_have_started())


def tell_libraries_the_rank(rank: int, local_rank: int) -> None:
    """These read it as they are imported, which may have been before the fork."""
    for name, own in (("lightning_utilities.core.rank_zero", rank), ("torchmetrics.utilities.prints", local_rank)):
        if module := sys.modules.get(name):
            module.rank_zero_only.rank = own


def gpus_have_started() -> bool:
    """Whether a GPU's driver has been started in this process. A fork of it could then use no GPU."""
    for file in glob.glob("/proc/self/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(file) == "/dev/kfd":  # ROCm's
                return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)
