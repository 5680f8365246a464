"""Compiles the library behind TRAINWIRE_PORTS. Where that cannot be done, trainwire is built without it."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "trainwire/_ports/libtrainwire-ports.so.1"
SOURCE = Path(__file__).parent / "src"
_OPTIONS = ("-std=gnu11", "-O2", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden")


def compile_library(target: Path) -> None:
    compiler, extra = (shlex.split(os.environ.get(name, "")) for name in ("CC", "CFLAGS"))
    sources = sorted((SOURCE / LIBRARY).parent.glob("*.c"))
    subprocess.run([*(compiler or ["cc"]), *_OPTIONS, *extra, "-o", target, *sources, "-ldl"], check=True)


class LibraryHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            return
        self._scratch = tempfile.TemporaryDirectory()  # lasts until the wheel is written
        target = SOURCE / LIBRARY if version == "editable" else Path(self._scratch.name, "library")
        try:
            compile_library(target)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"TRAINWIRE_PORTS will not work, since its C library did not compile: {error}")
            return
        if version != "editable":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["force_include"][str(target)] = LIBRARY


if __name__ == "__main__":
    compile_library(SOURCE / LIBRARY)
