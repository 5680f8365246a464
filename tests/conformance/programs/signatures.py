"""Prints each way in which trainwire's public names and signatures fall short of Ray Train's, as a JSON list."""

import dataclasses
import enum
import importlib.util
import inspect
import json

MODULES = ["", ".torch", ".tensorflow", ".collective", ".lightning"]
MODULES += [".huggingface.transformers"] if importlib.util.find_spec("transformers") else []


def parameters(function):
    try:
        found = inspect.signature(function).parameters
    except ValueError:  # a class with a built-in constructor
        return {}
    return {name: p for name, p in found.items() if name[0] != "_" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def positions(found):
    return [name for name, parameter in found.items() if parameter.kind != parameter.KEYWORD_ONLY]


def shown(default):
    return default.name if isinstance(default, enum.Enum) else repr(default)


def compare_calls(name, theirs, ours):
    theirs, ours = parameters(theirs), parameters(ours)
    for argument, parameter in theirs.items():
        if argument not in ours:
            yield f"{name}({argument}): absent"
        elif parameter.default is not parameter.empty and shown(parameter.default) != shown(ours[argument].default):
            yield f"{name}({argument}): default"
    for argument, parameter in ours.items():
        if argument not in theirs and parameter.default is parameter.empty:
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


def differences():
    for suffix in MODULES:
        theirs, ours = (importlib.import_module(package + suffix) for package in ("ray.train", "trainwire"))
        for name in theirs.__all__:
            label = f"{suffix}.{name}".lstrip(".")
            if name in ours.__all__:
                yield from compare(label, getattr(theirs, name), getattr(ours, name))
            else:
                yield f"{label}: absent"


print(json.dumps(sorted(set(differences()))))
