"""A worker's side of a pre-emption, and of the other signals that end it."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from trainwire._agent.protocol import events
from trainwire._agent.protocol.events import Agreed, AgreeOnPreemption, Terminated, TookNotice
from trainwire._agent.worker.link import AgentPipe, signal_main_thread
from trainwire._agent.worker.threads import Latch, start_thread
from trainwire._boot._trainwire_hooks import when_imported
from trainwire._errors import PreemptionInfo

_WATCHED = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_SAME_SIGNAL_S = 10.0
_REPEAT_S = 1.0  # a host's agent passes SIGTERM on, though the platform may have sent it to every process


def may_take_sigterm() -> bool:
    """Not from a handler of the user's."""
    handler = signal.getsignal(signal.SIGTERM)
    return (handler is signal.SIG_DFL or _is_rays(handler)) and threading.current_thread() is threading.main_thread()


def _has_own_handler(number: int) -> bool:
    """Ignoring SIGTERM counts, since that is how a script shields a save."""
    handler = signal.getsignal(number)
    if handler is signal.SIG_IGN:
        return number == signal.SIGTERM
    return callable(handler) and handler is not signal.default_int_handler and not _is_rays(handler)


def _is_rays(handler: object) -> bool:
    """The one that `ray.init()` puts in only exits."""
    return getattr(handler, "__module__", "") == "ray._private.worker"


