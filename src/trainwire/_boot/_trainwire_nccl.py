"""Reads NCCL's settings and its log. Whatever a user or an administrator has set for the log stays as it is."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from typing import IO

# Set where NCCL should find something faster than TCP sockets.
FABRIC_VARIABLE = "TRAINWIRE_FABRIC"

_CONF_LINE = re.compile(r"\s*(?:export\s+)?(NCCL_\w+)\s*=([^#]*)")
_CONF_LIMIT = 1 << 20
_READ_LIMIT = 1 << 20
_POLL_S = 0.5
_NETWORK = re.compile(r"NCCL INFO Using network (.+)\n")
# Why NCCL passed over a faster network, the most telling first.
_REASONS = (
    r"NCCL WARN (NET/.+)",
    r"NCCL INFO (Failed to open libibverbs.*)",
    r"NCCL INFO (NET/IB ?: No device found.*)",
)
# Only the lines of a group's start, so that a step writes none.
_OUR_SETTINGS = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}


def conf_files(environ: Mapping[str, str]) -> tuple[str, str]:
    """The first one wins."""
    return environ.get("NCCL_CONF_FILE") or os.path.join(environ.get("HOME", "/"), ".nccl.conf"), "/etc/nccl.conf"


def read_conf(path: str | os.PathLike[str]) -> dict[str, str]:
    """As in NCCL, an unreadable file is an empty one, and a name's first value stands."""
    try:
        with open(path, "rb") as file:
            data = file.read(_CONF_LIMIT)
    except OSError:
        return {}
    values: dict[str, str] = {}
    for line in data.decode(json.detect_encoding(data), errors="replace").splitlines():
        if match := _CONF_LINE.match(line):
            values.setdefault(match[1], match[2].strip().strip("\"'"))
    return values


def users_settings(environ: Mapping[str, str]) -> dict[str, str]:
    personal, system = map(read_conf, conf_files(environ))
    return {**system, **personal, **{name: value for name, value in environ.items() if name.startswith("NCCL_")}}


class NcclLog:
    def __init__(self, path: str, own_file: IO[bytes] | None = None) -> None:
        self.text = ""
        self.own_file = own_file
        self._path = path
        self._seen = self._version()  # an earlier job's log says nothing of this one

    def read(self) -> NcclLog:
        if len(self.text) < _READ_LIMIT and (version := self._version()) != self._seen:
            self._seen = version
            with contextlib.suppress(OSError), open(self._path, errors="replace") as file:
                self.text = file.read(_READ_LIMIT)
        return self

    def _version(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            status = os.stat(self._path)
            if stat.S_ISREG(status.st_mode):  # reading a pipe would take the lines from its reader
                return status.st_mtime_ns, status.st_size
        return None

    @property
    def network(self) -> str:
        """As NCCL names it: Socket, IB, or a plug-in's name. Empty until it has chosen."""
        return network_in(self.text)

    @property
    def reason(self) -> str:
        found = (re.search(pattern, self.text) for pattern in _REASONS)
        return next((match[1].strip() for match in found if match), "")


def network_in(lines: str) -> str:
    match = _NETWORK.search(lines)
    return match[1].strip() if match else ""


def open_log(environ: Mapping[str, str]) -> NcclLog | None:
    """Call it before NCCL's first use. None: the user's settings put no such lines into a file."""
    given = users_settings(environ)
    if not any(name.startswith("NCCL_DEBUG") for name in given):
        # It has no name, so a process that is killed leaves nothing behind.
        file = tempfile.TemporaryFile()  # noqa: SIM115
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        if not os.access(path, os.W_OK):  # NCCL would write to the terminal instead
            return None
        for name, value in {**_OUR_SETTINGS, "NCCL_DEBUG_FILE": path}.items():
            os.putenv(name, value)  # not through os.environ, where the script would take them for the user's
        return NcclLog(path, file)
    if given.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE") and given.get("NCCL_DEBUG_FILE"):
        fields = {"%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid()), "%%": "%"}
        return NcclLog(re.sub("%[hp%]", lambda match: fields[match[0]], given["NCCL_DEBUG_FILE"]))
    return None


def watch_network() -> None:
    """Warns if NCCL falls back to sockets. One process on each host does so, as it makes its first group."""
    if os.environ.get("LOCAL_RANK", "0") == "0" and (log := open_log(os.environ)):
        threading.Thread(target=_watch, args=(log,), name="trainwire-nccl-log", daemon=True).start()


def sockets_warning(host: str, settings: Mapping[str, str], reason: str = "") -> str:
    """Empty if the user has asked for sockets."""
    if settings.get("NCCL_NET", "").lower() == "socket" or settings.get("NCCL_IB_DISABLE", "") not in ("", "0"):
        return ""
    said = f' It says "{reason}".' if reason else ""
    return (
        f"warning: NCCL uses TCP sockets on {host}, which has a faster network.{said} "
        "`trainwire doctor` looks for the cause. (nccl-on-sockets)"
    )


def _watch(log: NcclLog) -> None:
    while not log.read().network and not _is_wanted_on_terminal(log):
        time.sleep(_POLL_S)
    if log.network == "Socket" and (text := sockets_warning(socket.gethostname(), os.environ, log.reason)):
        print(f"trainwire: {text}", file=sys.stderr, flush=True)
    if not log.own_file:
        return
    while "Init COMPLETE" not in log.read().text and not _is_wanted_on_terminal(log):
        time.sleep(_POLL_S)
    if _is_wanted_on_terminal(log):
        os.unsetenv("NCCL_DEBUG_FILE")
        while True:
            os.write(1, log.own_file.read())
            time.sleep(_POLL_S)
    for name in {*_OUR_SETTINGS, "NCCL_DEBUG_FILE"} - os.environ.keys():
        os.unsetenv(name)  # NCCL has read them, and the programs that this process starts must not


def _is_wanted_on_terminal(log: NcclLog) -> bool:
    """The script has set NCCL_DEBUG after it made its group, and NCCL may have taken our file by then."""
    return bool(log.own_file) and "NCCL_DEBUG" in os.environ and "NCCL_DEBUG_FILE" not in os.environ
