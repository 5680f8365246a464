"""The hosts of a run: lists to log in to, as people type them, and groups that each start the same command."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path

from trainwire._run.config.checks import read_small_file

HOSTS_VARIABLE = "TRAINWIRE_HOSTS"
MAX_HOSTS = 10_000
_MAX_FILE_CHARACTERS = 1 << 20
_ITEM = re.compile(r"(?:\[[^\]]*\]|[^\s,;])+")
_RANGES = re.compile(r"\[([\d,\s-]+)\]")
_HOST = re.compile(r"(?:(?P<user>\w[\w.@-]*)@)?(?:\[(?P<six>[\w:.%]+)\]|(?P<name>\w[\w.-]*))(?::(?P<port>\d{1,5}))?")
_BARE_IPV6 = re.compile(r"(?:(?P<user>\w[\w.@-]*)@)?(?P<six>[0-9A-Fa-f]*:[0-9A-Fa-f]*:[\w:.%]*)")
_SETTING = re.compile(r"(slots|cpu|count|max[-_]slots)=(.*)", re.IGNORECASE)
_COUNTED = re.compile(r"([^\s:,]+)\s*([:,\s])\s*([0-9]+)")
_ADDRESS = re.compile(r"[\d.]+|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[\w:.%]*")
_SSH_PORT = 22
_MOST_SLOTS_AFTER_COLON = 128
_LOWEST_FREE_PORT = 1024
DETACHED_VARIABLE = "TRAINWIRE_DETACHED"  # set by --detach, where no platform starts a command again


@dataclass(frozen=True)
class SshHost:
    name: str
    user: str = ""
    port: int = 0
    slots: int = 0  # how many workers it takes; 0 where the list does not say

    def __str__(self) -> str:
        name = f"[{self.name}]" if self.port and ":" in self.name else self.name
        return (f"{self.user}@" if self.user else "") + name + (f":{self.port}" if self.port else "")


def parse_hosts(given: str | Sequence[str], origin: str) -> tuple[SshHost, ...]:
    """As in "gpu[1-3], me@login:2222 slots=4". A host that is listed again takes that many more workers."""
    if not isinstance(given, Sequence) or not all(isinstance(item, str) for item in given):
        raise TypeError(f"{origin} must be a string or a list of strings.")
    hosts: list[SshHost] = []
    latest = 0  # where the hosts of the last word begin
    for word in _ITEM.findall(re.sub(r"\s*=\s*", "=", given if isinstance(given, str) else ",".join(given))):
        if (setting := _SETTING.fullmatch(word)) and hosts:
            if not re.fullmatch(r"[1-9][0-9]{0,5}", setting[2]):
                raise ValueError(f"{origin}: {word!r} must give a whole number from 1.")
            if not setting[1].lower().startswith("max"):
                hosts[latest:] = [replace(host, slots=int(setting[2])) for host in hosts[latest:]]
            continue
        latest = len(hosts)
        hosts += [_host(name, origin) for name in itertools.islice(_expand(word, origin), MAX_HOSTS + 1)]
        if len(hosts) > MAX_HOSTS:
            raise ValueError(f"{origin} names more than {MAX_HOSTS:,} hosts.")
    if not hosts:
        raise ValueError(f"{origin} names no host.")
    merged: dict[str, SshHost] = {}
    for host in hosts:
        earlier = merged.get(str(host))
        merged[str(host)] = replace(host, slots=(earlier.slots or 1) + (host.slots or 1)) if earlier else host
    return tuple(merged.values())


def read_hostfile(path: str) -> list[str]:
    """Its lines, as `parse_hosts` takes them."""
    text = read_small_file(Path(path).expanduser(), "the host file", _MAX_FILE_CHARACTERS)
    lines = []
    for number, line in enumerate(text.splitlines(), 1):
        if (line := line.partition("#")[0].strip()) and not line.startswith(";"):
            origin = f"{path}, line {number}"
            lines.append(_without_other_names(_with_slots(line.strip(",; \t"), origin), origin))
            parse_hosts(lines[-1], origin)
    parse_hosts(lines, f"The host file {path}")
    return lines


def _with_slots(line: str, origin: str) -> str:
    """MPICH writes slots as HOST:N, which is also how people write a port."""
    if not (found := _COUNTED.fullmatch(line)):
        return line
    host, separator, number = found[1], found[2], int(found[3])
    if number != _SSH_PORT and number <= _MOST_SLOTS_AFTER_COLON:
        return f"{host} slots={number}"
    if separator == ":" and ("@" in host or number >= _LOWEST_FREE_PORT):
        return f"{host}:{number}"
    raise ValueError(
        f"{origin}: in {line!r}, {number} may be a port or a number of workers. "
        f"Write ssh://{host}:{number} or {host} slots={number}."
    )


def _without_other_names(line: str, origin: str) -> str:
    """Only a comma separates hosts. Names after an address are that host's, as in /etc/hosts."""
    if ";" in line:
        raise ValueError(f"{origin}: in {line!r}, ; may start a comment or another host. Write # or a new line.")
    items = [_ITEM.findall(part) for part in re.split(r",(?![^\[]*\])", re.sub(r"\s*=\s*", "=", line))]
    for words in items:
        names = [word for word in words if "=" not in word]
        if number := next(filter(str.isdecimal, names), None):
            raise ValueError(f"{origin}: in {line!r}, {number} is no host. For so many workers, write slots={number}.")
        if len(names) > 1 and [name for name in names if _ADDRESS.fullmatch(name)] != names[:1]:
            raise ValueError(
                f"{origin}: {line!r} may be one host or several. Put each on its own line, and # before a comment."
            )
        words[1:] = [word for word in words[1:] if "=" in word]
    return ",".join(map(" ".join, items))


