"""A host other than the first: it calls the leader, and runs an agent for it until the run has ended."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from trainwire._agent.protocol.events import HostSignalled, Interrupt
from trainwire._agent.server import AgentServer
from trainwire._background import Notify, in_background
from trainwire._errors import ControllerError
from trainwire._hosts.joined.agent import JoinedAgent, OwnSetup
from trainwire._hosts.joined.messages import Begun, Data, FromLeader, Goodbye, Hello, Leaving, RunId, Welcome
from trainwire._hosts.joined.plain_agent import PlainAgent
from trainwire._link.channel import AgentLostError
from trainwire._link.connection import Connection, HandshakeError
from trainwire._net.explain.words import printable
from trainwire._net.names import LOOKUP_S, resolve
from trainwire._net.report import endpoint
from trainwire._run.config.hosts import DETACHED_VARIABLE, HostGroup

_CONNECT_S = 2.5
_SILENCE_S = 5.0
_REDIAL_S = 0.1
_FIRST_NOTICE_S = 3.0
_NOTICE_EVERY_S = 30.0
_TAKEN_S = 15.0  # by then, the host that had this seat would have been seen to be dead
_LAST_WORDS_S = 1.0


class Member:
    def __init__(
        self, group: HostGroup, hello: Hello, own: OwnSetup, notify: Notify, name_of: Callable[[RunId], str]
    ) -> None:
        self._group = group
        self._hello = hello
        self._own = own
        self._notify = notify
        self._name_of = name_of
        self._leader = f"host 0 at {endpoint(group.address, group.port)}"
        self._server: AgentServer | None = None
        self._connection: Connection | None = None
        self._number = 0  # of the connection
        self._is_closed = False
        self._was_missed = False
        self.has_joined = False

    def follow(self, first_wait_s: float, outage_s: float) -> Goodbye:
        """Returns how the run has ended."""
        while True:
            connection, answer = self._reach(outage_s if self.has_joined else first_wait_s)
            with contextlib.closing(connection):
                goodbye = answer if isinstance(answer, Goodbye) else self._serve(connection, answer)
                if goodbye:
                    self._end_agent()
                    self._send(Leaving())
                    return goodbye

    def hand_over(self, limit_s: float, number: int) -> None:
        """After a signal. The workers get it too, and host 0 ends them once they have saved."""
        in_background(self._send, Leaving())
        if not ((server := self._server) and (ranks := list(self._own.pids))):
            return
        server.tell([(rank, Interrupt() if number == signal.SIGINT else HostSignalled(number)) for rank in ranks])
        began, notice_at = time.monotonic(), _FIRST_NOTICE_S
        while self._own.pids and self._server is server:
            if (waited := time.monotonic() - began) >= limit_s:
                self._notify(f"warning: ending the workers here, which have had {limit_s:g} s (--shutdown-timeout)")
                return
            if waited >= notice_at:
                notice_at += _NOTICE_EVERY_S
                limit = f"for up to {limit_s - waited:.0f} s (--shutdown-timeout)"
                self._notify(f"waiting for the workers here to save, {limit}; a second signal ends them now")
            time.sleep(0.05)
        time.sleep(_LAST_WORDS_S)

    def close(self) -> None:
        self._is_closed = True
        self._end_agent()
        with contextlib.suppress(Exception):
            in_background(self._send, Leaving()).result(_LAST_WORDS_S)
        if self._connection:
            self._connection.cut()

    def _reach(self, limit_s: float) -> tuple[Connection, Welcome | Goodbye]:
        notice_at, taken_at = _FIRST_NOTICE_S, None
        began, setting = time.monotonic(), "--outage-timeout" if self.has_joined else "--placement-timeout"
        while not self._is_closed:
            try:
                connection, answer = self._call()
                if not (isinstance(answer, Goodbye) and answer.outcome == "taken"):
                    return connection, answer
                taken_at = taken_at or time.monotonic()
                if time.monotonic() - taken_at >= _TAKEN_S:
                    return connection, answer
                connection.close()
                problem = printable(answer.text).rstrip(".")
            except HandshakeError as error:
                raise ControllerError(f"Cannot join: {self._leader} {error}") from None
            except OSError as error:
                problem = _word(error)
                if isinstance(error, ConnectionRefusedError) and self.has_joined and DETACHED_VARIABLE in os.environ:
                    raise ControllerError("Host 0's command has ended.") from None
                if isinstance(error, ConnectionRefusedError) and self._server:
                    self._end_agent()
                    if not self._group.may_return:
                        raise ControllerError("Host 0's command has ended, and with it the run.") from None
                    self._notify("host 0's command has ended, so the workers here are ended too")
                    notice_at = 0
            waited = time.monotonic() - began
            again = " to come back" if self.has_joined else ""
            if waited >= limit_s:
                raise ControllerError(f"Waited {limit_s:g} s in vain for {self._leader}{again} ({setting}): {problem}.")
            if waited >= notice_at:
                notice_at, self._was_missed = waited + _NOTICE_EVERY_S, self.has_joined
                self._notify(f"waiting up to {limit_s - waited:.0f} s for {self._leader}{again} ({setting}): {problem}")
            time.sleep(min(1.0, _REDIAL_S + waited / 30))
        raise ControllerError("This host has left the run.")

    def _call(self) -> tuple[Connection, Welcome | Goodbye]:
        """One try at each of the leader's addresses."""
        address = self._group.address
        ips = resolve(address, LOOKUP_S)
        errors: list[OSError] = []
        for ip in ips or ():
            try:
                with contextlib.ExitStack() as opened:
                    connection = Connection.dial(ip, self._group.port, self._group.secret, _CONNECT_S)
                    opened.callback(connection.close)
                    connection.send(self._hello)
                    answer = connection.receive(Welcome | Goodbye)
                    opened.pop_all()
                    return connection, answer
            except HandshakeError:
                raise
            except OSError as error:
                errors.append(error)
        unknown = OSError(f"the name {address} does not resolve" if ips == () else f"the look-up of {address} stalls")
        raise min(errors, key=lambda error: isinstance(error, ConnectionRefusedError), default=unknown)

    def _serve(self, connection: Connection, welcome: Welcome) -> Goodbye | None:
        """Until the connection ends."""
        connection.admit(_SILENCE_S)
        if welcome.ticket != self._hello.ticket or not self._server:
            self._end_agent()
            self._server = (JoinedAgent if self._group.secret else PlainAgent).start(self._own, welcome.probe_secret)
            self._hello = replace(self._hello, ticket=welcome.ticket)
        if self._was_missed or not self.has_joined:
            self._notify(f"joined {self._leader}, as host {welcome.rank} of {self._group.size}")
        self._connection, self.has_joined, self._was_missed = connection, True, False
        self._number += 1
        channel, number = self._server.channel, self._number

        def send() -> None:
            with contextlib.suppress(OSError, AgentLostError):
                while True:
                    for piece in Data.pieces(channel.read(number)):
                        connection.send(piece)
            if not self._is_closed and self._server and self._server.channel is channel:
                connection.cut()

        threading.Thread(target=send, name="trainwire-link", daemon=True).start()
        with contextlib.suppress(OSError):
            while True:
                match message := connection.receive(FromLeader):
                    case Data(packet) if packet:
                        self._deliver(number, packet)
                    case Begun(run):
                        self._hello, self._own.run_name = replace(self._hello, run=run), self._name_of(run)
                    case Goodbye():
                        return message
        if channel.is_closed:
            self._end_agent()
        return None

    def _deliver(self, number: int, packet: bytes) -> None:
        if server := self._server:
            try:
                server.channel.write(number, packet)
            except (AgentLostError, ValueError, IndexError) as error:  # the last two: a packet that makes no sense
                server.channel.close()
                raise ConnectionError(error) from None

    def _send(self, message: Leaving) -> None:
        if self._connection:
            with contextlib.suppress(OSError):
                self._connection.send(message)

    def _end_agent(self) -> None:
        server, self._server, self._hello = self._server, None, replace(self._hello, ticket="")
        if server:
            server.stop()


def _word(error: OSError) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens there"
    if isinstance(error, TimeoutError):
        return "no answer, so the host is down or a firewall drops that port"
    return printable(error.strerror or str(error))
