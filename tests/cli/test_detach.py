import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.lab import networks
from tests.lab.ssh import HOME, start_sshd
from tests.support import JOBS, events_of, eventually, json_in, write
from trainwire._cli.main import build_parser
from trainwire._cli.runs import forward


def trainwire(tmp_path, *words):
    command = [sys.executable, "-m", "trainwire", *map(str, words)]
    return subprocess.run(
        command, env=os.environ | {"HOME": str(tmp_path)}, capture_output=True, text=True, timeout=100
    )


def test_a_run_on_this_machine_is_detached_stopped_resumed_and_followed_to_its_end(tmp_path):
    start = ["run", "--detach", "--name", "a", "--workers", "2", JOBS / "obedient.py", tmp_path]
    run = tmp_path / "trainwire_results" / "a"
    try:
        assert "detached. `trainwire attach a` follows it" in trainwire(tmp_path, *start).stderr
        eventually(lambda: events_of(run, "checkpoint"))
        assert "stopped; its latest checkpoint is" in trainwire(tmp_path, "stop", "a").stderr
        assert events_of(run, "checkpoint")[-1]["metrics"]["warned"]
        assert trainwire(tmp_path, "attach", "a").returncode == 1
        assert trainwire(tmp_path, *start).returncode == 0
    finally:
        (tmp_path / "finish").touch()
    attached = trainwire(tmp_path, "attach", "a")
    assert (attached.returncode, attached.stdout.splitlines()[-1]) == (0, "trainwire: finished")


def test_a_job_that_cannot_start_fails_before_it_is_detached(tmp_path):
    result = trainwire(tmp_path, "run", "--detach", "--workers=2", "--strategy=STRICT_SPREAD", JOBS / "obedient.py")
    assert (result.returncode, "STRICT_SPREAD needs 2 hosts" in result.stderr) == (2, True)


@pytest.mark.parametrize("tail", [0, 5])
def test_the_options_of_logs_reach_the_host_of_a_detached_run(tail):
    parser, record = build_parser(), SimpleNamespace(run_trainwire=lambda command, options: [command, "a", *options])
    given = parser.parse_args(["logs", "a", "-n", str(tail), "-f", "--rank", "1", "--json"])
    assert parser.parse_args(forward(record, "logs", given)) == given


def test_a_detached_run_outlives_the_laptop_and_is_brought_back_to_it(lab):
    laptop, first, second = networks.lan(lab, 3)
    start_sshd(lab)
    for host in (first, second):
        host.sh(f"rm {HOME}/.ssh/id_ed25519")  # only the laptop can log in
    write(laptop.path("/mnt/project/train.py"), (JOBS / "obedient.py").read_text())
    flags = "--detach --name a --max-restarts 1 --hosts node2,node3"
    start = f"cd /mnt/project; trainwire run {flags} train.py {laptop.folder}"
    assert "detached. `trainwire attach a`" in laptop.sh(start)
    assert not laptop.pids("Batch[M]ode")

    laptop.sh("ip link set eth0 down")
    run = first.path(f"{HOME}/trainwire_results/a")
    eventually(lambda: events_of(run, "checkpoint"))
    second.sh(f"kill -9 {next(one['pid'] for one in events_of(run, 'worker_started') if one['rank'] == 1)}")
    eventually(lambda: events_of(run, "recovered"))
    laptop.sh("ip link set eth0 up")

    status = json_in(laptop.sh("trainwire status a --json"))
    assert (status["state"], status["restarts"]) == ("running", 1)
    assert "stopped; its latest checkpoint is" in laptop.sh("trainwire stop a")
    whole, tail = (laptop.sh(f"trainwire logs a --json {more}") for more in ("", "--tail 0"))
    assert (whole.count('"event"') > 1, tail.count('"event"')) == (True, 1)
    eventually(lambda: not [pid for host in (first, second) for pid in host.pids("train[w]ire")])

    assert laptop.run("trainwire attach a").code == 1
    assert "detached." in laptop.sh(start)
    (laptop.folder / "finish").touch()
    assert "trainwire: finished" in laptop.sh("trainwire attach a")
    assert "rank1" in laptop.sh(f"ls {HOME}/trainwire_results/a/checkpoint_000000")
    assert json_in(laptop.sh("trainwire show a --json --html page.html"))["state"] == "finished"
