import importlib.util
import subprocess
import sys

import pytest

from tests.support import write
from trainwire._hosts.launchers.scripts import BUILT_ON_TORCH, HARMLESS, MAX_BYTES, scan_module, scan_script

SETS = "import os; os.environ['A'] = '1'"


@pytest.fixture
def scan(tmp_path, monkeypatch):
    def scan(script, **files):
        for name, text in files.items():
            write(tmp_path / f"{name.replace('_in_', '/')}.py", text)
        monkeypatch.syspath_prepend(tmp_path)
        return scan_script(write(tmp_path / "train.py", script))

    return scan


@pytest.mark.parametrize(
    "start",
    [
        "import argparse, os, sys\nimport numpy as np\nfrom tqdm import tqdm",
        "import os\nrank = int(os.environ['RANK']) + int(os.environ.get('A', 0)) + ('B' in os.environ)",
        "from os import environ\nprint(environ['RANK'], environ.copy())",
        "import os, sys\nprint(os.path.join(sys.argv[0], 'a'), file=sys.stderr)",
        "def test(model): model.eval()",
        "import model",
    ],
)
def test_an_ordinary_script_raises_no_doubt(scan, start):
    found = scan(f"{start}\nimport torch", model="from torch import nn\nimport train")
    assert (found.obstacle, found.uses_torch) == ("", True)


@pytest.mark.parametrize(
    "start",
    [
        SETS,
        "import os; os.environ.setdefault('A', '1')",
        "import os; del os.environ['A']",
        "import os; os.environ |= {'A': '1'}",
        "import os; env = os.environ",
        "import os; getattr(os, 'environ')['A'] = '1'",
        "from os import environ as env",
        "from os import *; environb[b'A'] = b'1'",
        "from os import putenv as put",
        "import os; os.sched_setaffinity(0, [0])",
        "import sys as system; system.path.insert(0, 'vendor')",
        "from sys import path",
        "import sys; assert 'torch' not in sys.modules",
        "import ctypes; ctypes.CDLL('libgomp.so.1')",
        "exec(open('settings').read())",
        "import importlib; importlib.import_module('settings')",
        "import settings",
        "from kit import inner",
        "import kit.outer",
        "import loose.settings",
        "import only_on_the_workers",
        "import yaml",
        "import msgspec",
        f"if False:\n    import torch\n{SETS}",
        f"def later():\n    import torch\n{SETS}",
        f"if False:\n    import model\n{SETS}",
        "no Python at all",
        pytest.param("#" * MAX_BYTES, id="too long"),
    ],
)
def test_whatever_could_change_the_import_raises_a_doubt(scan, start):
    files = {"kit_in___init__": "", "kit_in_inner": SETS, "kit_in_outer": "from . import inner"}
    files |= {"settings": SETS, "loose_in_settings": SETS, "yaml": SETS, "model": "import torch"}
    found = scan(f"{start}\nimport torch", **files)
    assert found.obstacle
    assert not found.has_imported_torch


@pytest.mark.parametrize("start", ["import torch.nn", "from torch import nn", "import model"])
def test_a_change_after_the_import_is_told_apart(scan, start, tmp_path):
    found = scan(f"{start}\n{SETS}", model="import torch")
    assert (found.obstacle, found.has_imported_torch) == (f"{tmp_path}/train.py:2 uses environ", True)


def test_a_file_that_pytorch_would_import_in_place_of_a_standard_module_raises_a_doubt(scan):
    assert scan("import torch", profile="").obstacle == "profile.py hides a standard module"


def test_a_module_is_read_after_its_packages_and_none_is_run(tmp_path, monkeypatch):
    write(tmp_path / "kit" / "__init__.py", f"raise SystemExit\n{SETS}")
    write(tmp_path / "kit" / "train.py", "import torch")
    monkeypatch.syspath_prepend(tmp_path)
    found = scan_module("kit.train")
    assert (found.obstacle, found.has_imported_torch) == (f"{tmp_path}/kit/__init__.py:2 uses environ", False)


@pytest.mark.slow
@pytest.mark.parametrize("library", sorted(HARMLESS | BUILT_ON_TORCH))
def test_a_library_that_is_not_read_sets_no_variable_that_pytorchs_import_reads(library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    code = f"import os; before = {{*os.environ.items()}}; import {library}; print(*dict(os.environ.items() - before))"
    changed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    # The first is read at each call, and PyTorch itself sets the second.
    assert set(changed.split()) <= {"PYTORCH_NVML_BASED_CUDA_CHECK", "TORCHINDUCTOR_CACHE_DIR"}
