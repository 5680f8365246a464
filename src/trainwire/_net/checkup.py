"""Host facts that cost too much to gather for every job: the firewall, versions, limits and names."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import resource
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from trainwire._boot._trainwire_nccl import users_settings
from trainwire._net.inventory import read_kernel_file
from trainwire._net.messages import CheckUp, Pin
from trainwire._net.names import resolve_all
from trainwire._net.ports import preload_variables, rules_variable
from trainwire._net.report import Chain, Checkup, Firewall, Host, NcclAnswer

_LOOKUP_S = 1.0
_GRPC_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_DISTRIBUTIONS = {
    "trainwire": ("trainwire",),
    "PyTorch": ("torch",),
    "TensorFlow": ("tensorflow", "tensorflow-cpu"),
    "Ray": ("ray",),
    "NCCL": ("nvidia-nccl-cu13", "nvidia-nccl-cu12", "nvidia-nccl-cu11"),
}
_LIBRARY = "libnccl.so.2"
_QUESTION = Path(__file__).with_name("nccl_question.py")
_ANSWER_S = 30.0  # the library is 200 MB, and may lie on a network disk
_SYSTEM_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64")


def check_up(request: CheckUp, host: Host, environ: Mapping[str, str]) -> Checkup:
    # gRPC takes the first variable that is set, and an empty one means no proxy.
    proxy = next((name for name in _GRPC_PROXY_VARIABLES if name in os.environ), None)
    nccl, versions = ask_nccl(host, environ, request.pin) if request.pin else None, _versions()
    if nccl and nccl.version:  # it need not be the wheel's
        versions["NCCL"] = nccl.version
    return Checkup(
        versions=versions,
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        shm_bytes=shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else None,
        proxy_variables=(proxy,) if proxy and os.environ[proxy] else (),
        resolved=resolve_all([socket.gethostname(), *request.peer_names], _LOOKUP_S),
        nccl=nccl,
        missing_libraries=missing_libraries(host, environ),
        gateway_interfaces=_gateway_interfaces() if any(port.ip for port in host.rdma) else None,
    )


def read_firewall() -> Firewall:
    """Finds out which tool a fix should be written for. It only reads."""
    if re.search(r"^ENABLED=yes", read_kernel_file("/etc/ufw/ufw.conf"), re.MULTILINE):
        return Firewall(manager="ufw")
    if os.path.isdir("/run/firewalld"):
        return Firewall(manager="firewalld")
    nft = shutil.which("nft") or "/usr/sbin/nft"
    try:
        listing = subprocess.run([nft, "--json", "list", "chains"], capture_output=True, timeout=2, check=True)
        chains = [item["chain"] for item in json.loads(listing.stdout)["nftables"] if "chain" in item]
    except (OSError, subprocess.SubprocessError, ValueError, KeyError):
        return Firewall()
    return Firewall(
        chains=tuple(
            Chain(chain["family"], chain["table"], chain["name"], chain["hook"])
            for chain in chains
            if chain.get("type") == "filter" and chain.get("hook") in ("input", "output")
        )
    )


def _gateway_interfaces() -> tuple[str, ...] | None:
    """From all tables, since each of a host's RoCE interfaces often has its own."""
    routes = []
    for family in ("-4", "-6"):
        command = [shutil.which("ip") or "/sbin/ip", "-json", family, "route", "show", "table", "all"]
        try:
            routes += json.loads(subprocess.run(command, capture_output=True, timeout=2, check=True).stdout)
        except (OSError, subprocess.SubprocessError, ValueError):
            return None
    hops = [hop for route in routes for hop in route.get("nexthops", [route])]
    return tuple(sorted({hop["dev"] for hop in hops if "dev" in hop and ("gateway" in hop or "via" in hop)}))


def _versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for label, names in _DISTRIBUTIONS.items():
        for name in names:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions.setdefault(label, importlib.metadata.version(name))
    if "PyTorch" in versions:
        # Read, not imported: importing torch takes seconds.
        source = Path(str(importlib.metadata.distribution("torch").locate_file("torch/version.py")))
        if cuda := re.search(r"^cuda\b.*= ['\"]([\d.]+)", read_kernel_file(source), re.MULTILINE):
            versions["CUDA"] = cuda[1]
    if driver := re.search(r" (\d+\.\d+[\d.]*) ", read_kernel_file("/proc/driver/nvidia/version")):
        versions["NVIDIA driver"] = driver[1]
    return versions


# Asks the installed NCCL where it would listen, and looks for the libraries that it needs on this host's fabric.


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
