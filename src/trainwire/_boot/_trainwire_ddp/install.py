"""Gives new DDP models the hook, if the variables or `prepare_model` ask for it."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

from . import pytorch
from .plan import announce, make_plan, step_aside
from .reduction import background
from .settings import DdpSettings, from_environment

_asked: ContextVar[DdpSettings | None] = ContextVar("asked", default=None)


def install(module: Any) -> None:
    """`module` is torch.nn.parallel.distributed. Where all is switched off, it is not touched."""
    if _settings().is_on and dist.is_available() and not getattr(module, "_trainwire_pinned", False):
        module._trainwire_pinned = True
        try:
            pytorch.intercept_new_models(module, _announce, _attach)
        except AttributeError as error:
            print(f"trainwire: DDP is left as it is, since this PyTorch is unfamiliar: {error}.", file=sys.stderr)
        atexit.register(background.come_to_rest)


@contextlib.contextmanager
def on_by_default(variables: Mapping[str, str]) -> Iterator[None]:
    """For the models that this thread makes meanwhile. `variables` outrank the environment's."""
    token = _asked.set(from_environment({**os.environ, **variables}, is_on_by_default=True))
    try:
        install(sys.modules["torch.nn.parallel.distributed"])
        yield
    finally:
        _asked.reset(token)


def _settings() -> DdpSettings:
    return _asked.get() or from_environment(os.environ)


def _announce(model: Any, group: Any, parameters: Sequence[torch.Tensor]) -> tuple[str, DdpSettings] | None:
    settings = _settings()
    if not settings.is_on or not dist.is_initialized() or group.size() == 1:
        return None
    if group is not dist.group.WORLD:
        step_aside("the model has a process group of its own", settings.flag)
        return None
    if not settings.flag and (obstacle := pytorch.why_not_gloo(group, parameters)):
        step_aside(obstacle)
        return None
    return announce(group, parameters, settings, pytorch.why_no_hook(model, settings.compress)), settings


def _attach(
    model: Any,
    announced: tuple[str, DdpSettings],
    parameters: Sequence[torch.Tensor],
    build_reducer: Callable[[int], None],
) -> None:
    from .hook import Hook  # it imports torch.optim, and PyTorch may still be loading when this module is

    key, settings = announced
    plan = make_plan(model, key, parameters, settings)
    build_reducer(plan.bucket_bytes if plan else 0)
    if plan:
        vars(sys.modules[__package__])["flag"] = plan.settings.flag
        pytorch.register_hook(model, Hook(model, parameters, plan.reduction, plan.settings))
