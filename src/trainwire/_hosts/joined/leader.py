"""Host 0's listener: it admits the other hosts, at the start and whenever one comes back."""

from __future__ import annotations

import secrets
import socket
import threading
import time
from concurrent import futures

from trainwire._background import Notify, in_background
from trainwire._hosts.joined.messages import Begun, Goodbye, Hello, RunId, Welcome
from trainwire._hosts.joined.seat import Seat
from trainwire._link.connection import Connection
from trainwire._link.listener import Listener
from trainwire._net.explain.words import printable
from trainwire._net.probe import sockets
from trainwire._run.config.hosts import HostGroup

_MAX_WARNINGS = 5
_GOODBYE_S = 3.0


class Leader:
    def __init__(self, group: HostGroup, own: Hello, listener: socket.socket | None, notify: Notify) -> None:
        self.group = group
        self.own = own
        self.notify = notify
        self.probe_secret = secrets.token_bytes(32)
        self.seats: dict[int, Seat] = {}  # by the host's rank
        self._lock = threading.Lock()
        self._warnings: set[str] = set()
        self._run: RunId | None = None
        self._goodbye: Goodbye | None = None
        self._listener = Listener(listener, group.secret, self._serve, warn=self._warn) if listener else None

    @property
    def present(self) -> dict[int, Seat]:
        seats = sorted(dict(self.seats).items())
        return {rank: seat for rank, seat in seats if seat.is_connected and not seat.is_leaving}

    @property
    def earlier_run(self) -> RunId | None:
        """The one that the members were part of, if this leader has come back."""
        return next((seat.hello.run for seat in self.present.values() if seat.hello.run), None)

    def begin(self, run: RunId) -> None:
        self._run = run
        for seat in list(self.seats.values()):
            seat.tell(Begun(run))

    def say_goodbye(self, goodbye: Goodbye) -> None:
        """Returns once the members have ended their workers and hung up, or are not worth waiting for."""
        self._goodbye, deadline = goodbye, time.monotonic() + _GOODBYE_S
        seats = list(self.seats.values())
        futures.wait([in_background(seat.tell, goodbye) for seat in seats], _GOODBYE_S)
        while time.monotonic() < deadline and not all(seat.loss for seat in list(self.seats.values())):
            time.sleep(0.01)

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        for seat in list(self.seats.values()):
            seat.end("has been let go.")

    def _serve(self, connection: Connection) -> None:
        (ip, port), (caller, _) = connection.addresses
        hello: Hello = connection.receive(Hello)
        if self._goodbye and self._rank_of(hello) is None:
            return  # it has come for the next run on this port, and will call again
        if refusal := self._refusal(hello):
            self._warn(f"{hello.facts.name} ({sockets.plain_ip(caller)}) is turned away: {refusal}")
            connection.send(Goodbye("refused", refusal))
        elif seated := self._seat(hello, (sockets.plain_ip(ip), port), connection):
            rank, seat = seated
            connection.send(Welcome(rank, seat.ticket, self.probe_secret))
            seat.serve(connection, self._news)

    def _news(self) -> list[Begun | Goodbye]:
        """What a member may have missed while it was not connected."""
        return [message for message in (self._run and Begun(self._run), self._goodbye) if message]

    def _refusal(self, hello: Hello) -> str:
        own = self.own
        if hello.job != own.job:
            return "it belongs to another job than host 0. Give each job its own --master-port."
        if self._run and own.command and hello.command not in ("", own.command):
            return (
                "it runs another command than host 0. Pass --nnodes to form one run all the same, or --standalone for "
                "a run on each host."
            )
        if hello.size != own.size:
            return f"it expects {hello.size} hosts, and host 0 expects {own.size}. Give all the same --nnodes."
        if hello.rank is not None and not 0 < hello.rank < own.size:
            return f"its --node-rank must be from 1 to {own.size - 1}."
        return ""

    def _rank_of(self, hello: Hello) -> int | None:
        return next((rank for rank, seat in dict(self.seats).items() if seat.hello.process == hello.process), None)

    def _seat(self, hello: Hello, reached_at: tuple[str, int], connection: Connection) -> tuple[int, Seat] | None:
        """None where the seat is taken. The caller tries again, since it may be the successor of a host that died."""
        with self._lock:
            rank = self._rank_of(hello)
            if rank is None:
                wishes = [hello.rank] if hello.rank else range(1, self.group.size)
                free = [rank for rank in wishes if rank not in self.seats or not self.seats[rank].is_up]
                rank = min(free, key=lambda rank: rank in self.seats and not self.seats[rank].loss, default=None)
            if rank is not None:
                seat = self.seats.get(rank)
                if not seat or seat.loss or hello.ticket != seat.ticket:
                    if seat:
                        seat.end("was lost: its `trainwire run` has started anew.")
                    seat = self.seats[rank] = Seat(hello, reached_at)
                connection.admit()
                return rank, seat
        taken = f"host {hello.rank} has" if hello.rank else f"all {self.group.size} hosts have"
        connection.send(Goodbye("taken", f"{taken} joined already. Give each host its own --node-rank."))
        return None

    def _warn(self, text: str) -> None:
        if text not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(text)
            self.notify(f"warning: {printable(text)[:300]}")
