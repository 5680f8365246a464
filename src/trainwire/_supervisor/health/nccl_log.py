"""NCCL's log, where NCCL_DEBUG=INFO sends it to the workers' output. A worker reads any other log itself."""

from __future__ import annotations

import re

from trainwire._background import Notify
from trainwire._boot._trainwire_nccl import network_in, sockets_warning

_SETTING = re.compile(r"NCCL INFO (NCCL_\w+) set by environment to (\w+)")


class PrintedNcclLog:
    def __init__(self, notify: Notify) -> None:
        self.hosts_with_fabric: set[str] = set()
        self._notify = notify
        self._settings: dict[str, str] = {}

    def hear(self, host: str, line: str) -> None:
        if host not in self.hosts_with_fabric or "NCCL INFO" not in line:
            return
        self._settings.update(_SETTING.findall(line))
        if network_in(line + "\n") == "Socket":
            self.hosts_with_fabric = set()  # once is enough
            if text := sockets_warning(host, self._settings):
                self._notify(text)
