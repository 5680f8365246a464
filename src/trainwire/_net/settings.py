"""Reads the user's interface settings, and matches them as their owners do."""

from __future__ import annotations

import fnmatch
import ipaddress
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from trainwire._net.report import Address, Settings, parse_ip

USE_VARIABLE = "TRAINWIRE_NET_USE"
AVOID_VARIABLE = "TRAINWIRE_NET_AVOID"
NCCL_FAMILIES = {4: "AF_INET", 6: "AF_INET6"}

_VARIABLES = (USE_VARIABLE, AVOID_VARIABLE, "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY")
_CONF_LINE = re.compile(r"\s*(?:export\s+)?(NCCL_\w+)\s*=([^#]*)")
_CONF_LIMIT = 1 << 20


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


def forwarded_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The settings of the launching process, for hosts that have none of their own."""
    for name in (USE_VARIABLE, AVOID_VARIABLE):
        parse_rules(environ.get(name, ""), name)
    return {name: environ[name] for name in _VARIABLES if environ.get(name)}


def read_settings(environ: Mapping[str, str], use: tuple[str, ...] = (), avoid: tuple[str, ...] = ()) -> Settings:
    nccl = {name: environ.get(name, "") for name in ("NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY")}
    nccl_file = ""
    personal = environ.get("NCCL_CONF_FILE") or Path(environ.get("HOME", "/"), ".nccl.conf")
    for path in (Path(personal), Path("/etc/nccl.conf")):
        for name, value in read_nccl_conf(path).items():
            if nccl.get(name) == "":
                nccl[name], nccl_file = value, str(path)
    return Settings(
        use=use or parse_rules(environ.get(USE_VARIABLE, ""), USE_VARIABLE),
        avoid=avoid or parse_rules(environ.get(AVOID_VARIABLE, ""), AVOID_VARIABLE),
        gloo_ifname=environ.get("GLOO_SOCKET_IFNAME", "").strip(),
        nccl_ifname=nccl["NCCL_SOCKET_IFNAME"].strip(),
        nccl_family=nccl["NCCL_SOCKET_FAMILY"].strip(),
        nccl_file=nccl_file,
    )


def read_nccl_conf(path: Path) -> dict[str, str]:
    """As in NCCL, an unreadable file is an empty one, and a name's first value stands."""
    try:
        with path.open("rb") as file:
            data = file.read(_CONF_LIMIT)
    except OSError:
        return {}
    values: dict[str, str] = {}
    for line in data.decode(json.detect_encoding(data), errors="replace").splitlines():
        if match := _CONF_LINE.match(line):
            values.setdefault(match[1], match[2].strip().strip("\"'"))
    return values


def matches_rules(address: Address, rules: tuple[str, ...]) -> bool:
    return any(
        parse_ip(address.ip) in ipaddress.ip_network(rule, strict=False)
        if _looks_numeric(rule)
        else fnmatch.fnmatchcase(address.interface, rule)
        for rule in rules
    )


def gloo_interfaces(settings: Settings) -> tuple[str, ...]:
    return split_list(settings.gloo_ifname)


def nccl_allows(settings: Settings, address: Address) -> bool:
    """NCCL's syntax: a list of prefixes; a leading ^ excludes, and a leading = makes names exact."""
    if settings.nccl_family in NCCL_FAMILIES.values() and settings.nccl_family != NCCL_FAMILIES[address.family]:
        return False
    text = settings.nccl_ifname
    excluding = text.startswith("^")
    exact = text.removeprefix("^").startswith("=")
    names = [name.partition(":")[0] for name in split_list(text.removeprefix("^").removeprefix("="))]
    if not names:
        return True
    listed = any(address.interface == name if exact else address.interface.startswith(name) for name in names)
    return listed != excluding
