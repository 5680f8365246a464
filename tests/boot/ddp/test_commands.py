"""The switches reach the workers, under each way to start a job."""

import re
import subprocess
import sys

import pytest

from tests.hosts.test_tunnel import only_ssh_open
from tests.lab import networks
from tests.support import FLAGS, JOBS, assert_all_print
from trainwire._boot._trainwire_ddp.settings import DdpSettings, from_environment, suggest
from trainwire._cli.main import main

JOB = JOBS / "ddp_sums.py"


def copies_sent(finished):
    return float(re.search(r"COPIES (\S+)", finished.output)[1])


def test_run_sends_one_copy_between_hosts_of_unequal_size_through_a_range_of_ports(lab):
    networks.few_ports_open(lab)
    command = f"trainwire run {FLAGS} --master-port 20000 --nproc-per-node $((NODE_RANK + 1)) {JOB}"
    results = lab.run_each(command, TRAINWIRE_PORTS="20000-20999")
    assert_all_print(results, "MEAN 2.00 SHARED 4")
    assert 1 <= copies_sent(results[0]) < 1.2  # plain DDP's ring sends 4/3


@pytest.mark.parametrize(("flags", "shared"), [("", 4), ("--no-fast-ddp", 0)])
def test_one_switch_turns_it_off(tmp_path, flags, shared):
    command = [sys.executable, "-m", "trainwire", "run", "--workers=2", f"--storage-path={tmp_path}", *flags.split()]
    done = subprocess.run([*command, JOB], capture_output=True, text=True, timeout=120, check=True)
    assert f"MEAN 1.50 SHARED {shared}" in done.stdout
    assert "shared memory" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "shared", "copies"), [("", 0, 1.5), ("--fast-ddp", 4, 1), ("--compress fp16", 4, 0.5)]
)
def test_exec_has_it_only_when_asked(lab, flags, shared, copies):
    networks.lan(lab)
    results = lab.run_each(f"trainwire exec {flags} -- torchrun {FLAGS} --nproc-per-node 2 {JOB}")
    assert_all_print(results, f"MEAN 2.50 SHARED {shared}")
    assert copies <= copies_sent(results[0]) < copies + 0.2


@pytest.mark.slow
def test_a_flag_reaches_hosts_behind_ssh_tunnels(lab):
    hosts = only_ssh_open(lab)
    finished = lab.hosts[0].run(f"trainwire run --hosts {hosts} --tunnel --workers 4 --compress FP16 {JOB}")
    assert_all_print([finished], "MEAN 2.50 SHARED 4")
    assert copies_sent(finished) < 0.8


def test_variables_are_read_as_people_type_them():
    typed = {"TRAINWIRE_FAST_DDP": "Off", "TRAINWIRE_COMPRESS": " PowerSGD\r", "TRAINWIRE_SYNC_EVERY": ""}
    assert from_environment(typed, is_on_by_default=True) == DdpSettings(False, "powersgd", 1)
    assert from_environment({"TRAINWIRE_SYNC_EVERY": "20"}) == DdpSettings(True, "none", 20)
    assert not from_environment({}).is_on


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"TRAINWIRE_FAST_DDP": "2"}, "TRAINWIRE_FAST_DDP is '2', but must be 0 or 1"),
        ({"TRAINWIRE_COMPRESS": "zip"}, "must be one of none, fp16, powersgd"),
        ({"TRAINWIRE_SYNC_EVERY": "0"}, "must be a whole number of steps"),
        ({"TRAINWIRE_SYNC_EVERY": "5", "TRAINWIRE_COMPRESS": "fp16"}, "cannot be combined"),
    ],
)
def test_a_bad_variable_is_refused_before_anything_starts(monkeypatch, capsys, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["run", str(JOB)]) == 2
    assert cause in capsys.readouterr().err


def test_the_slower_the_link_the_stronger_the_setting_that_is_advised():
    assert suggest(0.9, 0.1) is None
    assert suggest(0.6, 0.4).flag == "--compress fp16"
    assert suggest(0.3, 0.7).flag == "--compress powersgd"
    assert suggest(0.05, 0.95).flag.startswith("--sync-every")
    assert 1 < suggest(0.5, 0.5, "--compress fp16").gain < 2
    assert suggest(0.1, 0.9, "--sync-every 20") is None
