"""A host's tunnels to its peers. The port library asks here before each connection to one of them."""

from __future__ import annotations

import contextlib
import os
import selectors
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainwire._agent.output import LastErrors
from trainwire._agent.protocol.requests import Forwarded, Peer, TunnelState
from trainwire._background import in_background
from trainwire._net.explain.words import printable
from trainwire._net.ports import tunnel_socket_name

_QUESTION = struct.Struct("!4sH")  # as in confine.c
_ANSWER = struct.Struct("!H")
_CREDENTIALS = struct.Struct("iII")
_LOGINS_AT_ONCE = 4  # every host logs in to every other, and sshd begins to drop logins when 10 are under way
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


class HostTunnels:
    def __init__(self, own_ip: str, peers: Sequence[Peer]) -> None:
        """It logs in to a peer when a port is first asked for, and again if that login has ended."""
        self._listener = socket.create_server("\0" + tunnel_socket_name(own_ip), family=socket.AF_UNIX, backlog=1024)
        self._folder = Path(tempfile.mkdtemp(prefix="trainwire-"))
        self._tunnels = {peer.ip: _Tunnel(peer, self._folder / str(number)) for number, peer in enumerate(peers)}
        in_background(self._serve)

    def forward_all(self, ports: Mapping[str, int]) -> dict[str, Forwarded]:
        """Both are by the peer's address."""
        with ThreadPoolExecutor(_LOGINS_AT_ONCE) as pool:
            return dict(zip(ports, pool.map(lambda ip: self._tunnels[ip].forward(ports[ip]), ports), strict=True))

    def take_states(self) -> dict[str, TunnelState]:
        return {ip: tunnel.take_state() for ip, tunnel in self._tunnels.items()}

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)  # which wakes accept()
        self._listener.close()
        for tunnel in self._tunnels.values():
            tunnel.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _serve(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                in_background(self._answer, self._listener.accept()[0])

    def _answer(self, caller: socket.socket) -> None:
        """Only for this user. Any other answer is a closed connection, which the library takes for a refusal."""
        with caller:
            _, user, _ = _CREDENTIALS.unpack(
                caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            )
            if user != os.geteuid():
                return
            ip, port = _QUESTION.unpack(caller.recv(_QUESTION.size, socket.MSG_WAITALL))
            if near := self._tunnels[socket.inet_ntoa(ip)].forward(port).port:
                caller.sendall(_ANSWER.pack(near))


class _Tunnel:
    def __init__(self, peer: Peer, control: Path) -> None:
        self._peer = peer
        self._control = control
        self._login: SshLogin | None = None
        self._death = ""
        self._is_closed = False
        self._lock = threading.Lock()

    def forward(self, port: int) -> Forwarded:
        with self._lock:
            if self._login and not self._login.is_open:
                self._death = self._login.last_words()
                self._login.close()
                self._login = None
            try:
                self._login = self._login or self._log_in()
                return Forwarded(self._login.forward(self._peer.ip, port))
            except OSError as error:
                return Forwarded(0, str(error))

    def take_state(self) -> TunnelState:
        with self._lock:
            death, self._death = self._death, ""
            return TunnelState(death, self._login.last_words() if self._login else "")

    def close(self) -> None:
        self._is_closed = True
        with self._lock:
            if self._login:
                self._login.close()
                self._login = None

    def _log_in(self) -> SshLogin:
        reasons = []
        for destination in self._peer.destinations:
            if self._is_closed:
                break
            try:
                return SshLogin(destination, self._peer.name, self._control)
            except TunnelError as error:
                reasons.append(f"ssh {' '.join(word for word in destination if word != '--')}: {error}")
        raise TunnelError("\n".join(reasons))


# One login from this host to a peer, which forwards ports on request. The system's ssh does the work.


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
