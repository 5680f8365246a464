"""Hands each training of Transformers and Lightning to the adapter that resumes it, with no change to the script."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ._trainwire_hooks import when_imported

RESUME_VARIABLE = "TRAINWIRE_AUTO_RESUME"
FOLLOW_VARIABLE = "TRAINWIRE_COMMAND_RESUMES"  # from the agent, for a Python that has no session yet
_TRANSFORMERS = "trainwire.huggingface.transformers._progress"
_LIGHTNING = "trainwire.lightning._progress"
_MARK = "_is_followed_by_trainwire"  # this module may be imported under two names


def is_auto_resume_allowed(environ: Mapping[str, str]) -> bool:
    if (text := environ.get(RESUME_VARIABLE, "").strip().lower()) in ("", "1", "true", "yes", "on"):
        return True
    if text in ("0", "false", "no", "off"):
        return False
    raise ValueError(f"{RESUME_VARIABLE} is {text!r}, and must be 0 or 1.")


def follow_trainers(join: Callable[[], object] = bool) -> None:
    """`join` gets this process a session, if it is a rank that has none yet."""
    when_imported("transformers.trainer", lambda module: _hand_over(module.Trainer, "train", _TRANSFORMERS, join))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        hand_over = functools.partial(_hand_over, name="_call_setup_hook", adapter=_LIGHTNING, join=join)
        when_imported(f"{package}.trainer.call", hand_over)


def _hand_over(owner: Any, name: str, adapter: str, join: Callable[[], object]) -> None:
    if not (real := getattr(owner, name, None)) or hasattr(real, _MARK):
        return

    @functools.wraps(real)
    def follow(trainer: Any, *arguments: Any, **options: Any) -> Any:
        if getattr(getattr(trainer, "state", None), "fn", "fit") != "fit":  # Lightning only evaluates
            return real(trainer, *arguments, **options)
        join()
        session = sys.modules.get("trainwire._agent.worker.session")
        if not (session and session.own_session()):
            print(
                "trainwire: warning: this process is not one of the run's workers, so it will not resume",
                file=sys.stderr,
            )
            return real(trainer, *arguments, **options)
        return importlib.import_module(adapter).follow(trainer, functools.partial(real, trainer), *arguments, **options)

    setattr(follow, _MARK, True)
    setattr(owner, name, follow)
