"""Reads the user's network settings, and matches them as their owners do."""

from __future__ import annotations

import fnmatch
import ipaddress
import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from trainwire._boot._trainwire_nccl import conf_files, read_conf, users_settings
from trainwire._net.report import NO_SETTINGS, Address, NetworkSettings, PortRange, parse_ip

USE_VARIABLE = "TRAINWIRE_NET_USE"
AVOID_VARIABLE = "TRAINWIRE_NET_AVOID"
PORTS_VARIABLE = "TRAINWIRE_PORTS"
OUTSIDE_VARIABLE = "TRAINWIRE_OUTSIDE_ADDRESS"
MAX_OUTSIDE_ADDRESSES = 16
NCCL_FAMILIES = {4: "AF_INET", 6: "AF_INET6"}

_OUR_VARIABLES = (USE_VARIABLE, AVOID_VARIABLE, PORTS_VARIABLE, OUTSIDE_VARIABLE)
_VARIABLES = (*_OUR_VARIABLES, "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY")
# For Google's GPUDirect-TCPX and TCPXO: the interfaces that carry the GPUs' data, and the one for control.
_FABRIC_VARIABLES = {
    "NCCL_GPUDIRECTTCPX_SOCKET_IFNAME": "NCCL_GPUDIRECTTCPX_CTRL_DEV",
    "NCCL_FASTRAK_IFNAME": "NCCL_FASTRAK_CTRL_DEV",
}


def split_list(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^,\s]+", text))


def parse_rules(rules: str | Iterable[str], origin: str) -> tuple[str, ...]:
    """Interface names, patterns, addresses and subnets, from a comma list or a sequence."""
    items = [rules] if isinstance(rules, str) or not isinstance(rules, Iterable) else list(rules)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{origin} takes interface names and subnets as strings, not {rules!r}.")
    parsed = tuple(rule for item in items for rule in split_list(item))
    for rule in filter(_looks_numeric, parsed):
        try:
            ipaddress.ip_network(rule, strict=False)
        except ValueError:
            raise ValueError(f"{origin}: {rule!r} is not an address or a subnet such as 10.0.0.0/24.") from None
    return parsed


def _looks_numeric(rule: str) -> bool:
    return "/" in rule or rule.count(":") > 1 or re.fullmatch(r"\d+\.[\d.*]*", rule) is not None


def parse_ports(ports: object, origin: str) -> PortRange | None:
    """From "LOW-HIGH", a pair or a range. None and the empty string set no range."""
    if ports is None or (isinstance(ports, str) and not ports.strip()):
        return None
    if isinstance(ports, range) and ports.step == 1:
        ports = (ports.start, ports.stop - 1)
    text = "-".join(map(str, ports)) if isinstance(ports, tuple | list) else str(ports)
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*[-:\u2013]\s*([0-9]{1,9})\s*", text)):
        raise ValueError(f"{origin}: {ports!r} is not one range of ports, such as 20000-20999.")
    low, high = int(match[1]), int(match[2])
    if not 1024 <= low <= high <= 0xFFFF:
        raise ValueError(f"{origin}: {low}-{high} must lie within 1024-65535, and name the lower port first.")
    return low, high


def parse_outside(addresses: str | Iterable[str], origin: str) -> tuple[str, ...]:
    items = [addresses] if isinstance(addresses, str) or not isinstance(addresses, Iterable) else addresses
    parsed = []
    for word in split_list(",".join(map(str, items))):
        try:
            parsed.append(str(parse_ip(word.strip("[]").partition("%")[0])))
        except ValueError:
            raise ValueError(f"{origin}: {word!r} is not a numeric address without a port, as 203.0.113.7.") from None
    if len(parsed) > MAX_OUTSIDE_ADDRESSES:
        raise ValueError(f"{origin} takes at most {MAX_OUTSIDE_ADDRESSES} addresses. Give each host only its own.")
    return tuple(parsed)


def own_settings(environ: Mapping[str, str], given: NetworkSettings = NO_SETTINGS) -> NetworkSettings:
    """trainwire's own. What is `given`, by a flag or a config, wins over a variable."""
    return NetworkSettings(
        use=given.use or parse_rules(environ.get(USE_VARIABLE, ""), USE_VARIABLE),
        avoid=given.avoid or parse_rules(environ.get(AVOID_VARIABLE, ""), AVOID_VARIABLE),
        ports=given.ports or parse_ports(environ.get(PORTS_VARIABLE), PORTS_VARIABLE),
        outside=given.outside or parse_outside(environ.get(OUTSIDE_VARIABLE, ""), OUTSIDE_VARIABLE),
    )


def forwarded_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The settings of the launching process, for hosts that have none of their own."""
    own_settings(environ)  # refuses a malformed one
    return {name: environ[name] for name in _VARIABLES if environ.get(name)}


def read_settings(environ: Mapping[str, str], given: NetworkSettings = NO_SETTINGS) -> NetworkSettings:
    nccl = {name: environ.get(name, "") for name in ("NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY")}
    nccl_file = ""
    for path in conf_files(environ):
        for name, value in read_conf(path).items():
            if nccl.get(name) == "":
                nccl[name], nccl_file = value, path
    every = users_settings(environ)
    fabric = [
        name
        for data, control in _FABRIC_VARIABLES.items()
        for name in split_list(every.get(data, ""))
        if name != every.get(control)
    ]
    return replace(
        own_settings(environ, given),
        gloo_ifname=environ.get("GLOO_SOCKET_IFNAME", "").strip(),
        nccl_ifname=nccl["NCCL_SOCKET_IFNAME"].strip(),
        nccl_family=nccl["NCCL_SOCKET_FAMILY"].strip(),
        nccl_file=nccl_file,
        fabric_interfaces=tuple(fabric),
        names_plugin=every.get("NCCL_NET_PLUGIN", "").lower() not in ("", "none"),
    )


def matches_rules(address: Address, rules: tuple[str, ...]) -> bool:
    return any(
        parse_ip(address.ip) in ipaddress.ip_network(rule, strict=False)
        if _looks_numeric(rule)
        else fnmatch.fnmatchcase(address.interface, rule)
        for rule in rules
    )


def gloo_interfaces(settings: NetworkSettings) -> tuple[str, ...]:
    return split_list(settings.gloo_ifname)


def lists_nccl_interfaces(settings: NetworkSettings) -> bool:
    """Whether the user has named interfaces for NCCL, and not only ruled some out."""
    return settings.nccl_ifname[:1] not in ("", "^")


def nccl_allows(settings: NetworkSettings, address: Address) -> bool:
    if settings.nccl_family in NCCL_FAMILIES.values() and settings.nccl_family != NCCL_FAMILIES[address.family]:
        return False
    return nccl_list_admits(settings.nccl_ifname, address.interface)


def nccl_list_admits(text: str, name: str, port: str = "") -> bool:
    """NCCL's syntax: prefixes, each perhaps with `:PORT`; a leading ^ excludes, and a leading = makes names exact."""
    exact = text.removeprefix("^").startswith("=")
    entries = [[*entry.split(":"), ""] for entry in split_list(text.removeprefix("^").removeprefix("="))]
    listed = any(
        (name == wanted if exact else name.startswith(wanted)) and (not port or wanted_port in ("", port))
        for wanted, wanted_port, *_ in entries
    )
    return not entries or listed != text.startswith("^")
