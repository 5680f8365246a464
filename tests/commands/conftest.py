import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import write


class Project:
    """A folder on this machine, with a home of its own."""

    def __init__(self, folder):
        self.root, self.runs = folder / "project", folder / "trainwire_results"
        self.root.mkdir()
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.env = os.environ | {"HOME": str(folder), "PATH": path}
        self.env.pop("XDG_CACHE_HOME", None)

    def write(self, name, text):
        return write(self.root / name, text.lstrip("\n"))

    def start(self, *words, stdin=subprocess.DEVNULL, **env):
        command = [sys.executable, "-m", "trainwire", *map(str, words)]
        streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=self.root, env=self.env | env, text=True, **streams)

    def run(self, *words, typed="", **env):
        with self.start(*words, stdin=subprocess.PIPE, **env) as process:
            try:
                output, _ = process.communicate(typed, timeout=200)
            finally:
                process.kill()
        return process.returncode, output


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
