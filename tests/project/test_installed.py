"""As users get it: outside the checkout, under the oldest and the newest Python. The git URL gives the last commit."""

import functools
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.lab import networks
from tests.lab.ssh import start_sshd
from tests.support import JOBS, ROOT, json_in, require, write

pytestmark = pytest.mark.timeout(900)
UV = Path(sys.executable).with_name("uv")
OLDEST, NEWEST = "3.10", "3.13"


def output_of(*command, **options):
    finished = subprocess.run(command, capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    output_of("env", f"PYTHON={sys.executable}", ROOT / "scripts" / "wheel", "--installer=uv", "--outdir", folder)
    (built,) = folder.glob("*-py3-none-any.whl")
    return built


@pytest.fixture(scope="module")
def install(tmp_path_factory, wheel):
    require(shutil.which("micromamba") and UV.exists(), "needs micromamba and uv")
    folder = tmp_path_factory.mktemp("pythons")

    @functools.cache
    def install(version, source):
        base, python = folder / version, folder / f"{source}{version}" / "bin" / "python"
        if not base.exists():
            output_of(
                "micromamba",
                "create",
                "-qy",
                "-p",
                base,
                "--override-channels",
                "-c",
                "conda-forge",
                f"python={version}",
            )
        output_of(UV, "venv", "--python", base / "bin" / "python", python.parent.parent)
        url = wheel.as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
        output_of(UV, "pip", "install", "--python", python, f"trainwire[lightgbm] @ {url}", "scikit-learn", cwd=folder)
        return python

    return install


@pytest.mark.parametrize(("version", "source"), [(OLDEST, "wheel"), (NEWEST, "git")])
def test_it_trains_on_one_machine_and_over_ssh_within_a_range_of_ports(install, lab, version, source):
    python, (first, second) = install(version, source), networks.lan(lab)
    hosts = start_sshd(lab)
    networks.only_ports(second, "22, 20000-20099")
    shutil.copy(JOBS / "boosting.py", first.folder)
    for where in ("", f"TRAINWIRE_HOSTS={hosts} TRAINWIRE_PORTS=20000-20099"):
        output = first.sh(f"{where} {python} boosting.py lightgbm")
        assert ("2 workers on 2 hosts" if where else "2 workers on 1 host") in output
        outcome = json_in(output)
        assert (outcome["resumed_at"], outcome["rounds"]) == (4, 12)
        assert outcome["accuracy"][0] > 0.85


@pytest.mark.parametrize(("client", "hosts"), [(NEWEST, OLDEST), (OLDEST, NEWEST)])
def test_a_script_runs_on_hosts_whose_python_is_not_the_clients(install, lab, client, hosts):
    first, _ = networks.lan(lab)
    write(first.path("/mnt/project/train.py"), "import sys; print('Python {}.{}'.format(*sys.version_info))")
    command, python = install(client, "wheel").with_name("trainwire"), install(hosts, "wheel")
    output = first.sh(f"cd /mnt/project; {command} run --hosts {start_sshd(lab)} --python {python} train.py")
    assert output.count(f"] Python {hosts}") == 2


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_wheel_serves_an_old_linux_and_needs_no_compiler_on_macos(wheel, tmp_path, machine):
    with zipfile.ZipFile(wheel) as archive:
        library = archive.extract(f"trainwire/_net/ports/linux-{machine}/libtrainwire-ports.so.1", tmp_path)
    described = output_of("readelf", "--file-header", "--version-info", library)
    assert machine.replace("_", "-") in described.lower()
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", described))) <= 17
    for version in (OLDEST, NEWEST):
        target = ["--python-platform", f"{machine}-apple-darwin", "--python-version", version]
        output_of(UV, "pip", "install", *target, "--only-binary=:all:", "--target", tmp_path / version, wheel)
