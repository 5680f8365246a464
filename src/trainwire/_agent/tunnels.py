"""A host's tunnels to its peers. The port library asks here before each connection to one of them."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import struct
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainwire._agent.ssh_login import SshLogin, TunnelError
from trainwire._background import in_background
from trainwire._ports import tunnel_socket_name
from trainwire._protocol.tunnels import Forwarded, Peer, TunnelState

_QUESTION = struct.Struct("!4sH")  # as in confine.c
_ANSWER = struct.Struct("!H")
_CREDENTIALS = struct.Struct("iII")
_LOGINS_AT_ONCE = 4  # every host logs in to every other, and sshd begins to drop logins when 10 are under way


class Tunnels:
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