def parse_excluded(given: str | Sequence[str] | None, origin: str) -> frozenset[str]:
    if not given or given == [""]:  # as from --exclude "$BAD_HOSTS"
        return frozenset()
    return frozenset(str(replace(host, user="")).lower() for host in parse_hosts(given, origin))


def matching(excluded: Set[str], *names: str) -> set[str]:
    """Those entries that mean the host with these names. Either side may leave out the domain."""
    known = {name.rpartition("@")[2].lower() for name in names if name}
    known |= {found["six"] or found["name"] for found in map(_HOST.fullmatch, known) if found}  # without a port
    short = set(map(_without_domain, known))
    return {entry for entry in excluded if entry in known or entry in short or _without_domain(entry) in known}


def _without_domain(name: str) -> str:
    return name if re.fullmatch(r"[\d.]+|.*:.*", name) else name.partition(".")[0]


def _expand(word: str, origin: str) -> Iterator[str]:
    if not (found := _RANGES.search(word)):
        yield word
        return
    for span in found[1].split(","):
        low, dash, high = (part.strip() for part in span.partition("-"))
        high = high if dash else low
        if not (low.isdigit() and high.isdigit() and int(low) <= int(high)):
            raise ValueError(f"{origin}: {found[0]} in {word!r} is not a range such as [1-8] or [01-04,07].")
        for number in range(int(low), int(high) + 1):
            for rest in _expand(word[found.end() :], origin):
                yield f"{word[: found.start()]}{number:0{len(low)}d}{rest}"


def _host(word: str, origin: str) -> SshHost:
    found = _HOST.fullmatch(word.removeprefix("ssh://")) or _BARE_IPV6.fullmatch(word)
    parts = found.groupdict() if found else {}
    if not found or not 0 < int(parts.get("port") or 22) <= 65535:
        raise ValueError(f"{origin}: {word!r} is not a host. Write NAME, USER@NAME:PORT or a range such as gpu[1-8].")
    return SshHost(parts["six"] or parts["name"], parts["user"] or "", int(parts.get("port") or 0))
