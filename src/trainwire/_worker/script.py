"""What a worker runs: a function with its config, or an unmodified script or module."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class WithConfig:
    """Run directories hold pickles of this, so it must keep its name and its place."""

    function: Callable[[Any], Any]
    config: Any

    def __call__(self) -> Any:
        return self.function(self.config)


def run_script(path: str, arguments: Sequence[str]) -> None:
    # On another host, the script's folder may have been unpacked elsewhere.
    beside = os.path.join(sys.path[0], os.path.basename(path))
    path = beside if os.path.isfile(beside) else os.path.abspath(path)
    sys.path[0] = os.path.dirname(path)
    sys.argv[:] = [path, *arguments]
    runpy.run_path(path, run_name="__main__")


def run_module(name: str, arguments: Sequence[str]) -> None:
    sys.argv[:] = [name, *arguments]
    runpy.run_module(name, run_name="__main__", alter_sys=True)
