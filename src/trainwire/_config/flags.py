"""Advice names Python's arguments. Users of the command line know those as flags."""

from __future__ import annotations

import re

_FLAGS = {
    r"num_workers=(\d+) fits": r"--workers \1 fits",
    r"placement_strategy='(\w+)'": r"--strategy \1",
    r"\bworkers_per_host=": "--workers-per-host ",
    r"\bworkers_per_host\b": "--workers-per-host",
    r"\bexclude_head\b": "--exclude-head",
    r"\b(placement|hang)_timeout_s\b": r"--\1-timeout",
}


def in_flags(text: str) -> str:
    for argument, flag in _FLAGS.items():
        text = re.sub(argument, flag, text)
    return text
