"""This host's RDMA devices, as Linux shows them, and what the user's settings leave NCCL of them."""

from __future__ import annotations

import ipaddress
import os
import re
import resource
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from trainwire._boot._trainwire_nccl import users_settings
from trainwire._net.inventory import read_kernel_file
from trainwire._net.report import Host, RdmaPort
from trainwire._net.settings import nccl_list_admits

_CAP_IPC_LOCK = 1 << 14


def add_rdma(host: Host, environ: Mapping[str, str]) -> Host:
    ports = list_rdma_ports(users_settings(environ))
    return replace(host, rdma=ports, locked_bytes=_locked_memory_limit()) if ports else host


def list_rdma_ports(nccl: Mapping[str, str], root: Path = Path("/")) -> tuple[RdmaPort, ...]:
    """`nccl`: NCCL's settings."""
    classes = root / "sys/class"
    files = {read_kernel_file(verbs / "ibdev"): verbs.name for verbs in classes.glob("infiniband_verbs/uverbs*")}
    ports = []
    for folder in sorted(classes.glob("infiniband/*/ports/*")):
        device = folder.parent.parent
        state = read_kernel_file(folder / "state").rpartition(" ")[2]
        link_layer = read_kernel_file(folder / "link_layer")
        if (device / "device/driver").resolve().name == "efa":  # which calls its link layer Unknown
            link_layer = "EFA"
        ip, interface = _roce_address(folder) if link_layer == "Ethernet" and state == "ACTIVE" else ("", "")
        file = root / "dev/infiniband" / files.get(device.name, "none")
        ports.append(
            RdmaPort(
                device.name,
                folder.name,
                state,
                link_layer,
                read_kernel_file(folder / "rate"),
                physical_state=read_kernel_file(folder / "phys_state").partition(": ")[2],
                ip=ip,
                interface=interface,
                lacks_device_file=not os.access(file, os.R_OK | os.W_OK),
                is_ruled_out=_is_ruled_out(nccl, device.name, folder.name, link_layer),
            )
        )
    return tuple(ports)


def _locked_memory_limit() -> int | None:
    """In bytes. None: there is none, or this process may ignore it."""
    capabilities = re.search(r"^CapEff:\s*(\w+)", read_kernel_file("/proc/self/status"), re.MULTILINE)
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or (capabilities and int(capabilities[1], 16) & _CAP_IPC_LOCK):
        return None
    return limit


def _roce_address(port: Path) -> tuple[str, str]:
    """The one that NCCL prefers, which is IPv4, with its interface. An unused entry of the table cannot be read."""
    found = ("", "")
    for entry in sorted((port / "gid_attrs/types").glob("*"), key=lambda entry: int(entry.name)):
        if read_kernel_file(entry) != "RoCE v2" or not (text := read_kernel_file(port / "gids" / entry.name)):
            continue
        gid, interface = ipaddress.IPv6Address(text), read_kernel_file(port / "gid_attrs/ndevs" / entry.name)
        if gid.ipv4_mapped:
            return str(gid.ipv4_mapped), interface
        if not (found[0] or gid.is_link_local or gid.is_unspecified):
            found = (str(gid), interface)
    return found


def _is_ruled_out(nccl: Mapping[str, str], device: str, port: str, link_layer: str) -> bool:
    if nccl.get("NCCL_NET", "").lower() == "socket":
        return True
    if link_layer == "EFA":  # a plug-in drives it, and the settings for InfiniBand do not apply
        return nccl.get("NCCL_NET_PLUGIN", "").lower() == "none"
    is_disabled = nccl.get("NCCL_IB_DISABLE", "") not in ("", "0")
    return is_disabled or not nccl_list_admits(nccl.get("NCCL_IB_HCA", ""), device, port)
