import importlib
import os
import subprocess
import sys
import zipfile

import trainwire
from tests.support import ROOT, write

ALONE = ("--nnodes=1", "--node-rank=0", "--master-addr=localhost")
NOTEBOOK = """
import sys
sys.modules["ray"] = None  # as if it were not installed
import trainwire.torch
def make(offset):
    return lambda config: config["start"] + offset
print(trainwire.__file__, trainwire.torch.TorchTrainer(make(2), train_loop_config={"start": 40}).fit().return_value)
assert "torch" not in sys.modules
"""


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def test_importing_trainwire_or_asking_for_help_loads_no_framework():
    heavy = "{'torch', 'tensorflow', 'jax', 'jinja2', 'ray', 'numpy'}"
    result = python(
        "-c",
        "import sys, trainwire.torch, trainwire.tensorflow, trainwire.jax, trainwire._cli.main;"
        f"print({heavy} & set(sys.modules))",
    )
    assert result.stdout == "set()\n"


def unpack_wheel(folder, **env):
    built = python("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT, env=os.environ | env)
    assert built.returncode == 0, built.stderr
    assert python("-m", "twine", "check", "--strict", *folder.glob("*.whl")).returncode == 0
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return {"PYTHONPATH": str(folder / "site")}


def test_the_wheel_carries_the_library_for_a_range_of_ports_to_any_folder(tmp_path):
    env = unpack_wheel(tmp_path / "with space") | {"TRAINWIRE_PORTS": "20000-20999"}
    bind = "import socket; print(socket.create_server(('127.0.0.1', 0)).getsockname()[1])"
    result = python("-m", "trainwire", "exec", *ALONE, "--", sys.executable, "-c", bind, env=env)
    assert int(result.stdout) in range(20000, 21000), result.stderr


def test_without_a_compiler_the_build_succeeds_and_only_a_range_of_ports_is_refused(tmp_path):
    env = unpack_wheel(tmp_path, CC="no-such-compiler")
    assert python("-m", "trainwire", "exec", *ALONE, "--", sys.executable, "-V", env=env).returncode == 0
    refused = python("-m", "trainwire", "exec", "--ports=20000-20999", *ALONE, "--", sys.executable, "-V", env=env)
    assert refused.returncode == 1
    assert "library-missing" in refused.stderr


def test_a_built_wheel_trains_a_closure_from_standard_input_without_ray(tmp_path):
    unpack_wheel(tmp_path)
    write(tmp_path / "site" / "ray.py", "raise ImportError('workers have no Ray either')")
    result = python(
        "-", input=NOTEBOOK, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site"), "HOME": str(tmp_path)}
    )
    assert (result.returncode, result.stdout) == (0, f"{tmp_path}/site/trainwire/__init__.py 42\n"), result.stderr


def test_public_names_stay_where_users_pickles_look_for_them():
    homes = {
        "_config.scaling": "ScalingConfig",
        "_config.run": "RunConfig FailureConfig CheckpointConfig",
        "_config.network": "NetworkConfig",
        "_control.callbacks": "UserCallback",
        "_control.datasets": "DataConfig",
        "_storage.checkpoint": "Checkpoint CheckpointUploadMode CheckpointConsistencyMode ReportedCheckpoint",
        "_storage.result": "Result",
        "_worker.context": "report get_context get_checkpoint get_dataset_shard get_preemption_info",
    }
    for home, names in homes.items():
        for name in names.split():
            assert getattr(importlib.import_module(f"trainwire.{home}"), name) is getattr(trainwire, name)
