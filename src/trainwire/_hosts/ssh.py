"""Hosts that the user can log in to. The system's ssh brings their config, keys, agent and jump hosts."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import Literal

from trainwire._background import Notify
from trainwire._hosts.placement import Node
from trainwire._hosts.provider import EngineChoice, Needs
from trainwire._hosts.remote.provider import RemoteProvider, Shares
from trainwire._run.config.hosts import SshHost

_CONNECT_S = 8
_PING_S = 0.75
_PING_THROUGH_JUMP_S = 3
_LOGINS_THROUGH_ONE_JUMP = 8  # by default, sshd begins to drop logins when 10 are under way
_LOGINS_AT_ONCE = 64


def ssh_command(host: SshHost, *options: str) -> list[str]:
    """Of two values for one option, ssh takes the first. Host keys are checked as the user's config says."""
    words = ["ssh", *options, "-T", "-oBatchMode=yes", "-oRemoteCommand=none", f"-oConnectTimeout={_CONNECT_S}"]
    if host.user:
        words += ["-l", host.user]
    if host.port:
        words += ["-p", str(host.port)]
    return [*words, "--", host.name]


def ssh_environment() -> dict[str, str]:
    return {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}  # BatchMode does not reach the ssh to a jump host


class SshProvider(RemoteProvider):
    can_tunnel = True
    inherits_variables = False

    def __init__(self, choice: EngineChoice, needs: Needs, notify: Notify) -> None:
        super().__init__({str(host): host.slots for host in choice.ssh_hosts}, needs, notify)
        self._hosts = {str(host): host for host in choice.ssh_hosts}
        self._turns = {"": threading.Semaphore(_LOGINS_AT_ONCE)}
        self._config = functools.cache(self._read_config)

    def command(self, host: str) -> Sequence[str]:
        return [*self.ssh(host), "sh"]

    def ssh(self, host: str, *options: str) -> list[str]:
        return ssh_command(self._hosts[host], *options)

    def command_environment(self) -> Mapping[str, str]:
        return ssh_environment()

    def turn_to_log_in(self, host: str) -> threading.Semaphore:
        return self._turns.setdefault(self._jump(host), threading.Semaphore(_LOGINS_THROUGH_ONE_JUMP))

    def merge_hosts(self) -> None:
        """The first name stays, and takes the slots that the list gives to the others."""
        by_machine: dict[str, str] = {}
        for host in [host for host in self._slots if self._session(host)]:
            if (first := by_machine.setdefault(self.facts_of(host).machine, host)) != host:
                self.notify(f"{host} is the same machine as {first}, so they count as one host")
                if self._slots[first] or self._slots[host]:
                    self._slots[first] = (self._slots[first] or 1) + (self._slots[host] or 1)
                self._forget(host)
        self._shares = Shares(self._slots)

    def ping(self, node: Node) -> Literal["up", "silent", "refused"]:
        """The kernel answers even while every process is starved. A refusal is only sshd's, which a login outlives."""
        if self.is_fresh(node.id):
            return "up"
        try:
            if self._jump(node.id):
                command = [*self.ssh(node.id, f"-oConnectTimeout={_PING_THROUGH_JUMP_S}"), "true"]
                self._run(command, _PING_THROUGH_JUMP_S + 2).check_returncode()
            else:
                config = self._config(node.id)
                socket.create_connection((config["hostname"], int(config["port"])), _PING_S).close()
        except ConnectionRefusedError:
            return "up"
        except (OSError, KeyError, subprocess.SubprocessError):
            return "silent"
        return "up"

    def _jump(self, host: str) -> str:
        config = self._config(host)
        return config.get("proxyjump") or config.get("proxycommand") or ""

    def _read_config(self, host: str) -> dict[str, str]:
        """A broken config is left for the login to report, in ssh's own words."""
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            lines = self._run(self.ssh(host, "-G"), _CONNECT_S).stdout.splitlines()
            return {name: value for name, _, value in (line.partition(" ") for line in lines)}
        return {}

    def _run(self, command: Sequence[str], seconds: float) -> subprocess.CompletedProcess[str]:
        quiet = subprocess.DEVNULL
        return subprocess.run(
            command,
            stdin=quiet,
            stdout=subprocess.PIPE,
            stderr=quiet,
            errors="replace",
            env=self.command_environment(),
            timeout=seconds,
            start_new_session=True,
        )
