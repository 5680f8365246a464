"""The side of every rank but 0: it finds the leader, and runs an agent for it until the run has ended."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from trainwire._agent.server import AgentServer
from trainwire._background import Notify, in_background
from trainwire._errors import ControllerError
from trainwire._hosts.joined.calling import (
    ADMISSION_S,
    FIRST_NOTICE_S,
    NOTICE_EVERY_S,
    call,
    describe,
    listen_for_calls,
)
from trainwire._hosts.joined.messages import (
    AnyHello,
    Begun,
    Data,
    FromLeader,
    Goodbye,
    Hello,
    Leaving,
    RunId,
    Waiting,
    Welcome,
)
from trainwire._hosts.launchers.job import AlreadyRunningError, LeaderIsHereError, Rendezvous, RendezvousError, failure
from trainwire._link.channel import AgentLostError
from trainwire._link.connection import Connection, GreetingError, HandshakeError
from trainwire._link.listener import Listener
from trainwire._net.explain import codes
from trainwire._net.explain.words import printable
from trainwire._net.probe.sockets import plain_ip
from trainwire._net.report import PortRange
from trainwire._run.config.hosts import DETACHED_VARIABLE

_SILENCE_S = 5.0
_SILENCE_WITHOUT_REDIAL_S = 180.0
_TAKEN_S = 15.0  # by then, the host that had this rank would have been seen to be dead
_LAST_WORDS_S = 1.0

_Reached = Future[Connection] | Connection | LeaderIsHereError


class Member:
    def __init__(
        self,
        rendezvous: Rendezvous,
        hello: Hello,
        start_agent: Callable[[bytes], AgentServer],
        notify: Notify,
        on_begun: Callable[[RunId], None] = lambda run: None,
    ) -> None:
        """`start_agent` is given the secret of the probes."""
        self.server: AgentServer | None = None
        self.has_joined = False
        self.may_be_leader = False  # behind NAT, a host learns that the rendezvous is its own only from who calls it
        self.ports: PortRange | None = None  # this host's range, for advice
        self._rendezvous = rendezvous
        self._hello = hello
        self._start_agent = start_agent
        self._notify = notify
        self._on_begun = on_begun
        self._leader = f"{rendezvous.label(0)} at {rendezvous.place}"
        self._connection: Connection | None = None
        self._number = 0  # of the connection
        self._closed = threading.Event()
        self._was_missed = False

    def follow(self, outage_s: float = 0.0) -> Goodbye:
        """Returns how the run has ended. Raises RendezvousError, or ControllerError where a leader does not return."""
        while True:
            connection, answer = self._reach(outage_s)
            with contextlib.closing(connection):
                if goodbye := answer if isinstance(answer, Goodbye) else self._serve(connection, answer):
                    self._end_agent()
                    self.say_leaving()
                    return goodbye
            if not self._rendezvous.keeps_port:
                raise failure(
                    codes.HOST_MISSING,
                    f"{self._leader} left before the network was measured",
                    "The connection to it has ended.",
                    "See that host's output, and start the job again.",
                )

    def outlast_silence(self) -> None:
        """Where the connection cannot be replaced, it must outlast any outage that the job does."""
        if self._connection:
            with contextlib.suppress(OSError):  # a leader that has no more to say has hung up already
                self._connection.admit()

    def say_leaving(self) -> None:
        if self._connection:
            with contextlib.suppress(OSError):
                self._connection.send(Leaving())

    def close(self) -> None:
        self._closed.set()
        self._end_agent()
        with contextlib.suppress(Exception):
            in_background(self.say_leaving).result(_LAST_WORDS_S)
        if self._connection:
            self._connection.cut()

    def _reach(self, outage_s: float) -> tuple[Connection, Welcome | Goodbye]:
        """This host introduces itself on one connection at a time, whichever end has dialled."""
        reached: queue.SimpleQueue[_Reached] = queue.SimpleQueue()
        began, notice_at, taken_at, pause_s = time.monotonic(), FIRST_NOTICE_S, None, 0.0
        dialling: Future[Connection] | None = None
        with contextlib.ExitStack() as held:
            self._take_calls(held, reached)
            while not self._closed.is_set():
                if not dialling:
                    dialling = in_background(self._dial, pause_s)
                    dialling.add_done_callback(reached.put)
                if (item := reached.get()) is dialling:
                    dialling = None
                try:
                    connection, answer = self._introduce(item)
                    is_taken = isinstance(answer, Goodbye) and answer.outcome == "taken"
                    taken_at = (taken_at or time.monotonic()) if is_taken else None
                    if taken_at is None or time.monotonic() - taken_at >= _TAKEN_S:
                        if dialling:
                            dialling.add_done_callback(_hang_up)
                        return connection, answer
                    connection.close()
                    problem: OSError = ConnectionError(printable(getattr(answer, "text", "")).rstrip("."))
                except HandshakeError as error:
                    raise self._mismatch(error) from None
                except OSError as error:
                    problem = error
                waited = time.monotonic() - began
                if isinstance(problem, ConnectionRefusedError) and self.has_joined and self._leader_has_ended():
                    notice_at = 0
                limit_s = outage_s if self.has_joined else self._rendezvous.timeout_s
                self._give_up_if_due(problem, waited, limit_s)
                if waited >= notice_at:
                    self._say_waiting(problem, limit_s - waited, is_first=notice_at == FIRST_NOTICE_S)
                    notice_at = waited + NOTICE_EVERY_S
                pause_s = min(0.01 + waited / 20, 0.5)
        raise ControllerError("This host has left the run.")

    def _take_calls(self, held: contextlib.ExitStack, reached: queue.SimpleQueue[_Reached]) -> None:
        """A listed task lets the leader dial in, for when the leader's name is wrong here."""
        rendezvous = self._rendezvous

        def answer(connection: Connection) -> None:
            if connection.receive(AnyHello).rank == 0:
                connection.admit(ADMISSION_S)
                reached.put(connection)
                self._closed.wait()
                return
            if self.may_be_leader:
                reached.put(LeaderIsHereError())
            connection.send(self._hello)

        def listen(port: int) -> None:
            listener = Listener(listen_for_calls(port), rendezvous.secret, answer, admission_s=ADMISSION_S)
            held.callback(listener.close)

        if rendezvous.tasks:
            listen(rendezvous.tasks[rendezvous.rank].port)
        elif self.may_be_leader:
            with contextlib.suppress(RendezvousError):  # another process of this host listens there
                listen(rendezvous.port)

    def _dial(self, pause_s: float) -> Connection:
        time.sleep(pause_s)
        return call(self._rendezvous.leader_hosts, self._rendezvous.port, self._rendezvous.secret)

    def _introduce(self, reached: _Reached) -> tuple[Connection, Welcome | Goodbye]:
        if isinstance(reached, LeaderIsHereError):
            raise reached
        connection = reached.result() if isinstance(reached, Future) else reached
        try:
            connection.send(replace(self._hello, sees_leader_as=plain_ip(connection.addresses[1][0])))
            answer = connection.receive(Welcome | Goodbye | AnyHello)
            if isinstance(answer, Hello):
                raise ConnectionError(f"a process answers there that is not {self._rendezvous.label(0)} either")
        except OSError as error:
            connection.close()
            raise ConnectionError(describe(error)) from None
        return connection, answer

    def _mismatch(self, error: HandshakeError) -> RendezvousError:
        what, _, fix = str(error).partition(". ")
        cause = "The hosts are set up differently, or another job uses that port."
        return failure(codes.HOSTS_DISAGREE, f"{self._leader} {what}", cause, fix, "Or give each job its own port.")

    def _leader_has_ended(self) -> bool:
        """Raises ControllerError unless it may come back. Says whether workers had to be ended."""
        if DETACHED_VARIABLE in os.environ:
            raise ControllerError("Host 0's command has ended.")
        if not self.server:
            return False
        self._end_agent()
        if not self._rendezvous.may_return:
            raise ControllerError("Host 0's command has ended, and with it the run.")
        self._notify("host 0's command has ended, so the workers here are ended too")
        return True

    def _give_up_if_due(self, problem: OSError, waited: float, limit_s: float) -> None:
        rendezvous = self._rendezvous
        is_launchers = isinstance(problem, GreetingError) and not rendezvous.keeps_port
        if rendezvous.enough and is_launchers and waited >= FIRST_NOTICE_S:
            raise AlreadyRunningError
        if waited >= limit_s and self.has_joined:
            text = f"Waited {limit_s:g} s in vain for {self._leader} to come back (--outage-timeout): {problem}."
            raise ControllerError(text)
        if waited >= limit_s:
            low, high = self.ports or (0, 0)
            ports = f"ports {low}-{high}" if low <= rendezvous.port <= high else f"port {rendezvous.port}"
            raise failure(
                codes.HOST_MISSING,
                rendezvous.late(0),
                "It was not started, or this host cannot reach it at that address and port.",
                *rendezvous.advice([0]),
                f"If it was started, give this host an address of it that works, and open TCP {ports}.",
                tried=(f"{rendezvous.place}: {problem}",),
            )

    def _say_waiting(self, problem: OSError, left_s: float, is_first: bool) -> None:
        self._was_missed = self.has_joined
        again = " to come back" if self.has_joined else ""
        advice = self._rendezvous.advice([0]) if is_first and not self.has_joined else []
        self._notify("\n  ".join([f"waiting up to {left_s:.0f} s more for {self._leader}{again} ({problem})", *advice]))

    def _serve(self, connection: Connection, welcome: Welcome) -> Goodbye | None:
        """Until the connection ends."""
        rendezvous = self._rendezvous
        connection.admit(_SILENCE_S if rendezvous.keeps_port else _SILENCE_WITHOUT_REDIAL_S)
        if welcome.ticket != self._hello.ticket or not self.server:
            self._end_agent()
            self.server = self._start_agent(welcome.probe_secret)
            self._hello = replace(self._hello, ticket=welcome.ticket)
        if rendezvous.keeps_port and (self._was_missed or not self.has_joined):
            self._notify(f"joined {self._leader}, as {rendezvous.label(welcome.rank)} of {rendezvous.size}")
        self._connection, self.has_joined, self._was_missed = connection, True, False
        self._number += 1
        channel, number = self.server.channel, self._number

        def send() -> None:
            with contextlib.suppress(OSError, AgentLostError):
                while True:
                    for piece in Data.pieces(channel.read(number)):
                        connection.send(piece)
            if not self._closed.is_set() and self.server and self.server.channel is channel:
                connection.cut()

        threading.Thread(target=send, name="trainwire-link", daemon=True).start()
        with contextlib.suppress(OSError):
            while True:
                match message := connection.receive(FromLeader):
                    case Data(packet) if packet:
                        self._deliver(number, packet)
                    case Waiting(text):
                        self._notify(printable(text))
                    case Begun(run):
                        self._hello = replace(self._hello, run=run)
                        self._on_begun(run)
                    case Goodbye():
                        return message
        if channel.is_closed:
            self._end_agent()
        return None

    def _deliver(self, number: int, packet: bytes) -> None:
        if server := self.server:
            try:
                server.channel.write(number, packet)
            except (AgentLostError, ValueError, IndexError) as error:  # the last two: a packet that makes no sense
                server.channel.close()
                raise ConnectionError(error) from None

    def _end_agent(self) -> None:
        server, self.server, self._hello = self.server, None, replace(self._hello, ticket="")
        if server:
            server.stop()


def _hang_up(dialled: Future[Connection]) -> None:
    if not dialled.exception():
        dialled.result().close()
