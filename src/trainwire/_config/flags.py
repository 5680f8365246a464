"""Our advice names settings. Python's users know them as arguments, and users of the command line as flags."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

_FLAGS = {
    "check_hosts": "--check",
    "env_vars": "--env",
    "exclude_head": "--exclude-head",
    "exclude_hosts": "--exclude",
    "hang_timeout_s": "--hang-timeout",
    "hosts": "--hosts",
    "label_selector": "--label",
    "name": "--name",
    "num_workers": "--workers",
    "outage_timeout_s": "--outage-timeout",
    "placement_strategy": "--strategy",
    "placement_timeout_s": "--placement-timeout",
    "py_executable": "--python",
    "shutdown_timeout_s": "--shutdown-timeout",
    "signals_to_handle": "--signals-to-handle",
    "tunnel": "--tunnel",
    "uv": "--requirements",
    "workers_per_host": "--workers-per-host",
}

_uses_flags = False


@contextlib.contextmanager
def advice_in_flags() -> Iterator[None]:
    global _uses_flags
    before, _uses_flags = _uses_flags, True
    try:
        yield
    finally:
        _uses_flags = before


def spell(argument: str, value: object = None, owner: str = "") -> str:
    """As this user would write it: `--workers 2`, `num_workers=2` or, with an owner, `ScalingConfig(num_workers=2)`."""
    if _uses_flags and argument in _FLAGS:
        return " ".join([_FLAGS[argument], *_flag_words(value)])
    text = argument if value is None else f"{argument}={value!r}"
    return f"{owner}({text})" if owner else text


def _flag_words(value: object) -> list[str]:
    match value:
        case None | True:
            return []
        case dict():
            return [f"{key}={item}" for key, item in value.items()]
        case tuple():
            return [":".join(map(str, value))]
    return [str(value)]
