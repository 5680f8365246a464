"""Prints each way in which trainwire's public names and signatures fall short of Ray Train's, as a JSON list."""

import dataclasses
import enum
import importlib.util
import inspect
import json
import re
import sys
from pathlib import Path

# Below `ray`, and below `trainwire`
MODULES = [
    *("train", "train.torch", "train.tensorflow", "train.tensorflow.keras", "train.xgboost", "train.lightgbm"),
    *("train.collective", "train.lightning", "train.huggingface.transformers", "train.v2.jax"),
    *("air.integrations.keras", "air.session"),
]
MARKED_PUBLIC = re.compile(r"^@PublicAPI.*\n(?:@.*\n)*(?:def|class) ([A-Za-z]\w*)", re.MULTILINE)


def parameters(function):
    try:
        found = inspect.signature(function).parameters
    except ValueError:  # a class with a built-in constructor
        return {}
    own = {name: p for name, p in found.items() if name[0] != "_" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    passes_on = "arguments" in found and isinstance(function, type)  # as our trainers do to their base class
    return own | (parameters(function.__base__) if passes_on else {})


def hides_signature(function):
    """As Ray's wrappers for what is deprecated do."""
    try:
        return {p.kind for p in inspect.signature(function).parameters.values()} >= {inspect.Parameter.VAR_POSITIONAL}
    except ValueError:
        return False


def positions(found):
    return [name for name, parameter in found.items() if parameter.kind != parameter.KEYWORD_ONLY]


def shown(default):
    return default.name if isinstance(default, enum.Enum) else repr(default)


def compare_calls(name, theirs, ours):
    if name.rpartition(".")[2].startswith("on_"):  # a hook, which only its library calls
        return
    takes_anything = hides_signature(theirs)
    theirs, ours = parameters(theirs), parameters(ours)
    for argument, parameter in theirs.items():
        if argument not in ours:
            yield f"{name}({argument}): absent"
        elif parameter.default is not parameter.empty and shown(parameter.default) != shown(ours[argument].default):
            yield f"{name}({argument}): default"
    for argument, parameter in ours.items():
        if argument not in theirs and not takes_anything and parameter.default is parameter.empty:
            yield f"{name}({argument}): required"
    for index, argument in enumerate(positions(theirs)):
        if argument in ours and positions(ours)[index : index + 1] != [argument]:
            yield f"{name}({argument}): position"
            break


def members(cls):
    """Those that Ray defines, not those of a library's base class."""
    names = {name for base in cls.__mro__ if base.__module__.startswith("ray.") for name in vars(base)}
    return sorted(name for name in names - set(parameters(cls)) if name[0] != "_")


def compare(name, theirs, ours):
    if not callable(theirs):
        yield from [f"{name}: value"] if shown(theirs) != shown(ours) and not isinstance(theirs, property) else []
        return
    if not isinstance(theirs, enum.EnumMeta):
        yield from compare_calls(name, theirs, ours)
    fields = [field.name for field in dataclasses.fields(ours)] if dataclasses.is_dataclass(ours) else []
    for member in [*members(theirs), *getattr(theirs, "__members__", ())] if isinstance(theirs, type) else ():
        if hasattr(ours, member):
            yield from compare(f"{name}.{member}", getattr(theirs, member), getattr(ours, member))
        elif member not in fields:
            yield f"{name}.{member}: absent"


def marked_public(file):
    return MARKED_PUBLIC.findall(Path(file).read_text())


def differences():
    compared = set()
    for path in MODULES:
        theirs, ours = (importlib.import_module(f"{package}.{path}") for package in ("ray", "trainwire"))
        home = sys.modules["ray.train._internal.session"] if path == "air.session" else theirs  # it imports all of that
        names = getattr(theirs, "__all__", None) or marked_public(home.__file__)
        compared.update(names)
        for name in names:
            label = f"{path}.{name}".removeprefix("train.")
            if name in ours.__all__:
                yield from compare(label, getattr(theirs, name), getattr(ours, name))
            else:
                yield f"{label}: absent"
    # Whatever else Ray marks as public, so that a new module cannot go unnoticed
    root = Path(importlib.import_module("ray").__file__).parent
    for file in (*root.glob("train/**/*.py"), *root.glob("air/**/*.py")):
        folder, module = ".".join(file.parent.relative_to(root).parts), file.stem
        path = folder if folder.startswith("train.") else f"{folder}.{module}"
        yield from (
            f"{path.removeprefix('train.')}.{name}: absent" for name in marked_public(file) if name not in compared
        )


print(json.dumps(sorted(set(differences()))))
