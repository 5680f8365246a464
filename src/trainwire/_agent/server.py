"""An agent's end of the protocol."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec
from msgspec.msgpack import encode

from trainwire._agent.protocol import requests
from trainwire._agent.protocol.events import Heard, Order
from trainwire._link.channel import Channel
from trainwire._run.storage.metrics import valid_text

_POLL_S = 0.25
_STOP_S = 10.0


class Agent(Protocol):
    def handle(self, request: requests.Request) -> object: ...

    def tell(self, orders: Sequence[tuple[int, Order]]) -> None: ...

    def forward_events(self, seconds: float) -> None: ...

    def stop(self) -> None: ...


class AgentServer:
    """One thread carries out calls in their order. Another forwards events for as long as they are acknowledged."""

    def __init__(self, make_agent: Callable[[Callable[[Heard], None]], Agent]) -> None:
        """`make_agent` is given the function that sends events."""
        self._inbox: queue.SimpleQueue[msgspec.Raw | None] = queue.SimpleQueue()
        self.channel = Channel(self._inbox.put)
        self._agent = make_agent(self._send_events)
        self._answerer = threading.Thread(target=self._answer, name="trainwire-agent", daemon=True)
        self._answerer.start()
        threading.Thread(target=self._forward_events, name="trainwire-events", daemon=True).start()

    def tell(self, orders: Sequence[tuple[int, Order]]) -> None:
        """For orders from this host itself, by rank."""
        self._agent.tell(orders)

    def stop(self) -> None:
        self.channel.close()
        self._inbox.put(None)
        self._answerer.join(_STOP_S)

    def _answer(self) -> None:
        try:
            while (data := self._inbox.get()) and not self.channel.is_closed:
                message = msgspec.msgpack.decode(data, type=requests.ToAgent)
                if isinstance(message, requests.Orders):
                    self._agent.tell(message.by_rank)
                else:
                    self.channel.send(self._reply_to(message))
        finally:
            self.channel.close()
            self._agent.stop()

    def _reply_to(self, call: requests.AgentCall) -> requests.Reply:
        try:
            return requests.Reply(call.number, msgspec.Raw(encode(self._agent.handle(call.request))))
        except Exception as error:
            return requests.Reply(call.number, msgspec.Raw(encode(None)), valid_text(str(error) or repr(error)))

    def _forward_events(self) -> None:
        try:
            while not self.channel.is_closed:
                if self.channel.wait_for_room(_POLL_S):
                    self._agent.forward_events(_POLL_S)
        finally:
            self.channel.close()

    def _send_events(self, heard: Heard) -> None:
        if heard:
            self.channel.send(requests.Events(msgspec.Raw(encode(heard))))
