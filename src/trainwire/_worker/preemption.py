"""A worker's side of a pre-emption."""

from __future__ import annotations

import os
import signal
import threading

from trainwire._errors import PreemptionInfo
from trainwire._protocol.events import AgreeOnPreemption, Terminated
from trainwire._worker.link import Link, signal_main_thread
from trainwire._worker.threads import Latch, start_thread


def may_take_sigterm() -> bool:
    """Not from a handler of the user's."""
    return _is_unclaimed() and threading.current_thread() is threading.main_thread()


def _is_unclaimed() -> bool:
    """The handler that `ray.init()` puts in only exits."""
    handler = signal.getsignal(signal.SIGTERM)
    return handler is signal.SIG_DFL or getattr(handler, "__module__", "") == "ray._private.worker"


class PreemptionNotice:
    """All ranks must see the notice at the same call, or they would checkpoint at different steps.

    Agreeing costs nothing until there is one. Then each rank stops counting, and they settle on the highest count.
    """

    def __init__(self, link: Link) -> None:
        self._calls = 0
        self._link = link
        self._agreement: Latch | None = None  # from the notice on
        self._agreed: tuple[int, PreemptionInfo] | None = None
        self._got_sigterm = False
        os.register_at_fork(after_in_child=self.stop_putting_off)

    @property
    def was_seen(self) -> bool:
        return self._agreed is not None and self._calls > self._agreed[0]

    def get(self) -> PreemptionInfo | None:
        self.put_off_sigterm()
        return self.poll()

    def poll(self) -> PreemptionInfo | None:
        """Quicker, for a caller that has put SIGTERM off already."""
        # Counted first: a call that finds no agreement under way is then among those that the driver hears of.
        self._calls += 1
        if self._agreement:
            self._agreement.wait()
        return self._agreed[1] if self._agreed and self.was_seen else None

    def agree(self, ends_driver: bool) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        is_handling = ends_driver and callable(handler) and handler != self._note_sigterm and not _is_unclaimed()
        agreement = self._agreement = Latch()

        def hold_count() -> None:
            self._agreed = self._link.ask(AgreeOnPreemption(self._calls, is_handling))
            agreement.set()
            if is_handling:  # only now, so that the driver knows to wait for what the handler does
                signal_main_thread(signal.SIGTERM)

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
