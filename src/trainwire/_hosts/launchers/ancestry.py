"""The processes that led to this one. Variables are inherited, so only these show which launcher came last."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Ancestor:
    name: str
    environ: Mapping[str, str] | None  # as it was started; None for another user's process
    words: Sequence[str] = ()
    pid: int = 0

    def option(self, name: str) -> str:
        """The value in NAME VALUE or NAME=VALUE, or the empty string."""
        for word, following in zip(self.words, (*self.words[1:], ""), strict=False):
            if word == name:
                return following
            if word.startswith(f"{name}="):
                return word.partition("=")[2]
        return ""

    def peer_of(self, descriptor: str) -> str:
        """The address at the far end of one of its sockets, or the empty string."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            connections = getattr(process, "net_connections", None) or process.connections  # renamed in psutil 6
            for connection in connections("all"):
                if str(connection.fd) == descriptor:
                    return str(getattr(connection.raddr, "ip", "localhost"))  # a Unix socket has none
        return ""


def list_ancestors() -> list[Ancestor]:
    """Nearest first, beginning with this process as it was started. In a container, the list ends at its edge."""
    ancestors = []
    process: psutil.Process | None = psutil.Process()
    with contextlib.suppress(psutil.Error):
        while process:
            known = process.as_dict(["name", "environ", "cmdline"])
            ancestors.append(Ancestor(known["name"] or "", known["environ"], known["cmdline"] or (), process.pid))
            process = process.parent()
    return ancestors
