"""Prints what the package logs under the logger "trainwire". Log no secret, environment or script's arguments there."""

from __future__ import annotations

import logging
import os
import sys

from trainwire import _printing

DEBUG_VARIABLE = "TRAINWIRE_DEBUG"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record) + "\n"
        if hasattr(sys.stderr, "put"):  # the live panel has replaced it, and makes way first
            sys.stderr.write(line)
        else:
            _printing.put(sys.stderr, line)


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
