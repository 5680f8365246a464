"""A worker's side of a pre-emption."""

from __future__ import annotations

import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from trainwire._agent.protocol.events import AgreeOnPreemption, Terminated, TookNotice
from trainwire._agent.worker.link import AgentPipe, has_own_handler, signal_main_thread
from trainwire._agent.worker.threads import Latch, start_thread
from trainwire._errors import PreemptionInfo

_WATCHED = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_SAME_SIGNAL_S = 10.0
_REPEAT_S = 1.0  # a host's agent passes SIGTERM on, though the platform may have sent it to every process


def may_take_sigterm() -> bool:
    """Not from a handler of the user's."""
    return _is_unclaimed() and threading.current_thread() is threading.main_thread()


def _is_unclaimed() -> bool:
    """The handler that `ray.init()` puts in only exits."""
    handler = signal.getsignal(signal.SIGTERM)
    return handler is signal.SIG_DFL or getattr(handler, "__module__", "") == "ray._private.worker"


class HandlerWatch:
    """Sees the user's own signal handlers run. Python has no hook for that, so it wraps those that `signal` sets.

    A job whose handler exits with 0 would otherwise seem to have finished. And where both the platform and the driver
    send a signal, the second would start the save again in the middle of the first.
    """

    def __init__(self, link: AgentPipe) -> None:
        self._link = link
        self._pid = os.getpid()
        self._raised_here: set[int] = set()  # by this process itself, which is no notice
        self._passed_at: dict[int, float] = {}
        self._arrived_at: dict[int, float] = {}
        set_handler, get_handler = signal.signal, signal.getsignal

        @functools.wraps(set_handler)
        def set_wrapped(signalnum: int, handler: Any) -> Any:
            if signalnum in _WATCHED and callable(handler):
                handler = functools.partial(self._handle, handler)
            return self._unwrap(set_handler(signalnum, handler))

        @functools.wraps(get_handler)
        def get_unwrapped(signalnum: int) -> Any:
            return self._unwrap(get_handler(signalnum))

        vars(signal).update(signal=set_wrapped, getsignal=get_unwrapped)
        vars(signal).update({name: self._noting(getattr(signal, name)) for name in ("raise_signal", "pthread_kill")})

    def pass_on(self, number: int) -> None:
        """Unless the handler has just had it. SIGTERM means the same whenever it came."""
        now, window_s = time.monotonic(), math.inf if number == signal.SIGTERM else _SAME_SIGNAL_S
        last = max(self._arrived_at.get(number, -math.inf), self._passed_at.get(number, -math.inf))
        if now - last >= window_s:
            self._passed_at[number] = now
            signal_main_thread(number)

    def _handle(self, handler: Callable[[int, FrameType | None], Any], number: int, frame: FrameType | None) -> Any:
        if number in self._raised_here:
            self._raised_here.discard(number)
        elif os.getpid() == self._pid and has_own_handler(number):
            now, before = time.monotonic(), self._arrived_at.get(number, -math.inf)
            self._arrived_at[number] = now
            self._link.is_leaving |= number == signal.SIGTERM
            is_repeat = number == signal.SIGTERM and now - before < _REPEAT_S
            if now - self._passed_at.pop(number, -math.inf) < _SAME_SIGNAL_S or is_repeat:
                return None
            if number == signal.SIGTERM:
                self._link.send(TookNotice(by_handler=True))
                self._link.send(Terminated())
        return handler(number, frame)

    def _unwrap(self, handler: Any) -> Any:
        is_wrapped = isinstance(handler, functools.partial) and handler.func == self._handle
        return handler.args[0] if is_wrapped else handler

    def _noting(self, send: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(send)
        def note_and_send(*arguments: int) -> None:
            if arguments and callable(signal.getsignal(arguments[-1]) if arguments[-1] in _WATCHED else None):
                self._raised_here.add(arguments[-1])
            send(*arguments)

        return note_and_send


class PreemptionNotice:
    """All ranks must see the notice at the same call, or they would checkpoint at different steps.

    Agreeing costs nothing until there is one. Then each rank stops counting, and they settle on the highest count.
    """

    def __init__(self, link: AgentPipe) -> None:
        self._calls = 0
        self._link = link
        self._agreement: Latch | None = None  # from the notice on
        self._agreed: tuple[int, PreemptionInfo] | None = None
        self._got_sigterm = False
        self._has_told = False
        self._handlers = HandlerWatch(link)
        os.register_at_fork(after_in_child=self.stop_putting_off)

    @property
    def was_seen(self) -> bool:
        return self._agreed is not None and self._calls > self._agreed[0]

    def get(self) -> PreemptionInfo | None:
        self.put_off_sigterm()
        if (info := self.poll()) and not self._has_told:
            self._has_told = True
            self._link.send(TookNotice(by_handler=False))
        return info

    def poll(self) -> PreemptionInfo | None:
        """Quicker, for our own code, which has put SIGTERM off already and never ends the job because of the answer."""
        # Counted first: a call that finds no agreement under way is then among those that the driver hears of.
        self._calls += 1
        if self._agreement:
            self._agreement.wait()
        return self._agreed[1] if self._agreed and self.was_seen else None

    def agree(self, signals: tuple[int, ...]) -> None:
        number = next(filter(has_own_handler, signals), 0)
        if number:
            self._link.send(TookNotice(by_handler=True))
        agreement = self._agreement = Latch()

        def hold_count() -> None:
            self._agreed = self._link.ask(AgreeOnPreemption(self._calls))
            agreement.set()
            if number:  # only now, so that the driver knows to wait for what the handler does
                self._handlers.pass_on(number)

        start_thread(hold_count)

    def put_off_sigterm(self) -> None:
        """Only for code that checkpoints or asks: a Python handler cannot end a worker that is stuck in C."""
        if may_take_sigterm():
            signal.signal(signal.SIGTERM, self._note_sigterm)

    def stop_putting_off(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._note_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def pass_on_sigterm(self) -> None:
        """Not from the handler, which could wait on a full pipe in the middle of the user's step."""
        if self._got_sigterm:
            self._got_sigterm = False
            self._link.send(Terminated())

    def _note_sigterm(self, number: int, frame: object) -> None:
        self._got_sigterm = True
