import json
import os
import re
import subprocess
import sys
import zipfile

import pytest

import trainwire
from tests.lab import networks
from tests.lab.ssh import start_sshd
from tests.support import ROOT, write
from trainwire._run.storage.pickles import load_stored, present_place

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
# The nearest that Linux comes to it. psutil is imported first, since it has another module for each system.
ON_MACOS = """
import fcntl, os, select, selectors, signal, socket, sys, sysconfig, psutil
linux_only = {
    os: "sched_getaffinity sched_setaffinity memfd_create pidfd_open pipe2 posix_fadvise posix_fallocate eventfd",
    fcntl: "F_SETSIG F_SETPIPE_SZ F_GETPIPE_SZ",
    select: "epoll POLLRDHUP",
    signal: "sigtimedwait sigwaitinfo SIGRTMIN SIGRTMAX",
    socket: "SO_PEERCRED SO_BINDTODEVICE SOCK_CLOEXEC TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_INFO",
}
for module, names in linux_only.items():
    for name in names.split():
        vars(module).pop(name, None)
sysconfig.get_config_vars()["EXT_SUFFIX"] = ".cpython-darwin.so"
sys.platform = "darwin"
from trainwire._cli.main import main
sys.exit(main())
"""
BIND = "import socket; print('port', socket.create_server(('{}', 0)).getsockname()[1])"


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
    result = python("-m", "trainwire", "exec", *ALONE, "--", sys.executable, "-c", BIND.format("127.0.0.1"), env=env)
    assert int(result.stdout.split()[1]) in range(20000, 21000), result.stderr


@pytest.fixture(scope="module")
def without_compiler(tmp_path_factory):
    return unpack_wheel(tmp_path_factory.mktemp("pure"), CC="no-such-compiler")


def test_a_client_on_macos_drives_linux_hosts_which_compile_the_library_themselves(without_compiler, lab):
    laptop, _ = networks.lan(lab)
    hosts = start_sshd(lab)
    write(laptop.path("/mnt/project/train.py"), BIND.format("0.0.0.0"))
    run = ["run", "--hosts", hosts, "--ports", "20000-20099", "train.py"]
    finished = laptop.run(["env", "-C", "/mnt/project", "python", "-c", ON_MACOS, *run], **without_compiler)
    assert (finished.code, len(re.findall(r"\] port 200\d\d$", finished.output, re.MULTILINE))) == (0, 2), (
        finished.output
    )


def test_without_a_compiler_the_build_succeeds_and_only_a_range_of_ports_is_refused(without_compiler):
    env = without_compiler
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


def test_stored_pickles_find_every_public_name_of_the_last_release():
    homes = json.loads((ROOT / "tests" / "data" / "homes-of-public-names.json").read_text())
    for module, names in homes.items():
        for name in names:
            home, present = present_place(module, name)
            source = (ROOT / "src" / home.replace(".", "/")).with_suffix(".py").read_text()
            assert re.search(rf"^(class|def) {present}\b", source, re.MULTILINE), (module, name)
    assert load_stored(b"ctrainwire._config.scaling\nScalingConfig\n.") is trainwire.ScalingConfig
