"""A worker's line to the driver, through its agent."""

from __future__ import annotations

import itertools
import os
import pickle
import select
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from trainwire._worker import events
from trainwire._worker.framing import Receiver, frame


def signal_main_thread(number: int) -> None:
    """Only there does a signal cut a sleep short."""
    signal.pthread_kill(threading.main_thread().ident or 0, number)


class Link:
    """The driver ends any wait here: it answers, or the worker dies with it."""

    def __init__(self, messages_fd: int, orders_fd: int) -> None:
        self.released = threading.Event()
        self.bytes_sent = 0
        self.waits_in = ""  # the public call in which this worker waits for its peers
        self._messages_fd = messages_fd
        self._orders_fd = orders_fd
        self._pid = os.getpid()
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._open: dict[int, Future[bytes]] = {}

    def send(self, message: events.Message) -> None:
        data = frame(message)
        with self._sending:
            self.bytes_sent += len(data)
            written = os.write(self._messages_fd, data)
            while written < len(data):
                written += os.write(self._messages_fd, memoryview(data)[written:])

    def ask(self, question: events.Question, waits_in: str = "", seconds: float | None = None) -> Any:
        if os.getpid() != self._pid:
            raise RuntimeError("This call works only in the worker itself, not in a process that it started.")
        number = next(self._numbers)
        answer = self._open[number] = Future()
        self.send(events.Asked(number, question))
        self.waits_in = waits_in or self.waits_in
        try:
            value = pickle.loads(answer.result(seconds))
        finally:
            self.waits_in = "" if waits_in else self.waits_in
        if isinstance(value, Exception):
            raise value
        return value

    def listen(self, on_preempting: Callable[[bool], None], tick: Callable[[], float]) -> int:
        """Starts the thread that takes orders, and returns its id. `tick` says in how long to call it again."""

        def run() -> None:
            receiver = Receiver(events.Order)
            poller = select.poll()
            poller.register(self._orders_fd, select.POLLIN)
            while not self.released.is_set():
                if poller.poll(1000 * tick()):
                    data = os.read(self._orders_fd, 1 << 18)
                    for order in receiver.feed(data) if data else [events.Release()]:
                        self._obey(order, on_preempting)

        thread = threading.Thread(target=run, name="trainwire", daemon=True)
        thread.start()
        return thread.native_id or 0

    def _obey(self, order: events.Order, on_preempting: Callable[[bool], None]) -> None:
        match order:
            case events.Answer():
                self._open.pop(order.number).set_result(order.value)
            case events.Preempting():
                on_preempting(order.ends_driver)
            case events.Interrupt():
                signal_main_thread(signal.SIGINT)
            case events.Release():
                self.released.set()
