"""What a worker runs: a function with its config, or an unmodified script or module."""

from __future__ import annotations

import builtins
import inspect
import io
import os
import pkgutil
import re
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any

# Today's Ray Train raises the first. Its first version, and `ray.air.session`, only warn with the second.
_OUTSIDE_RAY_TRAIN = r"`(\w+)` (cannot be used outside of a Ray Train training|is meant to only be called inside)"
_RAYS_PACKAGES = re.compile(
    r"ray\.train(\.v2)?\.(torch|xgboost|lightgbm|lightning|huggingface\.transformers|tensorflow\.keras)\b"
)


@dataclass(frozen=True)
class WithConfig:
    """Run directories hold pickles of this, so it must keep its name and its place."""

    function: Callable[[Any], Any]
    config: Any

    def __call__(self) -> Any:
        return self.function(self.config)


def run_script(typed: str, real_name: str, arguments: Sequence[str]) -> None:
    """As `python -u TYPED` does. `real_name` is the file in sys.path[0] that it leads to; empty for a folder or zip."""
    # On another host, the script's folder may have been unpacked elsewhere.
    beside = os.path.join(sys.path[0], real_name).rstrip(os.sep)
    if os.path.exists(beside) and not (os.path.exists(typed) and os.path.samefile(typed, beside)):
        typed = beside
    path = os.path.join(os.getcwd(), typed)
    main = _become_main([typed, *arguments], [typed, *arguments])
    if not real_name:
        sys.path[0] = path
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    with io.open_code(path) as file:
        compiled = pkgutil.read_code(file)
        file.seek(0)
        code = compiled or compile(file.read(), path, "exec", dont_inherit=True)
    loader = SourcelessFileLoader if compiled else SourceFileLoader
    vars(main).update(__file__=path, __cached__=None, __loader__=loader("__main__", path))
    exec(code, vars(main))


def run_module(name: str, arguments: Sequence[str]) -> None:
    """As `python -u -m NAME` does."""
    _become_main(["-m", *arguments], ["-m", name, *arguments])
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _become_main(argv: list[str], python_arguments: list[str]) -> ModuleType:
    """runpy's public functions put the old `__main__` back, but threads and exit handlers still pickle by it."""
    sys.argv[:] = argv
    sys.orig_argv = [sys.executable, "-u", *python_arguments]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return main


def call_excepthook(error: BaseException) -> None:
    """Only a hook that the script has set, as trackers do: the driver prints the traceback."""
    hook = sys.excepthook
    while getattr(hook, "__module__", "") == "torch.distributed.distributed_c10d":  # it adds the rank, as we do
        hook = inspect.getclosurevars(hook).nonlocals.get("old_hook", sys.__excepthook__)
    if hook is not sys.__excepthook__:
        try:
            hook(type(error), error, error.__traceback__)
        except BaseException as failure:
            sys.__excepthook__(type(failure), failure, failure.__traceback__)


def call_training_function(function: Callable[[], Any]) -> Any:
    """Names the import to change in a function that mixes Ray Train with trainwire."""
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
