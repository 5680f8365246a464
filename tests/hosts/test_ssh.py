"""A laptop that reaches two hosts only through a bastion, by its ssh config. No two of them share a folder."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest

from tests.lab import Lab, unavailable
from tests.lab.ssh import HOME, start_sshd
from tests.support import JOBS, json_in, require, write

WHERE = """
    import json, os, socket, sys
    files = sorted(os.path.relpath(os.path.join(parent, name)) for parent, _, names in os.walk(".") for name in names)
    seen = {"host": socket.gethostname(), "python": sys.executable, "files": files, "token": os.environ.get("TOKEN")}
    print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def site():
    require(not unavailable(), unavailable())
    with Lab() as lab:
        laptop, bastion = lab.host("laptop"), lab.host("bastion")
        lab.plug(laptop, "wlan0", "outside", "10.70.0.2/24")
        lab.plug(bastion, "eth0", "outside", "10.70.0.1/24")
        lab.plug(bastion, "eth1", "lan", "10.77.0.254/24")
        for number in (1, 2):
            lab.plug(lab.host(f"node{number}"), f"ens{number}", "lan", f"10.77.0.{number}/24")
        start_sshd(lab)
        config = "Host gpu2\nHostName 10.77.0.2\nHost gpu* alias*\nHostName 10.77.0.1\nProxyJump 10.70.0.1\n"
        laptop.path(f"{HOME}/.ssh/config").write_text(config)
        # Start-up files that print, with no final newline
        lab.hosts[2].path(f"{HOME}/.ssh/rc").write_text("printf 'Welcome'; echo 'You have mail' >&2")
        yield lab


def project(site, name, **files):
    for file, text in files.items():
        write(site.hosts[0].path(f"/mnt/{name}/{file}"), text)
    return lambda command, **env: site.hosts[0].run(f"cd /mnt/{name}; {command}", **env)


def said_by(rank, result):
    assert result.code == 0, result.output
    return json.loads(re.search(rf"^\[rank {rank}\] (.*)", result.output, re.MULTILINE)[1])


