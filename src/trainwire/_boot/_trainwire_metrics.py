"""Sees the metrics that Transformers and Lightning give their own loggers, so that they show with no code."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ._trainwire_hooks import when_imported

if TYPE_CHECKING:  # Python 3.8 cannot evaluate it
    Send = Callable[[dict[str, float]], None]

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")


def follow_loggers(send: Send) -> None:
    """Only the first rank sends. Whatever goes wrong here costs the metrics, and never the job."""
    when_imported("transformers.trainer_callback", functools.partial(_follow_transformers, send=send))
    for package in _LIGHTNINGS:
        connector = f"{package}.trainer.connectors.logger_connector.logger_connector"
        when_imported(connector, functools.partial(_follow_lightning, send=send))


def _follow_transformers(module: Any, send: Send) -> None:
    def hear(handler: Any, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            _send_numbers(logs, state.global_step, send)

    _before(getattr(module, "CallbackHandler", None), "on_log", hear)


def _follow_lightning(module: Any, send: Send) -> None:
    def hear(connector: Any, metrics: Any, *_: Any, **__: Any) -> None:
        if connector.trainer.is_global_zero and metrics:
            _send_numbers({**metrics, "epoch": connector.trainer.current_epoch}, connector.trainer.global_step, send)

    _before(getattr(module, "_LoggerConnector", None), "log_metrics", hear)


def _before(owner: Any, name: str, hear: Callable[..., None]) -> None:
    if not (real := getattr(owner, name, None)):
        return

    @functools.wraps(real)
    def hear_and_call(*arguments: Any, **options: Any) -> Any:
        with contextlib.suppress(Exception):
            hear(*arguments, **options)
        return real(*arguments, **options)

    setattr(owner, name, hear_and_call)


def _send_numbers(logs: Mapping[str, Any], step: int, send: Send) -> None:
    """The losses first, since a narrow view shows only the first few."""
    numbers: dict[str, float] = {}
    for name in sorted(logs, key=lambda name: "loss" not in name):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            numbers[name] = logs[name] if type(logs[name]) is int else float(logs[name])
    losses = {name: value for name, value in numbers.items() if "loss" in name}
    send({**losses, "step": step, **numbers})
