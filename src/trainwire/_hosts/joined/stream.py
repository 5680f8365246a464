"""The leader's line to one member's agent, which outlasts the connections that carry it."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import msgspec

from trainwire._hosts.joined.messages import Data, FromMember, Hello, Leaving
from trainwire._link.channel import HEARTBEAT_S, AgentLostError
from trainwire._link.connection import Connection
from trainwire._net.probe.sockets import plain_ip

_REDIAL_S = 5.0  # a member whose connection was closed calls again at once, if it lives
_FRESH_S = 2.0
_QUEUED_BYTES = 1 << 20
H = TypeVar("H", bound=Hello)


class _Inbound:
    """A member's connection, and what has come over it that the supervisor has yet to read."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.is_open = True
        self._changed = threading.Condition()
        self._packets: deque[bytes] = deque()
        self._bytes = 0

    def put(self, packet: bytes) -> None:
        """Waits for room, and so holds the member back."""
        with self._changed:
            self._changed.wait_for(lambda: self._bytes < _QUEUED_BYTES or not self.is_open)
            if not self.is_open:
                raise ConnectionError("the connection has ended")
            self._packets.append(packet)
            self._bytes += len(packet)
            self._changed.notify_all()

    def take(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._packets or not self.is_open)
            if not self._packets:
                raise ConnectionError("the connection has ended")
            self._bytes -= len(packet := self._packets.popleft())
            self._changed.notify_all()
            return packet

    def cut(self) -> None:
        with self._changed:
            self.is_open = False
            self._changed.notify_all()
        self.connection.cut()


class MemberStream(Generic[H]):
    """A `Stream`. Each of its `connection` numbers stands for one connection, so both ends start afresh together."""

    def __init__(self, hello: H, connection: Connection, may_redial: bool) -> None:
        (ip, port), (caller, _) = connection.addresses
        self.hello = hello
        self.ip = plain_ip(caller)
        self.reached_at = (plain_ip(ip), port)  # the leader's address, as this member has dialled it
        self.ticket = secrets.token_hex(8)
        self.is_in_use = False
        self.is_leaving = False
        self._may_redial = may_redial
        self._changed = threading.Condition()
        self._latest: _Inbound | None = None
        self._numbered: tuple[int, _Inbound | None] = (-1, None)
        self._heard_at = time.monotonic()
        self._hung_up_at: float | None = None
        self._loss = ""

    @property
    def loss(self) -> str:
        """Why its agent is gone for certain; see AgentLostError."""
        hung_up_at = self._hung_up_at
        may_be_back = self._may_redial and not self.is_leaving
        if hung_up_at is not None and (not may_be_back or time.monotonic() - hung_up_at >= _REDIAL_S):
            self._loss = self._loss or "was lost: its trainwire command has ended."
        return self._loss

    @property
    def is_connected(self) -> bool:
        return bool(self._latest and self._latest.is_open and not self.loss)

    @property
    def is_present(self) -> bool:
        return self.is_connected and not self.is_leaving

    @property
    def is_up(self) -> bool:
        if not (self._latest and self.is_connected):
            return False
        return time.monotonic() - self._heard_at < _FRESH_S or self._latest.connection.is_acknowledged(_FRESH_S)

    @property
    def is_being_welcomed(self) -> bool:
        return not self._latest and time.monotonic() - self._heard_at < _FRESH_S

    def serve(
        self, connection: Connection, news: Callable[[], Iterable[msgspec.Struct]], on_change: Callable[[], None]
    ) -> None:
        """Returns when this connection has ended."""
        own = _Inbound(connection)
        with self._changed:
            self._cut()
            self._latest, self._hung_up_at, self._heard_at = own, None, time.monotonic()
            self._changed.notify_all()
        on_change()
        if self._may_redial:  # otherwise its silence tells the member nothing that it could act on
            threading.Thread(target=self._beat, args=(own,), name="trainwire-heartbeat", daemon=True).start()
        try:
            for missed in news():
                connection.send(missed)
            while not self._loss:
                message = connection.receive(FromMember)
                self._heard_at = time.monotonic()
                if isinstance(message, Leaving):
                    self.is_leaving = True
                elif self.is_in_use and message.packet:  # an agent that has been asked nothing sends only heartbeats
                    own.put(message.packet)
        except OSError as error:
            with self._changed:
                if own is self._latest and (isinstance(error, ConnectionError) or not self._may_redial):
                    self._hung_up_at = time.monotonic()
        finally:
            own.cut()

    def tell(self, message: msgspec.Struct) -> None:
        """If the member is connected."""
        if self._latest and self._latest.is_open:
            with contextlib.suppress(OSError):
                self._latest.connection.send(message)

    def end(self, loss: str) -> None:
        with self._changed:
            self._loss = self._loss or loss
            self._cut()
            self._changed.notify_all()

    def read(self, connection: int) -> bytes:
        return self._use(connection).take()

    def write(self, connection: int, data: bytes) -> None:
        used = self._use(connection).connection
        try:
            for piece in Data.pieces(data):
                used.send(piece)
        except OSError as error:
            used.cut()
            raise ConnectionError(error) from None

    def _use(self, number: int) -> _Inbound:
        with self._changed:
            while not self.loss:
                latest, (known, used) = self._latest, self._numbered
                if number < known:
                    raise ConnectionError("a newer connection has taken over")
                if number == known and used:
                    return used
                if latest and latest.is_open and latest is not used:
                    self._numbered = (number, latest)
                    return latest
                self._changed.wait(HEARTBEAT_S)
        raise AgentLostError(self.loss)

    def _cut(self) -> None:
        if self._latest:
            self._latest.cut()

    def _beat(self, inbound: _Inbound) -> None:
        with contextlib.suppress(OSError):
            while inbound.is_open:
                inbound.connection.send(Data(b""))
                time.sleep(HEARTBEAT_S)
