"""One host's part in a survey: it listens, dials its peers, and passes the check's requests on."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import itertools
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from trainwire._net import messages
from trainwire._net.inventory import add_rdma, describe_host
from trainwire._net.probe import protocol, sockets
from trainwire._net.probe.sockets import BackgroundLoop, cancel
from trainwire._net.report import Host, Link, Outcome, PortRange, parse_ip
from trainwire._net.settings import read_settings

_CONNECTION_S = 30.0
_NEARBY_PORTS = 64
# After each spell of silence, whatever is unanswered is dialled afresh: TCP itself would wait a second.
_QUICK_SILENCES_S = (0.1, 0.15, 0.2)
# Together longer than the 3 s after which Linux reports that nobody answers ARP.
_PATIENT_SILENCES_S = (0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0)
_DIALS_PER_SILENCE = 32
_MAX_SILENCE_S = 1.0
_DIAL_DEADLINE_S = 30.0
_DIRECTIONS = (protocol.Order.DOWNLOAD, protocol.Order.UPLOAD)
_LOCAL_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)

# What silence means at each stage of a connection.
_STAGES = (Outcome.DROPPED, Outcome.WRONG_HOST, Outcome.LARGE_PACKETS_LOST)
_CHECK_POLL_S = 0.1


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


class CheckProcess:
    """A host's end of the check. PyTorch runs in a process of its own, which ends when its connection closes."""

    def __init__(self, start: Callable[[int], None]) -> None:
        """`start` starts that process, on the descriptor that it is given."""
        from multiprocessing.connection import Connection  # slow to import, and most jobs make no check

        ours, theirs = socket.socketpair()
        with theirs:
            start(theirs.fileno())
        self._connection = Connection(ours.detach())
        self._latest = messages.CheckProgress()

    def handle(self, request: messages.CheckRequest) -> messages.CheckProgress:
        """It returns soon, whatever the devices do."""
        try:
            if not isinstance(request, messages.PollCheck):
                with contextlib.suppress(ConnectionError):  # its last words are still to be read
                    self._connection.send(request)
            seconds = _CHECK_POLL_S
            while self._connection.poll(seconds):
                self._latest, seconds = self._connection.recv(), 0
        except (EOFError, OSError):
            self._latest = replace(self._latest, error=self._latest.error or "the process of the check has died")
        return self._latest

    def close(self) -> None:
        self._connection.close()


# Dials many addresses at once, and tells apart the ways in which they fail.


@dataclass
class _PortTrial:
    """One port of one address, over any number of attempts."""

    dial: messages.Dial
    port: int
    knock_only: bool
    stage: int = 0
    outcome: Outcome | None = None
    rtt_s: float | None = None
    peer: protocol.Identity | None = None


