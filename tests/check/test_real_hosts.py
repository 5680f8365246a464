"""The check on real hosts, with real Gloo. The faults are in the network, so the check cannot know of them."""

import json
import re

import pytest

from tests.hosts.test_tunnel import only_ssh_open
from tests.lab import networks
from tests.lab.defects import corrupt, throttle
from tests.lab.joined import Pods
from tests.lab.ssh import start_sshd
from tests.support import DOCTOR, JOBS, events_of, json_in, write

SUM = JOBS / "torch_sum.py"


def run_over_ssh(lab, storage, *options):
    command = ["trainwire", "run", "--hosts", start_sshd(lab), "--storage-path", storage, "--name", "run", *options]
    result = lab.hosts[0].run([*command, SUM])
    assert result.code == 0, result.output
    return result.output


def test_a_run_leaves_out_the_excluded_host_and_the_one_with_wrong_sums(lab, tmp_path):
    hosts = networks.lan(lab, 4, mbit=400)
    corrupt(hosts[1])
    output = run_over_ssh(lab, tmp_path, "--check", "--exclude", "NODE4.example.org,gone")
    assert re.findall(r"setting (\w+) aside, because it (gives wrong results)", output) == [
        ("node2", "gives wrong results")
    ]
    assert "names gone, but there is no such host" in output
    assert "SUM 3 of 2" in output
    assert [event["host"] for event in events_of(tmp_path / "run", "worker_placed")] == ["node1", "node3"]
    assert {event["attempt"] for event in events_of(tmp_path / "run", "attempt_started")} == {0}


def test_the_doctor_names_the_slow_host_within_a_range_of_ports(lab):
    hosts = networks.lan(lab, 3, mbit=400)
    for host in hosts:
        networks.only_ports(host, "20000-20999")
    throttle(hosts[2])
    results = lab.run_each(f"{DOCTOR} --collectives --json --ports 20000-20999")
    assert [result.code for result in results] == [0, 0, 0], results[0].output
    document = json_in(results[1].output)
    assert [(found["code"], found["hosts"]) for found in document["warnings"]] == [("slow-host", [2])]

    write(hosts[0].folder / "saved.json", json.dumps(document))
    output = hosts[0].run("trainwire doctor --from saved.json").output
    assert "2 devices on 2 hosts passed the check" in output
    slow, usual = re.search(r"node3 is slow: ([\d.]+) MB/s .* reach ([\d.]+) MB/s", output).groups()
    assert float(slow) < 1.3 * 20 / 8 < 10 < float(usual) < 1.3 * 400 / 8


@pytest.mark.slow
@pytest.mark.parametrize("fault", [throttle, corrupt])
def test_one_bad_host_of_six_is_named_and_the_job_trains_on_the_rest(lab, tmp_path, fault):
    fault(networks.lan(lab, 6)[3])
    output = run_over_ssh(lab, tmp_path, "--check")
    (aside,) = events_of(tmp_path / "run", "host_set_aside")
    assert aside["host"] == "node4"
    assert "SUM 15 of 5" in output


@pytest.mark.slow
@pytest.mark.parametrize("secret", ["", "a secret"], ids=["without a secret", "with one"])
def test_joined_hosts_go_on_without_host_0s_devices(lab, tmp_path, secret):
    corrupt(networks.lan(lab, 3)[0])
    pods = Pods(lab, secret and secret * 4)
    pods.start(["--check", "--workers", "2:3", "--storage-path", tmp_path, SUM])
    results = pods.wait()
    assert [result.code for result in results] == [0, 0, 0], results[0].output
    assert "setting node1 aside" in results[0].output
    assert "SUM 3 of 2" in results[0].output


@pytest.mark.slow
def test_on_ray_a_host_that_is_needed_and_gives_wrong_sums_ends_the_job(lab, tmp_path):
    hosts = networks.lan(lab, 3)
    lab.start_ray()
    corrupt(hosts[2])
    command = ["trainwire", "run", "--check", "--storage-path", tmp_path]
    result = hosts[0].run([*command, "--workers", "3", SUM])
    assert result.code == 1 and "SUM" not in result.output, result.output
    assert "Cannot train: node3 gives wrong results" in result.output
    result = hosts[0].run([*command, "--workers", "2", "--exclude", "node1", "--workers-per-host", "1", SUM])
    assert "the all-reduce on node2 and node3 failed" in result.output, result.output


@pytest.mark.slow
def test_the_check_goes_through_tunnels(lab):
    options = ["--hosts", only_ssh_open(lab, 3), "--tunnel", "--collectives"]
    assert "3 devices on 3 hosts passed the check" in lab.hosts[0].run(["trainwire", "doctor", *options]).output
