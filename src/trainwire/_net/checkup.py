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
from collections.abc import Mapping
from pathlib import Path

from trainwire._net.inventory import read_kernel_file
from trainwire._net.messages import CheckUp
from trainwire._net.names import resolve_all
from trainwire._net.nccl_library import ask_nccl, missing_libraries
from trainwire._net.report import Chain, Checkup, Firewall, Host

_LOOKUP_S = 1.0
_GRPC_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_DISTRIBUTIONS = {
    "trainwire": ("trainwire",),
    "PyTorch": ("torch",),
    "TensorFlow": ("tensorflow", "tensorflow-cpu"),
    "Ray": ("ray",),
    "NCCL": ("nvidia-nccl-cu13", "nvidia-nccl-cu12", "nvidia-nccl-cu11"),
}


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
