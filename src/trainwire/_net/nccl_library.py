"""Asks the installed NCCL where it would listen, and looks for the libraries that it needs on this host's fabric."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from trainwire._boot._trainwire_nccl import users_settings
from trainwire._net.messages import Pin
from trainwire._net.report import Host, NcclAnswer
from trainwire._ports import preload_variables, rules_variable

_LIBRARY = "libnccl.so.2"
_QUESTION = Path(__file__).with_name("nccl_question.py")
_ANSWER_S = 30.0  # the library is 200 MB, and may lie on a network disk
_SYSTEM_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64")


def ask_nccl(host: Host, environ: Mapping[str, str], pin: Pin) -> NcclAnswer | None:
    """In a process of its own, which has the variables that a worker would get. None: there is no NCCL to load."""
    wheel = _wheel_folder()
    if not (wheel or host.has_gpu):
        return None
    # At this level, NCCL leaves the user's log file alone.
    variables = {**environ, **pin.variables, "NCCL_DEBUG": "VERSION"}
    if limits := pin.confinement:
        variables |= rules_variable(limits.ips, limits.ports, limits.detours) | preload_variables(environ)
    command = [sys.executable, "-I", "-S", str(_QUESTION), str(wheel / _LIBRARY) if wheel else _LIBRARY]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=variables, timeout=_ANSWER_S)
    except subprocess.TimeoutExpired:
        return NcclAnswer(error=f"it did not answer within {_ANSWER_S:g} s")
    if done.returncode:
        return NcclAnswer(error=f"loading it ended with exit code {done.returncode}")
    answer: NcclAnswer | None = msgspec.json.decode(done.stdout.splitlines()[-1], type=NcclAnswer | None)
    return answer


def missing_libraries(host: Host, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Without these, NCCL falls back to TCP and says nothing."""
    nccl, layers = users_settings(environ), {port.link_layer for port in host.usable_rdma}
    plugin = nccl.get("NCCL_NET_PLUGIN", "")
    wanted: list[list[str]] = []  # each with the names that would do
    if plugin.lower() not in ("", "none", "static_plugin"):
        names = plugin.split(",")
        wanted.append([*(f"libnccl-net-{name}.so" for name in names if ".so" not in name), *names])
    elif not plugin and ("EFA" in layers or host.settings.fabric_interfaces):
        wanted.append(["libnccl-net.so"])
    if layers & {"InfiniBand", "Ethernet"}:
        wanted.append(["libibverbs.so.1", "libibverbs.so", *filter(None, [nccl.get("NCCL_IBVERBS_LIB")])])
    folders = list(_library_folders(environ)) if wanted else []
    return tuple(names[0] for names in wanted if not any(Path(f, name).exists() for f in folders for name in names))


def _wheel_folder() -> Path | None:
    """PyTorch's wheels load NVIDIA's wheel ahead of any other NCCL."""
    folders = (Path(entry, "nvidia/nccl/lib") for entry in sys.path)
    return next((folder for folder in folders if (folder / _LIBRARY).exists()), None)


def _library_folders(environ: Mapping[str, str]) -> Iterator[str]:
    yield from filter(None, environ.get("LD_LIBRARY_PATH", "").split(":"))
    yield from _SYSTEM_FOLDERS
    if wheel := _wheel_folder():
        yield str(wheel)
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        cache = subprocess.run([shutil.which("ldconfig") or "/sbin/ldconfig", "-p"], capture_output=True, timeout=5)
        yield from {os.path.dirname(line.partition(" => ")[2]) for line in os.fsdecode(cache.stdout).splitlines()[1:]}
