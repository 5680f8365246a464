"""Puts the library behind TRAINWIRE_PORTS into the wheel.

A plain build compiles it for this machine, or goes without it. With PORTABLE_WHEEL=1, Zig compiles it for each
processor in MACHINES and an old glibc, and the one wheel installs anywhere.
"""

import os
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MACHINES = ("x86_64", "aarch64")
GLIBC = "2.17"
SOURCE = Path(__file__).parent / "src"
_IS_PORTABLE = bool(os.environ.get("PORTABLE_WHEEL"))
_BUILD = runpy.run_path(str(SOURCE / "trainwire/_net/ports/build.py"))
compile_library, library_for = _BUILD["compile_library"], _BUILD["library_for"]


class LibraryHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return ["ziglang"] if _IS_PORTABLE else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()  # lasts until the wheel is written
        if _IS_PORTABLE:
            for machine in MACHINES:
                zig = [sys.executable, "-m", "ziglang", "cc", "-s", "-target", f"{machine}-linux-gnu.{GLIBC}"]
                self._include(library_for("linux", machine), zig, build_data)
        elif sys.platform == "linux":
            try:
                if version == "editable":
                    compile_library(library_for())
                else:
                    self._include(library_for(), [], build_data)
                    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                    build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            except (OSError, subprocess.SubprocessError) as error:
                self.app.display_warning(f"TRAINWIRE_PORTS will not work, since its C library did not compile: {error}")

    def _include(self, library: Path, compiler: list[str], build_data: dict[str, Any]) -> None:
        built = Path(self._scratch.name, library.parent.name)
        compile_library(built, compiler)
        build_data["force_include"][str(built)] = str(library.relative_to(SOURCE))


if __name__ == "__main__":
    compile_library(library_for())