class Dialer:
    def __init__(self, host: Host, index: int, secret: bytes) -> None:
        self._host = host
        self._index = index
        self._secret = secret
        self._progress = asyncio.Event()
        self._slowest_connect_s = 0.0
        self._best_mbit: dict[tuple[int, str], dict[protocol.Order, float]] = {}

    async def dial_all(self, dials: Sequence[messages.Dial], patient: bool) -> list[Link]:
        groups = [
            [_PortTrial(dial, port, port not in dial.ports) for port in (*dial.ports, *dial.known_ports)]
            for dial in dials
        ]
        await self._run([trial for group in groups for trial in group], patient)
        return [self._link(group, patient) for group in groups]

    async def time_link(self, link: Link) -> Link:
        """The slower direction counts, each at its best so far: on a busy host, both are seldom undisturbed at once."""
        # Long enough for TCP to leave slow start.
        seconds = min(max(protocol.MIN_STREAM_S, 12 * (link.rtt_ms or 0) / 1000), protocol.MAX_STREAM_S)
        best = self._best_mbit.setdefault((link.target, link.ip), dict.fromkeys(_DIRECTIONS, 0.0))
        round_trips = [] if link.rtt_ms is None else [link.rtt_ms]
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            for order in sorted(best, key=best.__getitem__):
                if best[order] <= min(best.values()):  # the faster direction would change nothing
                    mbit, rtt_s = await asyncio.wait_for(self._stream(link, order, seconds), 2 * seconds + 2)
                    best[order] = max(best[order], mbit)
                    round_trips.append(round(rtt_s * 1000, 3))
        # The first round trip may have waited for ARP, or in a queue.
        return replace(link, mbit=round(min(best.values()), 1), rtt_ms=min(round_trips, default=None))

    async def _stream(self, link: Link, order: protocol.Order, seconds: float) -> tuple[float, float]:
        """Its speed, and the round trip before it."""
        with sockets.new_socket(link.ip) as sock:
            started = time.monotonic()
            await sockets.connect(sock, link.via or link.ip, link.port)
            rtt_s = sockets.kernel_rtt_s(sock) or time.monotonic() - started
            peer = await protocol.greet(sock, self._secret)
            return await protocol.stream(sock, self._secret, peer, order, seconds), rtt_s

    async def _run(self, trials: list[_PortTrial], patient: bool) -> None:
        deadline = time.monotonic() + _DIAL_DEADLINE_S
        # Many dials keep the peers busy too, and redialling a busy peer only slows it.
        stretch = max(1.0, len(trials) / _DIALS_PER_SILENCE)
        attempts: list[asyncio.Task[None]] = []
        try:
            for silence in _PATIENT_SILENCES_S if patient else _QUICK_SILENCES_S:
                attempts += [asyncio.ensure_future(self._attempt(trial)) for trial in trials if trial.outcome is None]
                while any(trial.outcome is None for trial in trials) and time.monotonic() < deadline:
                    if not await self._hears_within(max(silence * stretch, 3 * self._slowest_connect_s)):
                        break
        finally:
            await cancel(attempts)
        for attempt in attempts:
            if not attempt.cancelled():
                attempt.result()

    async def _hears_within(self, seconds: float) -> bool:
        self._progress.clear()
        try:
            await asyncio.wait_for(self._progress.wait(), min(seconds, _MAX_SILENCE_S))
        except asyncio.TimeoutError:
            return False
        return True

    async def _attempt(self, trial: _PortTrial) -> None:
        connected = False
        try:
            with sockets.new_socket(trial.dial.ip) as sock:
                started = time.monotonic()
                await sockets.connect(sock, trial.dial.dialled, trial.port)
                connected = True
                if trial.stage == 0:
                    elapsed = time.monotonic() - started
                    trial.rtt_s = sockets.kernel_rtt_s(sock) or elapsed
                    self._slowest_connect_s = max(self._slowest_connect_s, elapsed)
                if not trial.knock_only:
                    self._advance(trial, 1)
                    trial.peer = await protocol.greet(sock, self._secret)
                    if trial.peer.index != trial.dial.target:
                        raise protocol.StrangerError
                    self._advance(trial, 2)
                    await protocol.echo_full_packet(sock, self._secret, trial.peer)
            self._settle(trial, Outcome.OK)
        except protocol.StrangerError:
            self._settle(trial, Outcome.WRONG_HOST)
        except OSError as error:
            if error.errno in _LOCAL_ERRORS:
                raise
            if not connected:  # a connection that broke midway is worth another attempt
                self._settle(trial, _refusal(error, trial.dial.dialled))

    def _advance(self, trial: _PortTrial, stage: int) -> None:
        if stage > trial.stage:
            trial.stage = stage
            self._progress.set()

    def _settle(self, trial: _PortTrial, outcome: Outcome) -> None:
        if trial.outcome is None or outcome is Outcome.OK:
            trial.outcome = outcome
            self._progress.set()

    def _link(self, trials: list[_PortTrial], patient: bool) -> Link:
        worst = next((t for t in trials if not t.knock_only and t.outcome is not Outcome.OK), trials[0])
        outcome = worst.outcome or (_STAGES[worst.stage] if patient else Outcome.ABANDONED)
        # A refusal proves that packets pass, but only beside a port on which they vanish.
        passing = {Outcome.DROPPED: (Outcome.OK, Outcome.REFUSED), Outcome.REFUSED: (Outcome.OK,)}.get(outcome, ())
        dial, peer = worst.dial, worst.peer
        source_ip = sockets.route_source(dial.dialled)
        source = self._host.address(source_ip)
        return Link(
            source=self._index,
            target=dial.target,
            ip=peer.reached_at if peer and dial.via and outcome is Outcome.OK else dial.ip,
            port=worst.port,
            outcome=outcome,
            source_ip=source_ip,
            interface=source.interface if source else "",
            routed=source is None or parse_ip(dial.dialled) not in source.subnet,
            rtt_ms=None if worst.rtt_s is None else round(worst.rtt_s * 1000, 3),
            seen_as=peer.sees_caller_as if peer and peer.sees_caller_as != source_ip else "",
            answered_by=peer.index if peer and peer.index != dial.target else None,
            open_port=next((trial.port for trial in trials if trial.outcome in passing), None),
            via=dial.via,
        )


def _refusal(error: OSError, ip: str) -> Outcome:
    if error.errno in (errno.ECONNREFUSED, errno.ECONNRESET, errno.EACCES, errno.EPERM):
        return Outcome.REFUSED
    # A firewall's "prohibited" reads as "no route to host", though the host is plainly there.
    if error.errno == errno.EHOSTUNREACH and sockets.answers_arp(ip):
        return Outcome.REFUSED
    return Outcome.DROPPED if error.errno == errno.ETIMEDOUT else Outcome.NO_ROUTE
