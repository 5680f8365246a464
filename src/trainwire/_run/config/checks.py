"""Checks of arguments. `argument` names one for the message, with `{!r}` where its value goes."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import math
import numbers
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

C = TypeVar("C")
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


def check_choice(argument: str, value: Any, choices: Collection[str]) -> None:
    if isinstance(value, str) and value in choices:
        return
    by_lower = {choice.lower(): choice for choice in choices}
    guess = "".join(
        f" Did you mean {by_lower[near]!r}?" for near in difflib.get_close_matches(str(value).lower(), by_lower, 1)
    )
    raise ValueError(f"{argument.format(value)}: it must be one of {', '.join(choices)}.{guess}")


def check_seconds(argument: str, value: Any) -> None:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{argument.format(value)}: it must be a positive number of seconds.")


def check_type(argument: str, value: Any, kind: type) -> None:
    """None always passes: it asks for the default."""
    if value is not None and not isinstance(value, kind):
        given = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        raise TypeError(f"{argument} must be a {kind.__name__}, not {given}.")


def check_folder_name(argument: str, name: str) -> None:
    if not name or name.startswith(("/", ".")) or ".." in name.split("/") or "\0" in name:
        raise ValueError(
            f"{argument.format(name)}: it must be a relative folder name, with no leading dot and no '..'."
        )


def check_count(argument: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{argument.format(value)}: it must be a whole number.")
    if int(value) < least:
        raise ValueError(f"{argument.format(value)}: it must be at least {least}.")
    return int(value)


def refuse_if(is_set: object, argument: str, reason: str) -> None:
    """For those of Ray Train's arguments that trainwire does not honour."""
    if is_set:
        raise ValueError(f"{argument} is not supported by trainwire: {reason}")


def is_rays(value: Any, class_name: str) -> bool:
    return any(base.__module__.startswith("ray.") and base.__name__ == class_name for base in type(value).__mro__)


def own_config(argument: str, value: Any, kind: type[C]) -> C:
    """A checked copy of `value`, which may be None, one of ours, or Ray's class of the same name."""
    if value is None:
        return kind()
    fields = {field.name for field in dataclasses.fields(kind) if field.init}  # type: ignore[arg-type]
    if not is_rays(value, kind.__name__):
        check_type(argument, value, kind)
        return kind(**{name: getattr(value, name) for name in fields})
    refuse_if(not type(value).__module__.startswith("ray."), f"{argument}={type(value).__name__}", "it is a subclass.")
    untouched = type(value)()
    given = {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if getattr(value, field.name) != getattr(untouched, field.name)
    }
    for name in sorted(given.keys() - fields):
        refuse_if(True, f"{kind.__name__}({name})", "leave it out.")
    return kind(**given)


def read_small_file(path: str | Path, origin: str, limit: int) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {origin} {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ValueError(f"Cannot read {origin} {path}: it is not UTF-8 text.") from None
    if len(text) > limit:
        raise ValueError(f"Cannot read {origin} {path}: it is longer than {limit} characters.")
    return text


# Our advice names settings. Python's users know them as arguments, and users of the command line as flags.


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
