"""No worker is forked from a process that has started CUDA. A small library stands in for the driver."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import require, write

# Makes PyTorch's Python code take the paths of a CUDA build. Every call into its CUDA runtime starts the driver.
AS_A_CUDA_BUILD = """
    import ctypes, os, sys

    def start_driver(*_):
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        assert driver.cuInit(0) == 0, "Cannot re-initialize CUDA in forked subprocess"
        driver.cuDeviceGetCount(ctypes.byref(count))
        return count.value

    def runtime_call(name):
        if name.startswith("_cuda_") and name not in ("_cuda_isInBadFork", "_cuda_CUDAAllocator"):
            return start_driver
        raise AttributeError(name)

    class Finder:
        def find_spec(self, name, *_):
            if name == "torch.cuda":
                os.environ["TORCH_IMPORTED_IN"] = str(os.getpid())
                sys.modules["torch._C"].__getattr__ = runtime_call
                sys.modules["torch._C"]._has_cuda = True
                sys.modules["torch.version"].cuda = "13.0"
            if name == os.environ.get("STARTS_CUDA"):
                start_driver()

    sys.meta_path.insert(0, Finder())
    if os.environ.get("STARTS_CUDA") == "sitecustomize":
        start_driver()
"""
SCRIPT = """
    import os, torch

    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2"
    is_forked = os.environ["TORCH_IMPORTED_IN"] != str(os.getpid())
    print(f"forked: {is_forked}; GPUs: {torch._C._cuda_getDeviceCount()} and {torch.cuda.device_count()}")
"""
FUNCTION = """
    import os, trainwire, trainwire.torch

    def train():
        import torch, torch._dynamo

        exec(open("script.py").read())

    variables = {"PYTHONPATH": os.getcwd() + "/hooks", "LD_LIBRARY_PATH": os.getcwd()}
    config = trainwire.RunConfig(storage_path="runs", worker_runtime_env={"env_vars": variables})
    trainwire.torch.TorchTrainer(train, run_config=config).fit()
"""


@pytest.fixture
def output_of(tmp_path):
    require(shutil.which("cc"), "needs a C compiler")
    source = Path(__file__).with_name("cuda_driver.c")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", tmp_path / name, source], check=True)
    write(tmp_path / "hooks/sitecustomize.py", AS_A_CUDA_BUILD)
    write(tmp_path / "script.py", SCRIPT)
    write(tmp_path / "function.py", FUNCTION)

    def run(*command, **variables):
        if command[0] == "trainwire":
            paths = [f"--env=PYTHONPATH={tmp_path}/hooks", f"--env=LD_LIBRARY_PATH={tmp_path}"]
            command = (*command[:2], "--storage-path=runs", *paths, *command[2:])
        env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | variables
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_fork_servers_imports_neither_start_cuda_nor_fix_the_visible_gpus(output_of):
    assert "forked: True; GPUs: 3 and 3" in output_of("python", "function.py")


def test_a_script_can_choose_its_gpus_after_importing_torch(output_of):
    assert "forked: True; GPUs: 3 and 3" in output_of("trainwire", "run", "script.py")


def test_each_worker_imports_for_itself_where_an_import_starts_cuda(output_of):
    assert "forked: False; GPUs: 4" in output_of("trainwire", "run", "script.py", STARTS_CUDA="torch.nn")


def test_each_worker_is_a_new_python_where_pythons_own_start_starts_cuda(output_of, tmp_path):
    write(tmp_path / "plain.py", "import sitecustomize, trainwire; print('GPUs:', sitecustomize.start_driver())")
    output = output_of("trainwire", "run", "--workers=2", "plain.py", STARTS_CUDA="sitecustomize")
    assert output.count("GPUs: 4") == 2
