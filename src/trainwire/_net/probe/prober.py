"""One host's part in a survey."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from trainwire._net import messages
from trainwire._net.inventory import add_rdma, describe_host
from trainwire._net.probe import protocol, sockets
from trainwire._net.probe.dialer import Dialer
from trainwire._net.probe.sockets import BackgroundLoop
from trainwire._net.report import Host, PortRange
from trainwire._net.settings import read_settings

if TYPE_CHECKING:
    from trainwire._net.check.process import CheckProcess

_CONNECTION_S = 30.0
_NEARBY_PORTS = 64


class Prober:
    """Answers a survey's requests. It listens only between `Listen` and `StopListening` or `close`."""

    def __init__(
        self,
        secret: bytes,
        environ: Mapping[str, str] = os.environ,
        start_check: Callable[[Mapping[str, str], int], None] | None = None,
    ) -> None:
        """Only with `start_check` may its leader have it run the check, which takes the host's devices."""
        self.fork_check: Callable[[int], None] | None = None  # a quicker start than a new Python's
        self._start_check = start_check
        self._check: CheckProcess | None = None
        self._secret = secret
        self._environ = environ
        self._host = Host("", ())
        self._session: _ProbeSession | None = None

    def handle(self, request: messages.Request) -> messages.Reply:
        match request:
            case messages.Describe():
                environ = {**request.variables, **{name: value for name, value in self._environ.items() if value}}
                self._host = add_rdma(describe_host(read_settings(environ, request.given)), environ)
                return messages.Described(self._host)
            case messages.Listen():
                self.close()
                self._session = _ProbeSession(self._host, request.index, self._secret)
                return self._session.loop.run(self._session.listen(request))
            case messages.DialAll() if self._session:
                links = self._session.loop.run(self._session.dialer.dial_all(request.dials, request.patient))
                return messages.MeasuredSpeeds(tuple(links))
            case messages.TimeLink() if self._session:
                return messages.MeasuredSpeeds((self._session.loop.run(self._session.dialer.time_link(request.link)),))
            case messages.StopListening():
                self.close()
                return messages.Listening((), ())
            case messages.FindPorts():
                reserved = sockets.reserve_ports(request.count, request.within)
                with contextlib.ExitStack() as held:
                    return messages.FoundPorts(tuple(held.enter_context(sock).getsockname()[1] for sock in reserved))
            case messages.ReadFirewall():
                from trainwire._net.checkup import read_firewall

                return messages.FirewallRead(read_firewall())
            case messages.CheckUp():
                from trainwire._net.checkup import check_up

                return messages.CheckedUp(check_up(request, self._host, self._environ))
            case messages.StartCheck() if self._start_check:
                from trainwire._net.check.process import CheckProcess

                self.close()
                self._check = CheckProcess(self.fork_check or functools.partial(self._start_check, self._environ))
                return self._check.handle(request)
            case messages.JoinGroup() | messages.PollCheck() | messages.LeaveGroup() if self._check:
                return self._check.handle(request)
        raise ConnectionError(f"{type(request).__name__} came out of turn")

    def close(self) -> None:
        if self._check:
            self._check.close()
            self._check = None
        if self._session:
            self._session.loop.close()
            self._session = None


class _ProbeSession:
    def __init__(self, host: Host, index: int, secret: bytes) -> None:
        self.loop = BackgroundLoop()
        self._range = host.settings.ports
        self.dialer = Dialer(host, index, secret)
        self._acceptor = sockets.Acceptor(
            lambda sock, trust: protocol.answer(sock, secret, index, trust), _CONNECTION_S
        )

    async def listen(self, request: messages.Listen) -> messages.Listening:
        usable, ports = [ip for ip in request.ips if sockets.can_bind(ip)], []
        for wish in request.ports if usable else ():
            listeners = _listen_near(usable, wish, self._range, request.spared)
            ports += [listener.getsockname()[1] for listener in listeners[:1]]
            for listener in listeners:
                self._acceptor.add(listener)
        return messages.Listening(tuple(usable), tuple(ports))


def _listen_near(
    ips: Sequence[str], wish: int, within: PortRange | None, spared: Sequence[int] | None
) -> list[socket.socket]:
    """One port number on each address. Never the wildcard: a setting that confines the job confines this."""
    low, high = within if within and within[0] <= wish <= within[1] else (wish - _NEARBY_PORTS, wish + _NEARBY_PORTS)
    nearby = itertools.chain.from_iterable((wish + step, wish - step - 1) for step in range(high - low + 1))
    for port in (port for port in nearby if max(low, 1024) <= port <= min(high, 0xFFFF)):
        if spared is not None and (port in spared or not sockets.is_unclaimed(port)):
            continue
        with contextlib.ExitStack() as opened:
            try:
                listeners = [opened.enter_context(sockets.listen(ip, port)) for ip in ips]
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                continue
            opened.pop_all()
            return listeners
    return []
