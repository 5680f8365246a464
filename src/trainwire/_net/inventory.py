"""Describes this host's network, without sending a packet or resolving a name."""

from __future__ import annotations

import ipaddress
import os
import socket
from pathlib import Path

import psutil

from trainwire._net.report import Address, Host, Settings
from trainwire._ports import LIBRARY

_IANA_PORT_RANGE = (49152, 65535)


def describe_host(settings: Settings) -> Host:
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
