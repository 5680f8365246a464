"""How much memory this host has left, and whether the kernel has killed a process for lack of it."""

from __future__ import annotations

import re
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

import psutil

from trainwire._net.inventory import read_kernel_file

# A large process takes seconds to die after the kernel has counted the kill.
_LOOK_BACK_S = 10


class _CgroupFiles(NamedTuple):
    mount: Path
    limit: str
    usage: str
    kills: str
    cache_counter: str


_VERSION_1 = _CgroupFiles(
    Path("/sys/fs/cgroup/memory"),
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "memory.oom_control",
    "total_inactive_file",
)
_VERSION_2 = _CgroupFiles(Path("/sys/fs/cgroup"), "memory.max", "memory.current", "memory.events", "inactive_file")


class OomWatch:
    """Counts kills in this process's cgroup, or else on the host. Another's in the same seconds can mislead."""

    def __init__(self) -> None:
        files, folders = _own_cgroups()
        own = (folder / files.kills for folder in folders)
        self._file = next((file for file in own if "oom_kill " in read_kernel_file(file)), Path("/proc/vmstat"))
        self._counts = deque([_counter(self._file, "oom_kill")], maxlen=_LOOK_BACK_S)
        self._sampled = time.monotonic()

    def sample(self) -> None:
        if time.monotonic() - self._sampled >= 1:
            self._counts.append(_counter(self._file, "oom_kill"))
            self._sampled = time.monotonic()

    def killed_lately(self) -> bool:
        return _counter(self._file, "oom_kill") > self._counts[0]


def memory_in_use() -> tuple[int, int]:
    """Bytes used, without spare file cache, and the limit: a container's, a job's, or else the machine's."""
    machine = psutil.virtual_memory()
    used, most = machine.total - machine.available, machine.total
    files, folders = _own_cgroups()
    for folder in folders:
        limit, usage = read_kernel_file(folder / files.limit), read_kernel_file(folder / files.usage)
        if limit.isdigit() and usage.isdigit() and 0 < int(limit) <= most:
            used, most = int(usage) - _counter(folder / "memory.stat", files.cache_counter), int(limit)
    return max(used, 0), most


def _own_cgroups() -> tuple[_CgroupFiles, list[Path]]:
    """Innermost first. A container may see only the last, under another name than it has outside."""
    listed = read_kernel_file("/proc/self/cgroup")
    files, found = _VERSION_1, re.search(r"^\d+:memory:/(.*)", listed, re.MULTILINE)
    if not found:
        files, found = _VERSION_2, re.search(r"^0::/(.*)", listed, re.MULTILINE)
    own = Path(found[1] if found else "")
    return files, [files.mount / folder for folder in (own, *own.parents)]


def _counter(file: Path, name: str) -> int:
    match = re.search(rf"^{name} (\d+)", read_kernel_file(file), re.MULTILINE)
    return int(match[1]) if match else 0
