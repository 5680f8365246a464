"""The C library that keeps a job's listeners in a range of ports, and takes its connections through NAT or tunnels.

Nothing loads it unless the user gives a range, or allows tunnels. confine.c describes its rules.
"""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType

from trainwire._net.ports.build import library_for

LIBRARY = library_for()
RULES_VARIABLE = "TRAINWIRE_PORT_RULES"

_WILDCARDS = ("0.0.0.0", "::")


def rules_variable(ips: Iterable[str], ports: tuple[int, int], detours: Iterable[Iterable[object]]) -> dict[str, str]:
    """`ips`: where the job listens. A detour is a peer's own address, its two bounds of ports, and where to dial."""
    rules = [*((ip, *ports) for ip in dict.fromkeys((*ips, *_WILDCARDS))), *detours]
    return {RULES_VARIABLE: " ".join(",".join(map(str, rule)) for rule in rules)}


def tunnel_socket_name(own_ip: str) -> str:
    return f"trainwire-tunnels-{own_ip}"


def tunnel_variable(own_ip: str, peer_ips: Iterable[str]) -> dict[str, str]:
    return {RULES_VARIABLE: " ".join(f"{ip},1,65535,@{tunnel_socket_name(own_ip)}" for ip in peer_ips)}


def preload_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The user's own libraries stay first: some, such as a sanitizer, insist on it."""

    def appended(name: str, entry: object) -> dict[str, str]:
        before = environ.get(name, "")
        return {name: before if f":{entry}:" in f":{before}:" else f"{before}:{entry}".removeprefix(":")}

    if not LIBRARY.exists():
        return {}  # the survey says so
    if re.search(r"\s", str(LIBRARY)):  # LD_PRELOAD cannot quote a space
        return appended("LD_PRELOAD", LIBRARY.name) | appended("LD_LIBRARY_PATH", LIBRARY.parent)
    return appended("LD_PRELOAD", LIBRARY)


def obey_rules() -> None:
    """Puts this running process under the rules in its environment, if there are any."""
    if (rules := os.environ.get(RULES_VARIABLE)) and not _load()(rules.encode()):
        raise ValueError(f"{RULES_VARIABLE} is malformed: {rules!r}")


@functools.cache
def _load() -> Callable[[bytes], bool]:
    import ctypes

    library = ctypes.CDLL(None)
    if not hasattr(library, "trainwire_set_rules"):  # not preloaded
        library = ctypes.CDLL(str(LIBRARY))
        _keep_attached(library.trainwire_attach)
    library.trainwire_set_rules.restype = ctypes.c_bool
    return library.trainwire_set_rules


def _keep_attached(attach_loaded: Callable[[], int]) -> None:
    """Now, and after each import of an extension, which is how a framework brings in its libraries."""
    create_module = ExtensionFileLoader.create_module
    locks: dict[int, threading.RLock] = {}  # by process, since a fork may copy one that is held

    def attach() -> None:
        with locks.setdefault(os.getpid(), threading.RLock()):
            if error := attach_loaded():
                raise OSError(
                    error,
                    f"a range of ports cannot be applied to this running process ({os.strerror(error)}). "
                    f"Start it with `trainwire exec`, or with LD_PRELOAD={LIBRARY}",
                )

    def create_and_attach(self: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
        module = create_module(self, spec)
        attach()
        return module

    attach()
    ExtensionFileLoader.create_module = create_and_attach  # type: ignore[method-assign]
