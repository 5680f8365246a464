"""Pins each framework as soon as it is imported.

A folder of trainwire that is named after a framework takes part by holding `_on_import.py`, with `pin(module)`. Like
the modules here, that file may import only the standard library and its framework.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

# The address that was chosen for this host.
ADDRESS_VARIABLE = "TRAINWIRE_ADDRESS"

_HERE = os.path.dirname(os.path.abspath(__file__))
_file_listeners: dict[str, list[Callable[..., None]]] = {}


def pin_frameworks() -> None:
    """`pin` may be called more than once for a module."""
    root = os.path.dirname(_HERE)
    files = {name: os.path.join(root, name, "_on_import.py") for name in os.listdir(root)}
    files["torch.distributed"] = os.path.join(_HERE, "_trainwire_torch.py")
    for name, file in files.items():
        if os.path.isfile(file):
            when_imported(name, functools.partial(_pin, file=file))
    if os.environ.keys() & {"TRAINWIRE_FAST_DDP", "TRAINWIRE_COMPRESS", "TRAINWIRE_SYNC_EVERY"}:
        when_imported("torch.nn.parallel.distributed", lambda module: ddp_installer().install(module))
    if os.environ.keys() & {"TRAINWIRE_SHARD_WITHIN_HOST", "TRAINWIRE_COMPRESS", "TRAINWIRE_SYNC_EVERY"}:
        from ._trainwire_sharding import follow_fsdp

        follow_fsdp()
    if "TRAINWIRE_FABRIC" in os.environ:
        from ._trainwire_nccl import watch_network
        from ._trainwire_torch import before_first_group

        when_imported("torch.distributed", functools.partial(before_first_group, then=watch_network))


def when_imported(name: str, then: Callable[[Any], None]) -> None:
    """Calls `then` with the module: now if it is imported already, or else right after it has run."""
    if sys.modules.get(name):
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatch(name, then))


def on_file_event(event: str, hear: Callable[..., None]) -> None:
    """Calls `hear` with the arguments of Python's audit event, such as "open". One hook serves all."""

    def hear_event(name: str, arguments: tuple[Any, ...]) -> None:
        if name in _file_listeners:
            for listener in _file_listeners[name]:
                listener(*arguments)

    if not _file_listeners:
        sys.addaudithook(hear_event)
    _file_listeners.setdefault(event, []).append(hear)


class _ImportWatch:
    """It stays until the module is run: libraries look a framework up without importing it, to see if it is there."""

    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name = name
        self._then = then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self not in sys.meta_path:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or not spec.has_location:
            return spec
        execute = spec.loader.exec_module

        def execute_and_tell(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # a zip file's modules share one loader
                self._then(module)

        spec.loader.exec_module = execute_and_tell
        return spec


def _pin(module: Any, file: str) -> None:
    spec: Any = importlib.util.spec_from_file_location(f"_trainwire_pin_{module.__name__.partition('.')[0]}", file)
    pinner = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(pinner)
    pinner.pin(module)


def ddp_installer() -> Any:
    """Its package has one name in a process, however this module was imported."""
    if "_trainwire_ddp" not in sys.modules:
        file = os.path.join(_HERE, "_trainwire_ddp", "__init__.py")
        spec: Any = importlib.util.spec_from_file_location("_trainwire_ddp", file)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return importlib.import_module("_trainwire_ddp.install")