class SignalHandlers:
    """Sees the user's own signal handlers run. Python has no hook for that, so it wraps those that `signal` sets.

    A job whose handler exits with 0 would otherwise seem to have finished. And where both the platform and the driver
    send a signal, the second would start the save again in the middle of the first. Our own handler, which puts
    SIGTERM off, shows as SIG_DFL, since libraries decide by what they find whether and how to handle it.
    """

    def __init__(self, link: AgentPipe, loop_asks: Callable[[], bool]) -> None:
        self.have_notice = False  # of a pre-emption, or of Ctrl-C
        self._link = link
        self._loop_asks = loop_asks
        self._pid = os.getpid()
        self._may_put_off = self._is_sigterm_put_off = self._has_had_sigterm = False
        self._raised_here: set[int] = set()  # by this process itself, which is no notice
        self._passed_at: dict[int, float] = {}
        self._arrived_at: dict[int, float] = {}
        self._last_run: dict[int, object] = {}
        set_handler, self._get_handler = signal.signal, signal.getsignal

        @functools.wraps(set_handler)
        def set_wrapped(signalnum: int, handler: Any) -> Any:
            if signalnum in _WATCHED and callable(handler):
                handler = functools.partial(self._handle, handler)
            elif signalnum == signal.SIGTERM and handler is signal.SIG_DFL and self._puts_off:
                handler = self._note_sigterm
            return self._unwrap(set_handler(signalnum, handler))

        @functools.wraps(self._get_handler)
        def get_unwrapped(signalnum: int) -> Any:
            return self._unwrap(self._get_handler(signalnum))

        vars(signal).update(signal=set_wrapped, getsignal=get_unwrapped)
        vars(signal).update({name: self._noting(getattr(signal, name)) for name in ("raise_signal", "pthread_kill")})

    def put_off_sigterm(self) -> None:
        self._may_put_off = True
        if self._get_handler(signal.SIGTERM) != self._note_sigterm and may_take_sigterm():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def stop_putting_off(self) -> None:
        self._may_put_off = False
        if self._get_handler(signal.SIGTERM) == self._note_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def tell_of_sigterm(self) -> None:
        """Not from the handler, which could wait on a full pipe in the middle of the user's step."""
        if self._is_sigterm_put_off:
            self._is_sigterm_put_off = False
            self._link.send(Terminated())

    def take_notice(self) -> None:
        self.have_notice = True
        self._link.send(TookNotice(by_handler=True))

    def pass_on(self, number: int) -> None:
        """Unless the handler has just had it. SIGTERM means the same whenever it came. It waits while ignored."""
        self._has_had_sigterm |= number == signal.SIGTERM
        now, window_s = time.monotonic(), math.inf if number == signal.SIGTERM else _SAME_SIGNAL_S
        last = max(self._arrived_at.get(number, -math.inf), self._passed_at.get(number, -math.inf))
        if now - last >= window_s:
            self._passed_at[number] = now
            while signal.getsignal(number) is signal.SIG_IGN:
                time.sleep(0.01)
            signal_main_thread(number)

    def leave_with_host(self, number: int) -> None:
        """The host's own command has got that signal, and the driver may be out of reach."""
        if number == signal.SIGTERM or not _has_own_handler(number):
            number = signal.SIGTERM
        else:
            self._passed_at[signal.SIGTERM] = time.monotonic()  # which the driver is about to pass on
        if _has_own_handler(number):
            self._link.is_leaving = True
            self.take_notice()
            self._link.send(Terminated())
            start_thread(functools.partial(self.pass_on, number))
        else:
            signal_main_thread(number)

    def terminate(self) -> None:
        if _has_own_handler(signal.SIGTERM):
            self._link.send(TookNotice(by_handler=True))
        else:  # neither we nor a framework's C code may put it off, and Python sets handlers only in the main thread
            ctypes.CDLL(None).signal(signal.SIGTERM, None)
        start_thread(functools.partial(self.pass_on, signal.SIGTERM))

    @property
    def _puts_off(self) -> bool:
        """A handler that is done may restore the default and send the signal again, so as to die by it."""
        return self._may_put_off and (not self._has_had_sigterm or self._loop_asks())

    def _note_sigterm(self, number: int, frame: object) -> None:
        self._is_sigterm_put_off = True

    def _handle(self, handler: Callable[[int, FrameType | None], Any], number: int, frame: FrameType | None) -> Any:
        # A handler may also hand the signal on to the one that it had replaced, and that is no repeat.
        is_same = self._last_run.get(number, handler) == handler
        self._last_run[number] = handler
        if number in self._raised_here:
            self._raised_here.discard(number)
        elif os.getpid() == self._pid and not _is_rays(handler) and self._note_arrival(number) and is_same:
            return None
        self._has_had_sigterm |= number == signal.SIGTERM
        return handler(number, frame)

    def _note_arrival(self, number: int) -> bool:
        """Returns whether it only repeats one that a handler has had."""
        now, before = time.monotonic(), self._arrived_at.get(number, -math.inf)
        self._arrived_at[number] = now
        is_repeat = now - self._passed_at.pop(number, -math.inf) < _SAME_SIGNAL_S
        if number == signal.SIGTERM:
            self._link.is_leaving = True
            is_repeat |= now - before < _REPEAT_S
            if not (is_repeat and self.have_notice):
                self.take_notice()
                self._link.send(Terminated())
        return is_repeat

    def _unwrap(self, handler: Any) -> Any:
        if handler == self._note_sigterm:
            return signal.SIG_DFL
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
        self.handlers = SignalHandlers(link, lambda: self._calls > 0)
        self.times_warned: int | None = None  # see `Heartbeat`
        self._calls = 0
        self._link = link
        self._agreement: Latch | None = None  # from the notice on
        self._agreed: Agreed | None = None
        self._first_warned_at: object = None
        self._is_interrupted = False
        os.register_at_fork(after_in_child=self.stop_putting_off)
        when_imported("jax.experimental.multihost_utils", self._answer_for_jax)

    @property
    def was_seen(self) -> bool:
        """By the loop, or by a handler."""
        return self.handlers.have_notice or self._is_due

    @property
    def _is_due(self) -> bool:
        return self._agreed is not None and self._calls > self._agreed.threshold

    def get(self) -> PreemptionInfo | None:
        self.put_off_sigterm()
        self.times_warned = self.times_warned or 0
        if info := self.poll():
            place = [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(sys._getframe(1))]
            if not self._first_warned_at:
                self._first_warned_at = place
                self._link.send(TookNotice(by_handler=False))
            self.times_warned += place == self._first_warned_at
        return info

    def poll(self) -> PreemptionInfo | None:
        """Quicker, for our own code, which has put SIGTERM off already and never ends the job because of the answer."""
        # Counted first: a call that finds no agreement under way is then among those that the driver hears of.
        self._calls += 1
        if self._agreement:
            self._agreement.wait()
        return self._agreed.info if self._agreed and self._is_due else None

    def note_taken(self) -> None:
        """Our own code saves because of the notice, and the job may then end."""
        self._link.send(TookNotice(by_handler=False))

    def stop_polling(self) -> None:
        """Our own code will ask no more. Unless the job does, a notice need not wait for it."""
        if self.times_warned is None and not self._agreement:
            self._calls = 0
            self.stop_putting_off()

    def put_off_sigterm(self) -> None:
        """Only for code that checkpoints or asks: a Python handler cannot end a worker that is stuck in C."""
        self.handlers.put_off_sigterm()

    def stop_putting_off(self) -> None:
        self.handlers.stop_putting_off()

    def obey(self, order: events.Order) -> None:
        match order:
            case events.Preempting():
                self._agree(order.signals)
            case events.HostSignalled():
                self.handlers.leave_with_host(order.number)
            case events.Terminate():
                self.handlers.terminate()
            case events.Interrupt() if not self._is_interrupted:  # a joined host may get Ctrl-C as well as host 0
                self._is_interrupted = True
                if callable(signal.getsignal(signal.SIGINT)):
                    self.handlers.take_notice()
                signal_main_thread(signal.SIGINT)

    def _agree(self, signals: tuple[int, ...]) -> None:
        number = next(filter(_has_own_handler, signals), 0)
        if number:
            self.handlers.take_notice()
        agreement = self._agreement = Latch()

        def hold_count() -> None:
            self._agreed = self._link.ask(AgreeOnPreemption(self._calls))
            agreement.set()
            if number:  # only now, so that the driver knows to wait for what the handler does
                self.handlers.pass_on(number)

        start_thread(hold_count)

    def _answer_for_jax(self, multihost_utils: Any) -> None:
        """Orbax saves at the one step for which this is true. JAX's own answer rests on a handler in C."""
        if not (real := getattr(multihost_utils, "reached_preemption_sync_point", None)):
            return
        last_step = reached_at = None

        @functools.wraps(real)
        def has_reached(step_id: int) -> bool:
            nonlocal last_step, reached_at
            if step_id != last_step and self.get() and reached_at is None:
                reached_at = step_id
            last_step = step_id
            return bool(step_id == reached_at or real(step_id))

        multihost_utils.reached_preemption_sync_point = has_reached
