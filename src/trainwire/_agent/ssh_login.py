"""One login from this host to a peer, which forwards ports on request. The system's ssh does the work."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from trainwire._agent.last_errors import LastErrors
from trainwire._net.explain.words import printable

_CONNECT_S = 5
_LOGIN_S = 20
_FORWARD_S = 10
_MARK = b"trainwire-tunnel"
# Nobody writes to the standard input. It closes when the agent dies, and ssh would then still wait for its connections.
_END_WITH_AGENT = 'exec 3<&0; { read _ <&3; kill -KILL 0; } >/dev/null 2>&1 & exec "$@"'
# A command and not -N, with which sshd leaves Nagle's algorithm on and holds small messages back.
_REMOTE_COMMAND = f"uname -n; echo {_MARK.decode()}; cat"
# Host keys are checked as the user's config says. The forwards that it lists for their own logins are left out.
_OPTIONS = (
    *("-T", "-a", "-x", "-oBatchMode=yes", "-oRemoteCommand=none", f"-oConnectTimeout={_CONNECT_S}", "-oLogLevel=INFO"),
    *("-oControlMaster=yes", "-oControlPersist=no", "-oClearAllForwardings=yes", "-oCompression=no"),
)


class TunnelError(OSError):
    """The text is the reason, in ssh's own words where it gave any."""


class SshLogin:
    def __init__(self, destination: Sequence[str], host_name: str, control: Path) -> None:
        """Returns once logged in to the host that calls itself `host_name`. `control` must be in a private folder."""
        self._control = str(control).replace("%", "%%")
        self._ports: dict[int, int] = {}
        control.unlink(missing_ok=True)
        command = ["ssh", *_OPTIONS, "-S", self._control, *destination, _REMOTE_COMMAND]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            ["sh", "-c", _END_WITH_AGENT, "sh", *command],
            bufsize=0,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},  # BatchMode does not reach the ssh to a jump host
            start_new_session=True,
        )
        assert self._process.stderr
        self._errors = LastErrors(self._process.stderr, 3)
        try:
            if not self._read_greeting().endswith(host_name.encode()):
                raise TunnelError(f"that leads to another host than {host_name}.")
        except BaseException:
            self.close()
            raise
        self._errors.lines.clear()  # a banner explains no later failure

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def last_words(self) -> str:
        if self.is_open:
            return " ".join(self._errors.lines)
        if self._process.returncode < 0:
            return f"ssh was killed by signal {-self._process.returncode}."
        return self._errors.reason_for_end(" ")

    def forward(self, ip: str, port: int) -> int:
        """The port of the loopback address `ip` here that leads to `port` of the same address there."""
        if port not in self._ports:
            with socket.create_server((ip, 0)) as free:
                near = free.getsockname()[1]
            command = ["ssh", "-F", os.devnull, "-S", self._control, "-O", "forward", "-L", f"{ip}:{near}:{ip}:{port}"]
            try:
                done = subprocess.run([*command, "peer"], input=b"", capture_output=True, timeout=_FORWARD_S)
            except subprocess.TimeoutExpired:
                raise TunnelError(f"ssh has not answered for {_FORWARD_S} s.") from None
            if done.returncode:
                raise TunnelError(printable(" ".join(done.stderr.decode(errors="replace").split())))
            self._ports[port] = near
        return self._ports[port]

    def close(self) -> None:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.close()
        if self.is_open:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with the ssh to its jump host
        self._process.wait()
        self._process.stdout.close()

    def _read_greeting(self) -> bytes:
        """What the shell's start-up files print, and then the host's name."""
        assert self._process.stdout
        heard, deadline = b"", time.monotonic() + _LOGIN_S
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            while _MARK not in heard:
                if time.monotonic() > deadline or not selector.select(deadline - time.monotonic()):
                    raise TunnelError(" ".join([f"no login within {_LOGIN_S} s.", *self._errors.lines]))
                if not (data := self._process.stdout.read(1 << 16)):
                    raise TunnelError(self._errors.reason_for_end(" "))
                heard = heard[-1024:] + data
        return heard.partition(_MARK)[0].rstrip()