def bare_python(folder):
    """An environment with nothing in it."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin" / "python"


def test_a_laptop_without_pytorch_trains_on_hosts_behind_a_bastion(site):
    in_project = project(site, "sum", **{"train.py": (JOBS / "torch_sum.py").read_text()})
    hidden = "import sys; sys.modules['torch'] = None; from trainwire._cli.main import main; sys.exit(main())"
    result = in_project(f'python -c "{hidden}" run --hosts "gpu[1-2]" train.py')
    assert (result.code, result.output.count("SUM 3 of 2")) == (0, 2), result.output
    assert "2 workers on 2 hosts, over ens1 and ens2" in result.output
    assert not [pid for host in site.hosts for pid in host.pids("_agent.[s]tdio")]


def test_the_folder_and_a_variable_that_is_asked_for_reach_the_hosts(site):
    in_project = project(site, "folder", **{"where.py": WHERE, "sub/old.txt": ""})
    seen = said_by(1, in_project("trainwire run --env TOKEN where.py", TOKEN="s3 cret'", TRAINWIRE_HOSTS="gpu1,gpu2"))
    assert (seen["host"], seen["token"], seen["files"]) == ("node2", "s3 cret'", ["sub/old.txt", "where.py"])


def test_a_trainer_leaves_its_checkpoint_on_the_laptop_and_needs_nothing_installed_on_the_hosts(site, tmp_path):
    python = bare_python(tmp_path / "bare")
    script = f"""
        import pathlib, socket, sys, tempfile, trainwire
        from trainwire._supervisor.trainer import Trainer

        def train():
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, socket.gethostname()).write_bytes(bytes(9_000_000))
                trainwire.report({{}}, trainwire.Checkpoint(folder))
            return sys.executable

        software = {{"py_executable": "{python}"}}
        run = trainwire.RunConfig("a", "runs", hosts=["gpu1", "gpu2"], worker_runtime_env=software)
        print(Trainer(train, scaling_config=trainwire.ScalingConfig(num_workers=2), run_config=run).fit().return_value)
    """
    result = project(site, "trainer", **{"main.py": script})("python main.py; ls runs/a/checkpoint_000000")
    assert result.output.split()[-3:] == [str(python), "node1", "node2"], result.output


def test_requirements_are_built_once_into_an_environment(site, tmp_path):
    with zipfile.ZipFile(wheel := tmp_path / "flavour-1-py3-none-any.whl", "w") as archive:
        archive.writestr("flavour.py", "NAME = 'mint'")
        archive.writestr("flavour-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: flavour\nVersion: 1\n")
        archive.writestr("flavour-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("flavour-1.dist-info/RECORD", "")
    uv = os.path.join(os.path.dirname(sys.executable), "uv")
    require(os.path.exists(uv), "needs uv")
    site.hosts[2].sh(f"mkdir -p {HOME}/.local/bin; ln -s {uv} {HOME}/.local/bin/uv")
    files = {"taste.py": "import flavour; print(flavour.NAME)", "needs.txt": f"# ours\r\n--no-index\r\n{wheel}\r\n"}
    in_project = project(site, "requirements", **files, **{"bad.txt": "--no-index\nno-such-thing\n"})
    outputs = [in_project("trainwire run --hosts gpu1 --requirements needs.txt taste.py").output for _ in range(2)]
    assert [("[rank 0] mint" in one, "building an environment" in one) for one in outputs] == [
        (True, True),
        (True, False),
    ]
    assert "no-such-thing" in in_project("trainwire run --hosts gpu1 --requirements bad.txt taste.py").output


def test_hosts_that_cannot_be_used_are_named_with_their_reasons(site, tmp_path):
    in_project = project(site, "refusals", **{"where.py": WHERE, "train.py": "import torch"})
    result = in_project("trainwire run --hosts gpu1,nobody@gpu2,10.70.0.1:23 where.py")
    assert result.code == 1
    assert "Cannot use nobody@gpu2: nobody@10.77.0.2: Permission denied" in result.output
    assert "Cannot use 10.70.0.1:23: ssh: connect to host 10.70.0.1 port 23: Connection refused" in result.output

    spared = in_project("trainwire run --hosts nobody@gpu1,gpu2 --workers 1 where.py")
    assert said_by(0, spared)["host"] == "node2"
    assert "warning: cannot use nobody@gpu1" in spared.output

    python = bare_python(tmp_path / "bare")
    lacking = in_project(f"trainwire run --hosts gpu1 --python {python} train.py").output
    assert f"{python} lacks torch. Name the right one with --python" in lacking

    known = f"{HOME}/.ssh/known_hosts"
    try:
        unknown = in_project(f"mv {known} {known}.kept; trainwire run --hosts 10.70.0.1 where.py")
    finally:
        in_project(f"mv {known}.kept {known}")
    assert "Cannot use 10.70.0.1: Host key verification failed." in unknown.output


def test_plan_gives_each_gpu_a_worker_and_the_doctor_examines_the_hosts(site):
    in_project = project(site, "plan", hosts="gpu1 slots=3\ngpu2\n")
    plan = json_in(in_project("trainwire plan --hostfile hosts --json").output)
    assert [(host["name"], host["ranks"]) for host in plan["hosts"]] == [("node1", [0, 1, 2]), ("node2", [3])]

    for host, gpus in zip(site.hosts[2:], ("0\\n1", "0\\n1\\n2"), strict=True):
        host.sh(
            f"mount -t tmpfs tmpfs /usr/local/bin; cd /usr/local/bin; printf '#!/bin/sh\necho \"{gpus}\"' >nvidia-smi"
        )
        host.sh("chmod +x /usr/local/bin/nvidia-smi")
    try:
        plan = json_in(in_project("trainwire plan --hosts gpu1,gpu2 --json").output)
    finally:
        for host in site.hosts[2:]:
            host.sh("umount /usr/local/bin")
    assert [host["ranks"] for host in plan["hosts"]] == [[0, 1], [2, 3, 4]]

    report = json_in(in_project("trainwire doctor --hosts gpu1,gpu2 --json").output)
    assert [host["addresses"][0]["ip"] for host in report["choice"]] == ["10.77.0.1", "10.77.0.2"]


@pytest.mark.slow
def test_forty_logins_stay_within_the_bastions_limit(site):
    plan = json_in(project(site, "many", a="")("trainwire plan --hosts 'alias[1-40]' --json").output)
    assert len(plan["hosts"]) == 1  # all forty lead to one machine, and a login that failed would end the command
