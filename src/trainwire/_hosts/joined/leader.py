"""Rank 0's side of a rendezvous: it admits the others, at the start and whenever one comes back."""

from __future__ import annotations

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Generic

from trainwire._background import Notify, in_background
from trainwire._hosts.joined.calling import ADMISSION_S, FIRST_NOTICE_S, NOTICE_EVERY_S, call
from trainwire._hosts.joined.messages import AnyHello, Begun, Goodbye, Hello, RunId, Waiting, Welcome
from trainwire._hosts.joined.stream import H, MemberStream
from trainwire._hosts.launchers.job import ANY_RANK, Rendezvous, RendezvousError, failure
from trainwire._link.connection import Connection
from trainwire._link.listener import Listener
from trainwire._net.explain import codes
from trainwire._net.explain.words import listing, printable
from trainwire._net.probe.sockets import more_open_files, plain_ip

_MAX_WARNINGS = 5
_GOODBYE_S = 3.0
_REACH_OUT_EVERY_S = 0.5
_LINGER_S = 2.0  # after a disagreement, long enough for hosts that started together to hear of it too
_OWN_PORTS = "give each job a port of its own"


class Leader(Generic[H]):
    def __init__(self, rendezvous: Rendezvous, own: H, listener: socket.socket | None, notify: Notify) -> None:
        self.rendezvous = rendezvous
        self.own = own
        self.notify = notify
        self.probe_secret = secrets.token_bytes(32)
        self.members: dict[int, MemberStream[H]] = {}  # by rank
        self._lock = threading.Lock()
        self._changed = threading.Event()
        self._has_gathered = threading.Event()
        self._warnings: list[str] = []
        self._conflict: RendezvousError | None = None
        self._run: RunId | None = None
        self._goodbye: Goodbye | None = None
        self._held = contextlib.ExitStack()
        self._listener = None
        if listener:
            self._held.enter_context(more_open_files())
            self._listener = Listener(
                listener, rendezvous.secret, self._serve, warn=self._warn, admission_s=ADMISSION_S
            )
            self._held.callback(self._listener.close)

    @property
    def present(self) -> dict[int, MemberStream[H]]:
        return {rank: member for rank, member in sorted(dict(self.members).items()) if member.is_present}

    @property
    def earlier_run(self) -> RunId | None:
        """The one that the members were part of, if this leader has come back."""
        return next((member.hello.run for member in self.present.values() if member.hello.run), None)

    def gather(
        self, is_enough: Callable[[int], bool], last_call_s: float, check: Callable[[], None] = lambda: None
    ) -> dict[int, MemberStream[H]]:
        """Waits for all, or for a last call once so many members are enough. Raises RendezvousError, or as `check`."""
        rendezvous = self.rendezvous
        if self._listener and not rendezvous.may_return:  # otherwise a rival may be our own predecessor
            in_background(self._reach_out, 0, rendezvous.leader_hosts, rendezvous.port)
            for rank, task in enumerate(rendezvous.tasks[1:], 1):
                in_background(self._reach_out, rank, (task.host,), task.port)
        try:
            present = self._wait_for_members(is_enough, last_call_s, check)
        finally:
            with self._lock:
                self._has_gathered.set()
            if self._listener and not rendezvous.keeps_port:
                self._listener.close()
        while any(member.is_being_welcomed for member in list(self.members.values())):
            time.sleep(0.01)
        return present | self.present  # with any that came just as the last call ended

    def begin(self, run: RunId) -> None:
        self._run = run
        for member in list(self.members.values()):
            member.tell(Begun(run))

    def say_goodbye(self, goodbye: Goodbye) -> None:
        """Returns once the members have ended their workers and hung up, or are not worth waiting for."""
        self._goodbye, deadline = goodbye, time.monotonic() + _GOODBYE_S
        futures.wait([in_background(member.tell, goodbye) for member in list(self.members.values())], _GOODBYE_S)
        while time.monotonic() < deadline and not all(member.loss for member in list(self.members.values())):
            time.sleep(0.01)

    def close(self) -> None:
        self._has_gathered.set()
        self._held.close()
        for member in list(self.members.values()):
            member.end("has been let go.")

    def _wait_for_members(
        self, is_enough: Callable[[int], bool], last_call_s: float, check: Callable[[], None]
    ) -> dict[int, MemberStream[H]]:
        rendezvous, began = self.rendezvous, time.monotonic()
        notice_at, enough_at, seen = FIRST_NOTICE_S, None, -1
        while not self._conflict:
            check()
            self._changed.clear()
            present, waited = self.present, time.monotonic() - began
            if not (missing := [rank for rank in range(1, rendezvous.size) if rank not in present]):
                return present
            if len(present) != seen:
                seen, enough_at = len(present), waited if is_enough(len(present)) else None
            limit_s = min(rendezvous.timeout_s, rendezvous.timeout_s if enough_at is None else enough_at + last_call_s)
            if waited >= limit_s:
                if enough_at is None:
                    raise self._never_came(missing)
                return present
            if waited >= notice_at:
                advice = rendezvous.advice(missing) if notice_at == FIRST_NOTICE_S else []
                notice_at = waited + NOTICE_EVERY_S
                text = f"waiting up to {limit_s - waited:.0f} s more for {rendezvous.label(*missing)} to start"
                self.notify("\n  ".join([text, *advice]))
                for member in present.values():
                    member.tell(Waiting(text))
            self._changed.wait(0.05)
        self.say_goodbye(Goodbye("failed", finding=self._conflict.finding))
        time.sleep(_LINGER_S)
        raise self._conflict

    def _never_came(self, missing: list[int]) -> RendezvousError:
        rendezvous = self.rendezvous
        present = [f"{rendezvous.label(rank)} on {_name(one.hello, one.ip)}" for rank, one in self.present.items()]
        return failure(
            codes.HOST_MISSING,
            rendezvous.late(*missing),
            f"It was not started, was given another address or port, or cannot reach {rendezvous.place}.",
            *rendezvous.advice(missing),
            "If it was started, its own output says why it cannot connect.",
            tried=(f"present: {listing([f'{rendezvous.label(0)} on {self.own.name}', *present])}", *self._warnings),
        )

    def _reach_out(self, rank: int, hosts: Sequence[str], port: int) -> None:
        """Finds a member that cannot find us. Rank 0's own place should lead here, and not to a rival."""
        while not (self._has_gathered.wait(_REACH_OUT_EVERY_S) or self._conflict):
            if (member := self.members.get(rank)) and member.is_present:
                continue
            with contextlib.suppress(OSError), contextlib.closing(call(hosts, port, self.rendezvous.secret)) as called:
                called.send(self.own)
                answer = called.receive(AnyHello | Goodbye)
                if isinstance(answer, Hello):
                    self._admit(called, answer)
                elif answer.finding:
                    self._conflict = RendezvousError(answer.finding)

    def _serve(self, connection: Connection) -> None:
        self._admit(connection, connection.receive(AnyHello))

    def _admit(self, connection: Connection, hello: Hello) -> None:
        """Returns when the connection has ended."""
        caller = _name(hello, plain_ip(connection.addresses[1][0]))
        if hello.process == self.own.process:
            return
        if not isinstance(hello, type(self.own)) or hello.job != self.own.job:
            self._turn_away(connection, caller, self._another_job(hello))
        elif self._conflict:
            connection.send(Goodbye("failed", finding=self._conflict.finding))
        elif self._is_over and self._rank_of(hello) is None:
            return  # it has come for the next run on this port, or too late, and will call again
        elif objection := self._objection(hello, caller):
            self._object(connection, caller, objection)
        elif placed := self._place(hello, connection):
            rank, member = placed
            connection.send(Welcome(rank, member.ticket, self.probe_secret))
            member.serve(connection, self._news, self._changed.set)
        elif hello.rank != ANY_RANK and not self.rendezvous.may_return:
            self._object(connection, caller, self._both_claim(hello.rank, caller))
        else:  # it tries again, since it may be the successor of a host that has died
            taken = f"{self.rendezvous.label(hello.rank)} has" if hello.rank > 0 else f"all {hello.size} have"
            connection.send(Goodbye("taken", f"{taken} joined already. Give each host its own --node-rank."))

    @property
    def _is_over(self) -> bool:
        return self._goodbye is not None or (self._has_gathered.is_set() and not self.rendezvous.keeps_port)

    def _news(self) -> list[Begun | Goodbye]:
        """What a member may have missed while it was not connected."""
        return [message for message in (self._run and Begun(self._run), self._goodbye) if message]

    def _another_job(self, hello: Hello) -> RendezvousError:
        jobs = f" ({self.own.job or 'unnamed'}, not {hello.job or 'unnamed'})" if hello.job != self.own.job else ""
        headline = f"another job{jobs} meets at {self.rendezvous.place}"
        return failure(codes.HOSTS_DISAGREE, headline, "Two jobs use one port.", f"{_OWN_PORTS.capitalize()}.")

    def _objection(self, hello: Hello, caller: str) -> RendezvousError | None:
        own = self.own
        if hello.size != own.size or hello.rank >= own.size:
            return failure(
                codes.HOSTS_DISAGREE,
                f"{own.name} counts {own.size} members in the job, and {caller} counts {hello.size}",
                "They were given different sizes or lists, or they are two jobs that use one port.",
                f"Give every host the same; or {_OWN_PORTS}.",
            )
        if self._run and own.command and hello.command not in ("", own.command):
            return failure(
                codes.HOSTS_DISAGREE,
                f"{caller} runs another command than {own.name}",
                "So it is unclear whether they form one run.",
                "Pass --nnodes to form one run all the same, or --standalone for a run on each host.",
            )
        return self._both_claim(0, caller) if hello.rank == 0 else None

    def _both_claim(self, rank: int, caller: str) -> RendezvousError:
        holder = _name(self.members[rank].hello, self.members[rank].ip) if rank else self.own.name
        return failure(
            codes.HOSTS_DISAGREE,
            f"{holder} and {caller} both claim to be {self.rendezvous.label(rank)}",
            "They were given the same number, or they belong to two jobs that use one port.",
            f"Give each its own number, from 0; or {_OWN_PORTS}.",
        )

    def _object(self, connection: Connection, caller: str, objection: RendezvousError) -> None:
        """Where nobody starts a member again, the job can never be whole, so all are told at once."""
        if self.rendezvous.may_return or self._has_gathered.is_set():
            self._turn_away(connection, caller, objection)
        else:
            self._conflict = objection
            connection.send(Goodbye("failed", finding=objection.finding))

    def _turn_away(self, connection: Connection, caller: str, reason: RendezvousError) -> None:
        self._warn(f"{caller} is turned away: {reason.finding.headline}")
        connection.send(Goodbye("refused", finding=reason.finding))

    def _rank_of(self, hello: Hello) -> int | None:
        return next((rank for rank, one in dict(self.members).items() if one.hello.process == hello.process), None)

    def _place(self, hello: H, connection: Connection) -> tuple[int, MemberStream[H]] | None:
        """None where its rank, or every rank, is taken."""
        with self._lock:
            if (rank := self._rank_of(hello)) is None:
                if self._is_over:
                    raise ConnectionError("it has come too late")
                wanted = range(1, self.rendezvous.size) if hello.rank == ANY_RANK else [hello.rank]
                free = [rank for rank in wanted if not self._is_taken(rank)]
                rank = min(free, key=lambda rank: rank in self.members and not self.members[rank].loss, default=None)
            if rank is None:
                return None
            member = self.members.get(rank)
            if not member or member.loss or hello.ticket != member.ticket:
                if member:
                    member.end("was lost: its trainwire command has started anew.")
                member = self.members[rank] = MemberStream(hello, connection, self.rendezvous.keeps_port)
            connection.admit()
            return rank, member

    def _is_taken(self, rank: int) -> bool:
        member = self.members.get(rank)
        return member is not None and (member.is_up or member.is_being_welcomed)

    def _warn(self, text: str) -> None:
        text = printable(text)[:300]
        if text not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.append(text)
            self.notify(f"warning: {text}")


def _name(hello: Hello, ip: str) -> str:
    return printable(f"{hello.name} ({ip})")
