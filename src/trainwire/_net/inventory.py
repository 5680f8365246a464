"""Describes this host's network, without sending a packet or resolving a name."""

from __future__ import annotations

import ipaddress
import os
import re
import resource
import socket
from collections.abc import Mapping
from pathlib import Path

import psutil
from msgspec.structs import replace

from trainwire._boot._trainwire_nccl import users_settings
from trainwire._net.ports import LIBRARY
from trainwire._net.report import Address, Host, NetworkSettings, RdmaPort
from trainwire._net.settings import nccl_list_admits

_IANA_PORT_RANGE = (49152, 65535)
_CAP_IPC_LOCK = 1 << 14


def describe_host(settings: NetworkSettings) -> Host:
    return Host(
        name=socket.gethostname(),
        addresses=list_addresses(),
        network_stack=_network_stack(),
        settings=settings,
        port_range=settings.ports or _port_range(),
        has_gpu=_has_gpu(),
        lacks_library=bool(settings.ports) and not LIBRARY.exists(),
    )


def list_addresses() -> tuple[Address, ...]:
    """The addresses of all interfaces that are up, in the kernel's order, which is also Gloo's and NCCL's."""
    stats = psutil.net_if_stats()
    found: list[Address] = []
    seen: set[tuple[str, int]] = set()
    for label, entries in psutil.net_if_addrs().items():
        interface = label.partition(":")[0]  # eth0:1 is an alias on eth0
        # Not `isup`, which follows the carrier: the kernel updates that up to a second late.
        if interface not in stats or "up" not in stats[interface].flags.split(","):
            continue
        for entry in entries:
            if entry.family not in (socket.AF_INET, socket.AF_INET6):
                continue
            ip = ipaddress.ip_address(entry.address.partition("%")[0])
            mask = int(ipaddress.ip_address(entry.netmask)) if entry.netmask else (1 << ip.max_prefixlen) - 1
            secondary = label != interface or (interface, entry.family) in seen
            if label == interface:
                seen.add((interface, entry.family))
            link = stats[interface]
            found.append(Address(str(ip), mask.bit_count(), interface, link.mtu, max(link.speed, 0), secondary))
    return tuple(found)


def _has_gpu() -> bool:
    """AMD's device file is there for a desktop's graphics too, but is open only to those who may compute."""
    is_hidden = any(os.environ.get(f"{kind}_VISIBLE_DEVICES") in ("", "-1") for kind in ("CUDA", "HIP"))
    return not is_hidden and (Path("/dev/nvidiactl").exists() or os.access("/dev/kfd", os.R_OK | os.W_OK))


def read_kernel_file(path: str | Path) -> str:
    """Empty where this system lacks the file."""
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


def _network_stack() -> str:
    # Only a hint that loopback is worth a try: machines restored from one snapshot share it.
    try:
        return f"{read_kernel_file('/proc/sys/kernel/random/boot_id')}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return ""


def _port_range() -> tuple[int, int]:
    bounds = read_kernel_file("/proc/sys/net/ipv4/ip_local_port_range").split()
    return (int(bounds[0]), int(bounds[1])) if bounds else _IANA_PORT_RANGE


# This host's RDMA devices, as Linux shows them, and what the user's settings leave NCCL of them.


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
