"""Packs the user's function for the workers, or says which part of it cannot travel."""

from __future__ import annotations

import inspect
import io
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

import cloudpickle

from trainwire._agent.worker.ray_link import load_ray_object
from trainwire._agent.worker.script import WithConfig

_ARGUMENT = "train_loop_per_worker"
_BLANK = "<dynamic-code>"


def takes_config(function: Callable[..., Any]) -> bool:
    """Raises for anything that a worker could not call."""
    if not callable(function):
        raise TypeError(f"{_ARGUMENT} must be a function, not {type(function).__name__}. Pass it without calling it.")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"{_ARGUMENT} must be a plain function: calling an async one or a generator runs nothing.")
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [p for p in _parameters(function) if p.kind in positional]
    required = [p.name for p in parameters if p.default is p.empty]
    if len(required) > 1:
        raise ValueError(f"{_ARGUMENT} must take no argument, or one for the config; it needs {', '.join(required)}.")
    return bool(required)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # some functions in C do not say
        return []


def pack_function(function: Callable[..., Any], config: Mapping[str, Any] | None) -> bytes:
    # A decorator's wrapper may show only `*args`.
    kinds = {parameter.kind for parameter in _parameters(function)}
    wants_config = takes_config(function) or (config is not None and inspect.Parameter.VAR_POSITIONAL in kinds)
    call = WithConfig(function, {} if config is None else config) if wants_config else function
    try:
        return pack(call)
    except Exception as error:
        culprit = next(_unpicklable_parts(function, config), _ARGUMENT)
        raise TypeError(
            f"{culprit} cannot be pickled, so it cannot be sent to the workers: {error}. "
            "Create such objects inside the training function."
        ) from None


def check_picklable(argument: str, value: Any) -> None:
    try:
        pack(value)
    except Exception as error:
        raise TypeError(f"{argument} cannot be pickled, so it cannot be sent to another process: {error}.") from None


class _FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        ray = sys.modules.get("ray")
        if ray and isinstance(value, ray.ObjectRef | ray.actor.ActorHandle):
            # Only Ray's own pickler records who owns the object, and keeps it alive.
            return load_ray_object, (ray.cloudpickle.dumps(value),)
        if isinstance(value, CodeType):
            return _reduce_code(value)
        return super().reducer_override(value)


def _reduce_code(code: CodeType) -> Any:
    """cloudpickle may blank the file's name, without which no traceback or stack could show the user's line."""
    build, arguments = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return build, tuple(code.co_filename if isinstance(item, str) and item == _BLANK else item for item in arguments)


def pack(value: Any) -> bytes:
    buffer = io.BytesIO()
    _FunctionPickler(buffer).dump(value)
    return buffer.getvalue()


def _unpicklable_parts(function: Callable[..., Any], config: Mapping[str, Any] | None) -> Iterator[str]:
    parts = (
        {f"train_loop_config[{key!r}]": value for key, value in config.items()} if isinstance(config, Mapping) else {}
    )
    if inspect.isfunction(function):
        used = inspect.getclosurevars(function)
        parts |= {
            f"{name!r}, which {_ARGUMENT} uses,": value for name, value in {**used.globals, **used.nonlocals}.items()
        }
    for name, value in parts.items():
        try:
            pack(value)
        except Exception:
            yield name
