"""Names the import to change in a script that mixes Ray Train with trainwire."""

from __future__ import annotations

import re
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

# Today's Ray Train raises the first. Its first version, and `ray.air.session`, only warn with the second.
_OUTSIDE_RAY_TRAIN = r"`(\w+)` (cannot be used outside of a Ray Train training|is meant to only be called inside)"
_RAYS_PACKAGES = re.compile(
    r"ray\.train(\.v2)?\.(torch|xgboost|lightgbm|lightning|huggingface\.transformers|tensorflow\.keras)\b"
)


def call_training_function(function: Callable[[], Any]) -> Any:
    # After such a warning Ray drops the report, or answers as if this were the only worker.
    warnings.filterwarnings("error", _OUTSIDE_RAY_TRAIN, UserWarning)
    try:
        return function()
    except (RuntimeError, UserWarning) as error:
        if found := re.match(_OUTSIDE_RAY_TRAIN, str(error)):
            error.args = (_advice(error, found[1]),)
        raise


def outside_worker(caller: str) -> RuntimeError:
    message = f"{caller}() works only inside a training function, or in a script under `trainwire run`."
    if "ray.train" in sys.modules:
        message += " If that is Ray's trainer, import the trainer from trainwire.train too."
    return RuntimeError(message)


def _advice(error: Exception, name: str) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    first = next((frame for frame in frames if frame.f_globals.get("__name__", "").startswith("ray.")), frames[-1])
    if package := _RAYS_PACKAGES.match(first.f_globals.get("__name__", "")):  # the script's call came by way of this
        name = type(first.f_locals["self"]).__name__ if "self" in first.f_locals else first.f_code.co_name
        change = f"from trainwire.train.{package[2]}, not from ray.train.{package[2]}"
    else:
        change = "from trainwire.train or trainwire.air, not from ray.train or ray.air"
    return f"Ray Train's {name} does not work under trainwire's trainer. Import it {change}."
