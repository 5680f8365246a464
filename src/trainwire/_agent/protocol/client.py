"""The supervisor's end of the protocol, for one agent."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import msgspec

from trainwire._agent.protocol import requests
from trainwire._agent.protocol.events import Event, Heard, Order
from trainwire._link.channel import AgentLostError, Channel, Stream

_REDIAL_S = 0.25
_IDLE_S = 5.0
_decode = msgspec.msgpack.Decoder(requests.FromAgent).decode
_decode_events = msgspec.msgpack.Decoder(Heard).decode


class AgentClient:
    """A thread for each direction moves the bytes, and makes a new connection whenever one breaks."""

    def __init__(self, stream: Stream, wake: Callable[[], None] = lambda: None, limit_bytes: int | None = None) -> None:
        """An agent that is not trusted gets `limit_bytes`: see `Channel`."""
        self.packets = 0  # it rises for as long as the agent is heard
        self.is_disconnected = False  # a connection has broken, and nothing has come over a new one
        self.loss = ""  # see AgentLostError
        self.wake = wake
        self._events: deque[msgspec.Raw] = deque()
        self._calls: dict[int, Future[requests.Reply]] = {}
        self._numbers = itertools.count()
        self._connection = 0
        self._is_wary = limit_bytes is not None
        self._channel = Channel(self._receive, is_busy=lambda: len(self._events) > 1, limit_bytes=limit_bytes)

        def upstream(connection: int) -> None:
            stream.write(connection, self._channel.read(connection, _IDLE_S))

        def downstream(connection: int) -> None:
            self._channel.write(connection, stream.read(connection))
            self.is_disconnected = False
            self.packets += 1

        for move in (upstream, downstream):
            threading.Thread(target=self._keep_moving, args=(move,), name="trainwire-link", daemon=True).start()

    def call(self, request: requests.Request) -> Future[requests.Reply]:
        """Calls are carried out in their order, each once. A lost agent's stay open."""
        number = next(self._numbers)
        reply = self._calls[number] = Future()
        self._channel.send(requests.AgentCall(number, request))
        return reply

    def tell(self, orders: Sequence[tuple[int, Order]]) -> None:
        self._channel.send(requests.Orders(list(orders)))

    def take_events(self) -> Heard:
        try:
            heard = [event for _ in range(len(self._events)) for event in _decode_events(self._events.popleft())]
            return [(rank, self.check_event(rank, event)) for rank, event in heard] if self._is_wary else heard
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            self.loss = self.loss or f"was lost: it has sent what no agent would ({error})."
            self.close()
            return []

    def check_event(self, rank: int | None, event: Event) -> Event:
        """Only for an agent that is not trusted. Raises ValueError."""
        return event

    def close(self) -> None:
        self._channel.close()

    def _receive(self, data: msgspec.Raw) -> None:
        message = _decode(data)
        if isinstance(message, requests.Events):
            self._events.append(message.by_rank)
        else:
            self._calls.pop(message.number).set_result(message)
        self.wake()

    def _keep_moving(self, move: Callable[[int], None]) -> None:
        while not self._channel.is_closed:
            connection = self._connection
            try:
                move(connection)
            except ConnectionError:
                self._connection = max(self._connection, connection + 1)
                self.is_disconnected = True
                time.sleep(_REDIAL_S)
            except Exception as error:
                self.loss = self.loss or (str(error) if isinstance(error, AgentLostError) else f"was lost: {error!r}")
                self.close()
                self.wake()
