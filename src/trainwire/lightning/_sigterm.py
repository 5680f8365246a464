"""Leaves SIGTERM to the run.

Lightning takes it in a main thread, which Ray Train's functions never have and ours do. Its handler makes a
collective that the peers do not expect, and then exits with code 0, so a stopped run would count as finished.
"""

from __future__ import annotations

import signal
from typing import Any

from trainwire.lightning._library import SIGTERMException, pl


class LeavesSigterm(pl.strategies.Strategy):
    """Lightning puts its handler in after `setup`, and has no setting against it."""

    _handler_before: Any = None

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        self._handler_before = signal.getsignal(signal.SIGTERM)

    def on_train_start(self) -> None:
        self._take_back()
        super().on_train_start()

    def on_validation_start(self) -> None:
        self._take_back()
        super().on_validation_start()

    def on_test_start(self) -> None:
        self._take_back()
        super().on_test_start()

    def on_predict_start(self) -> None:
        self._take_back()
        super().on_predict_start()

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if isinstance(exception, SIGTERMException):  # it came before the loop began
            raise RuntimeError("Lightning stopped early, because a worker got SIGTERM.") from None

    def _take_back(self) -> None:
        is_lightnings = type(signal.getsignal(signal.SIGTERM)).__module__.startswith(f"{pl.__name__}.")
        if is_lightnings and self._handler_before is not None:
            signal.signal(signal.SIGTERM, self._handler_before)
            self._handler_before = None  # the run's handler would keep the strategy from being pickled
