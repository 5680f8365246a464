import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, write
from trainwire._agent import resources
from trainwire._agent.resources import visible_gpus
from trainwire._hosts.provider import number_devices, share_out


@pytest.mark.parametrize(
    ("workers", "each", "devices"),
    [
        (2, 1, [(0,), (1,)]),
        (2, 2, [(0, 1), (2, 3)]),
        (4, 1 / 3, [(0,), (0,), (0,), (1,)]),
        (3, 2, None),
        (5, 0.6, None),
    ],
)
def test_gpus_are_shared_out_and_numbered_from_zero(workers, each, devices):
    shares = share_out(["4", "5", "GPU-ab", "7"], workers, each)
    assert (shares and number_devices(shares)[1]) == devices


@pytest.mark.parametrize(
    ("value", "gpus"), [("2, GPU-ab", ["2", "GPU-ab"]), ("", []), ("1,-1,2", ["1"]), ("0,1,0", [])]
)
def test_cuda_visible_devices_is_respected(machine, monkeypatch, value, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert visible_gpus() == gpus


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A folder that stands in for a machine's devices and drivers. It has none yet."""
    monkeypatch.setattr(resources, "_DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(resources, "_AMD_NODES", tmp_path / "nodes")
    for name in [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    write(tmp_path / "bin/nvidia-smi", "#!/bin/sh\nexit 9").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return tmp_path


def add_amd_gpus(machine):
    """The kernel lists a CPU and five GPUs, of which this container has four."""
    write(machine / "dev/kfd", "")
    for node, minor in enumerate([0, 128, 129, 130, 131, 132]):
        write(machine / f"nodes/{node}/properties", f"simd_count {minor and 440}\ndrm_render_minor {minor}\n")
    for minor in (128, 129, 131, 132):
        write(machine / f"dev/dri/renderD{minor}", "")


@pytest.mark.parametrize(
    ("lists", "gpus"),
    [
        ({}, "0,1,2,3"),
        ({"HIP": "3,1", "CUDA": "0"}, "3,1"),
        ({"CUDA": "2,3,4"}, "2,3"),
        ({"HIP": ""}, ""),
        ({"ROCR": "2,3"}, "0,1"),
        ({"ROCR": "2,3", "CUDA": "2,3"}, "0,1"),
        ({"ROCR": "GPU-ab,GPU-cd", "HIP": "1"}, "1"),
    ],
)
def test_amds_gpus_are_counted_and_numbered_as_hip_does(machine, lists, gpus):
    add_amd_gpus(machine)
    (machine / "rocm").mkdir()
    assert ",".join(visible_gpus({f"{kind}_VISIBLE_DEVICES": value for kind, value in lists.items()})) == gpus


def test_amds_gpus_count_only_where_something_can_use_them(machine, monkeypatch):
    add_amd_gpus(machine)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.syspath_prepend(write(machine / "site/torch/__init__.py", "raise SystemExit").parents[1])
    assert visible_gpus() == []
    write(machine / "site/torch/lib/libtorch_hip.so", "")
    assert len(visible_gpus()) == 4


def test_nvidias_gpus_are_counted_as_cuda_does(machine):
    def smi(rows):
        write(machine / "bin/nvidia-smi", f"#!/bin/sh\nprintf '{rows}'")

    source = ROOT / "tests/agent/cuda_driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", machine / "libcuda.so.1", source], check=True)
    driver = {"LD_LIBRARY_PATH": str(machine)}
    write(machine / "dev/nvidiactl", "")
    assert len(visible_gpus(driver)) == 4, "a container in which nvidia-smi does not run"
    smi("0, Enabled\\n")
    assert len(visible_gpus(driver)) == 4, "MIG"
    smi("0, Disabled\\n1, [N/A]\\n")
    assert visible_gpus(driver) == ["0", "1"]
    assert visible_gpus({"CUDA_VISIBLE_DEVICES": "1,2,3", "ROCR_VISIBLE_DEVICES": "1,2,3"}) == ["1"]


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ("--nproc-per-node=auto", ["0 3 5,6,7", "1 3 5,6,7", "2 3 5,6,7"]),
        ("--workers=2 --gpus=1", ["0 2 5,6", "1 2 5,6"]),
        ("--workers=1 --gpus=1 --env=HIP_VISIBLE_DEVICES=2,3", ["0 1 2"]),
    ],
)
def test_workers_get_amds_gpus_by_the_variable_that_hip_reads_first(machine, options, seen):
    script = write(machine / "a.py", "import os; print(*map(os.getenv, ['RANK', 'WORLD_SIZE', 'HIP_VISIBLE_DEVICES']))")
    command = [sys.executable, "-m", "trainwire", "run", f"--storage-path={machine}", *options.split(), script]
    environ = {**os.environ, "HIP_VISIBLE_DEVICES": "5,6,7"}
    output = subprocess.run(command, env=environ, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert sorted(re.findall(r"\[rank \d\] (.*)", output)) == seen
