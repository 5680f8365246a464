"""Completion, in the real shells. CI has only bash, so the others run where they are installed."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

LINES = ("trainwire sta", "trainwire logs --fo", "trainwire show res")
SCRIPTS = {
    "bash": """
        eval "$(trainwire completion bash)"
        function=$(complete -p trainwire | sed 's/.*-F //; s/ .*//')
        for COMP_LINE in "$@"; do COMP_POINT=${#COMP_LINE}; $function trainwire; echo $COMPREPLY; done
    """,
    "fish": """
        trainwire completion fish | source
        for line in $argv[2..]; complete -C $line | cut -f 1; end
    """,
}


@pytest.mark.parametrize("shell", SCRIPTS)
def test_commands_options_and_run_names_are_completed(tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    for name in ("resnet", "res\udcff"):
        shutil.copytree(ROOT / "tests" / "data" / "run-format-1", tmp_path / "trainwire_results" / name)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = os.environ | {"HOME": str(tmp_path), "PATH": path}
    command = [shell, "-c", SCRIPTS[shell], shell, *LINES]
    result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == ["status", "--follow", "resnet"], result.stderr
