"""Tells apart the processes of one host that do not share their GPUs, such as two pods on the host's network."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
from collections.abc import Mapping

_GPU_FILES = ("/dev/nvidia[0-9]*", "/dev/dri/renderD*")
_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def describe_devices(environ: Mapping[str, str]) -> str:
    """A digest that is equal for processes that choose among the same GPUs."""
    # Slurm leaves the files of other tasks' GPUs in sight, and has the kernel refuse them.
    usable = [[path for path in sorted(glob.glob(files)) if os.access(path, os.R_OK)] for files in _GPU_FILES]
    lists = [environ.get(name, "") for name in _GPU_LISTS]
    count = min([len(usable[0] or usable[1]), *(len(text.split(",")) for text in lists if text)])
    container = 0
    if count < 2:  # with no GPUs to share out, each container is a node: it has files of its own to prepare
        with contextlib.suppress(OSError):
            container = os.stat("/proc/self/ns/pid").st_ino
    return hashlib.sha256(repr((usable, lists, container)).encode()).hexdigest()
