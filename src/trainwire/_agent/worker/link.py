"""A worker's line to the driver, through its agent."""

from __future__ import annotations

import itertools
import os
import queue
import select
import signal
import struct
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

import msgspec

from trainwire._agent.protocol import events
from trainwire._agent.protocol.events import Message, Reported
from trainwire._agent.worker.threads import Latch, start_thread
from trainwire._link.channel import Receiver

_HEADER = struct.Struct("!IQH?")  # the sender's process id, its number for the message, the size, whether more follow
_ROOM = select.PIPE_BUF - _HEADER.size


def signal_main_thread(number: int) -> None:
    """Only there does a signal cut a sleep short."""
    signal.pthread_kill(threading.main_thread().ident or 0, number)


class AgentPipe:
    """The driver ends any wait here: it answers, or the worker dies with it. A signal handler may use it."""

    def __init__(self, messages_fd: int, orders_fd: int) -> None:
        self.released = Latch()
        self.is_leaving = False  # its host may be going, and with it the line over which it would be released
        self.waits_in = ""  # the public call in which this worker waits for its peers
        self.hold_state: Callable[[bool], None] | None = None
        self._writer = PacketWriter(messages_fd)
        self._orders_fd = orders_fd
        self._pid = os.getpid()
        self._numbers = itertools.count()
        self._open: dict[int, queue.SimpleQueue[events.Answered]] = {}

    @property
    def bytes_sent(self) -> int:
        return self._writer.bytes_written

    def send(self, message: events.Message) -> None:
        self._writer.write(message)
        if self.is_leaving and isinstance(message, events.Returned | events.Raised):
            self.released.set()

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("This call works only in the worker itself, not in a process that it started.")

    def ask(self, question: events.Question, waits_in: str = "", seconds: float | None = None) -> Any:
        self.check_process()
        number = next(self._numbers)
        answer = self._open[number] = queue.SimpleQueue()
        self.send(events.Asked(number, question))
        try:
            self.waits_in = waits_in or self.waits_in
            value = answer.get(timeout=None if seconds is None else max(seconds, 0))
        except queue.Empty:
            raise futures.TimeoutError from None
        finally:
            self.waits_in = "" if waits_in else self.waits_in
        if isinstance(value, events.Refusal):
            raise value.error()
        return value

    def listen(self, on_signal: Callable[[events.Order], None], tick: Callable[[], float]) -> int:
        """Starts the thread that takes orders, and returns its id. `tick` says in how long to call it again."""
        thread_id: queue.SimpleQueue[int] = queue.SimpleQueue()

        def run() -> None:
            thread_id.put(threading.get_native_id())
            receiver = Receiver(events.Order)
            poller = select.poll()
            poller.register(self._orders_fd, select.POLLIN)
            while True:
                # Once released, it only takes answers: the framework may be shutting down.
                if poller.poll(None if self.released.is_set else 1000 * tick()):
                    if not (data := os.read(self._orders_fd, 1 << 18)):
                        break
                    for order in receiver.feed(data):
                        self._obey(order, on_signal)
            self.released.set()

        start_thread(run)
        return thread_id.get()

    def _obey(self, order: events.Order, on_signal: Callable[[events.Order], None]) -> None:
        match order:
            case events.Answer():
                self._open.pop(order.number).put(order.value)
            case events.HoldState():  # in this thread, so that the orders which end the worker wait for it
                self.send(events.Holding(False))
                if hold_state := self.hold_state:
                    hold_state(order.is_last)
                self.send(events.Holding(order.is_last))
            case events.Release():
                self.released.set()
            case _:
                on_signal(order)


class PacketWriter:
    """Carries a worker's messages to its agent, with no lock that a signal handler could find taken.

    A pipe takes up to PIPE_BUF bytes whole or not at all. So a message travels in packets of that size, each of which
    names its message, and those of a handler, another thread or a forked child may come in between.
    """

    def __init__(self, fd: int) -> None:
        self.bytes_written = 0
        self._fd = fd
        self._numbers = itertools.count()

    def write(self, message: Message) -> None:
        body, number = msgspec.msgpack.encode(message), next(self._numbers)
        for start in range(0, len(body), _ROOM):
            part = body[start : start + _ROOM]
            written = os.write(self._fd, _HEADER.pack(os.getpid(), number, len(part), start + _ROOM < len(body)) + part)
            self.bytes_written += written


class PacketReader:
    """Drops the repeats of a report, which a worker sends again when it cannot tell whether it got through."""

    def __init__(self) -> None:
        self._buffer = b""
        self._unfinished: dict[tuple[int, int], list[bytes]] = {}
        self._last_report: dict[int, int] = {}  # by process
        self._decoder = msgspec.msgpack.Decoder(Message)

    def feed(self, data: bytes) -> list[Message]:
        buffer, start = self._buffer + data, 0
        messages = []
        while start + _HEADER.size <= len(buffer):
            pid, number, size, has_more = _HEADER.unpack_from(buffer, start)
            end = start + _HEADER.size + size
            if end > len(buffer):
                break
            body, start = buffer[end - size : end], end
            if has_more:
                self._unfinished.setdefault((pid, number), []).append(body)
                continue
            if self._unfinished:
                body = b"".join([*self._unfinished.pop((pid, number), ()), body])
            message = self._decoder.decode(body)
            if type(message) is Reported:
                if message.index <= self._last_report.get(pid, -1):
                    continue
                self._last_report[pid] = message.index
            messages.append(message)
        self._buffer = buffer[start:]
        return messages
