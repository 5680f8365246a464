"""Keras 3's `fit` fails under MultiWorkerMirroredStrategy, obscurely. This says so first, and what to install."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import importlib.metadata
import importlib.util
import inspect
import os
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal

VARIABLE = "TF_USE_LEGACY_KERAS"

KerasUse = Literal["tf.keras", "keras"]

# A scaler or an encoder has a `fit` too. Keras's comes with one of these, as a method or as a keyword.
_SIGNS_OF_KERAS_FIT = {"compile", "epochs", "steps_per_epoch", "validation_data", "callbacks"}


def prefer_legacy_keras() -> None:
    """Makes `tf.keras` mean Keras 2. It must come before TensorFlow is imported."""
    if importlib.util.find_spec("tf_keras"):
        os.environ.setdefault(VARIABLE, "1")


def keras_use(function: Callable[..., Any]) -> KerasUse | None:
    """How the function gets at Keras, judged by its names; None unless it seems to call `fit`."""
    used = list(_things_used(function, set()))
    names = {thing for thing in used if isinstance(thing, str)}
    origins = {_origin(thing) for thing in used}
    if not ({"fit", "MultiWorkerMirroredStrategy"} <= names and names & _SIGNS_OF_KERAS_FIT):
        return None
    if "keras" in origins or "import keras" in names:
        return "keras"
    return "tf.keras" if any("keras" in name.split(".") for name in names) and "tf_keras" not in origins else None


def keras_use_in_script(source: str) -> KerasUse | None:
    if not all(word in source for word in (".fit(", "MultiWorkerMirroredStrategy", "keras")):
        return None
    try:
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    except (SyntaxError, ValueError):  # the worker's own Python will say so, or is newer than this one
        return "tf.keras"
    return "tf.keras" if any(map(_is_keras_training, calls)) else None


def _is_keras_training(call: ast.Call) -> bool:
    if not isinstance(call.func, ast.Attribute):
        return False
    if call.func.attr == "fit":  # a keyword without a name is **options
        return any(not keyword.arg or keyword.arg in _SIGNS_OF_KERAS_FIT for keyword in call.keywords)
    return call.func.attr == "compile" and ast.unparse(call.func.value) != "re"


def check_keras(use: KerasUse | None) -> None:
    """Raises ValueError. On a driver without TensorFlow it passes, and the workers check for themselves."""
    if use is None or os.environ.get(VARIABLE) == "0" or _major_version("keras") < 3:
        return
    problem = "model.fit does not work under MultiWorkerMirroredStrategy with Keras 3."
    override = f"If the function does not do that, set {VARIABLE}=0."
    if not importlib.util.find_spec("tf_keras"):
        raise ValueError(f"{problem} On every host run `pip install tf-keras`, and use tf.keras. {override}")
    if use == "keras":
        raise ValueError(
            f"{problem} The script has imported Keras 3: write `import tf_keras as keras` instead, "
            f"or take it from tensorflow with {VARIABLE}=1 set. {override}"
        )


def _major_version(distribution: str) -> int:
    try:
        return int(importlib.metadata.version(distribution).partition(".")[0])
    except importlib.metadata.PackageNotFoundError:
        return 0


def _origin(thing: Any) -> str:
    """The package that a module, class or function comes from."""
    if isinstance(thing, types.ModuleType):
        return str(vars(thing).get("__name__", "")).partition(".")[0]
    return str(thing.__module__).partition(".")[0] if isinstance(thing, type | types.FunctionType) else ""


def _things_used(function: Any, seen: set[int]) -> Iterator[Any]:
    """The names in a function and the objects behind them, through the helpers in its own module."""
    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isfunction(function) or id(function) in seen:
        return
    seen.add(id(function))
    names = list(_names(function.__code__))
    yield from names
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            values.append(cell.cell_contents)
    for value in values:
        if not isinstance(value, str):
            yield value
        if inspect.isfunction(value) and value.__module__ == function.__module__:
            yield from _things_used(value, seen)


def _names(code: types.CodeType) -> Iterator[str]:
    """Also the keywords in its calls, and "import x" for each package that the code imports itself."""
    yield from code.co_names
    imports = (step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME")
    yield from (f"import {module.partition('.')[0]}" for module in imports)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
        elif isinstance(constant, tuple):
            yield from _SIGNS_OF_KERAS_FIT.intersection(constant)
