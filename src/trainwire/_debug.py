"""Prints what the package logs under the logger "trainwire". Log no secret, environment or script's arguments there."""

from __future__ import annotations

import logging
import os
import sys

DEBUG_VARIABLE = "TRAINWIRE_DEBUG"


class _StderrHandler(logging.StreamHandler):  # type: ignore[type-arg]
    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # the live panel replaces it for a while
        super().emit(record)


def start_debug_log_if_asked() -> None:
    logger = logging.getLogger("trainwire")
    is_on = any(isinstance(handler, _StderrHandler) for handler in logger.handlers)
    if is_on or os.environ.get(DEBUG_VARIABLE, "").strip().lower() in ("", "0", "false", "no", "off"):
        return
    handler = _StderrHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s debug %(name)s[%(process)d]: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # or the user's own handlers would print each line again
