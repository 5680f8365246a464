"""A run, `plan` and `doctor` use the cluster that `ray.init()` would join."""

import json
import socket
import subprocess
import sys

import pytest

from tests.lab import networks
from tests.support import json_in, write

WHERE = """
import socket, sys, trainwire
with trainwire.WorkerGroup(num_workers=2, placement_strategy="SPREAD", engine={engine!r}) as group:
    print("workers on", *group.execute(socket.gethostname), "with Ray" if "ray" in sys.modules else "without Ray")
"""


@pytest.fixture
def head(cluster, monkeypatch):
    monkeypatch.delitem(cluster.head.env, "RAY_ADDRESS")
    return cluster.head


def test_a_run_joins_the_cluster_that_ray_start_made_and_names_its_hosts(head):
    output = head.sh(["python", "-c", WHERE.format(engine=None)])
    assert output.startswith(f"trainwire: Ray engine (found a cluster at {head.address}:6379) on node1 and node2,")
    assert "workers on node1 node2" in output


def test_the_local_engine_can_be_forced_beside_a_cluster(head):
    output = head.sh(["python", "-c", WHERE.format(engine="local")])
    assert output.startswith("trainwire: local engine (engine='local') on node1,")
    assert "workers on node1 node1 without Ray" in output


@pytest.mark.slow
def test_plan_finds_the_cluster_under_tmpdir_too(head):
    plan = json_in(head.sh("env -u RAY_TMPDIR trainwire plan --workers 2 --json"))
    assert "found a cluster" in plan["engine"]
    assert [host["name"] for host in plan["hosts"]] == ["node1", "node2"]


def test_the_doctor_examines_the_cluster_unless_told_not_to(head):
    output = head.sh("trainwire doctor --json")
    assert "found a cluster" in output
    assert len(json_in(output)["choice"]) == 2
    assert len(json_in(head.sh("trainwire doctor --json --engine local"))["choice"]) == 1


def test_a_cluster_that_refuses_the_token_is_an_error_with_a_way_out(head):
    result = head.run("trainwire plan", RAY_AUTH_TOKEN="0" * 64)
    assert result.code == 1
    assert "token" in result.output
    assert "TRAINWIRE_ENGINE=local" in result.output
    assert "Traceback" not in result.output


def test_a_python_without_ray_runs_locally_and_mentions_the_cluster(head):
    program = "import sys; sys.modules['ray'] = None; from trainwire._cli.main import main; main(['plan'])"
    assert "but this Python has no Ray) on node1" in head.sh(["python", "-c", program])


@pytest.mark.slow
def test_ray_address_local_leaves_the_cluster_alone(head):
    result = head.run("trainwire plan --json", RAY_ADDRESS="local")
    assert [host["name"] for host in json_in(result.output)["hosts"]] == ["node1"]


def test_an_address_left_by_a_dead_cluster_is_passed_over_at_once(lab):
    (host,) = networks.lan(lab, 1)
    host.allow_ray()
    write(host.path("/mnt/ray/ray_current_cluster"), f"{host.address}:6379\n")
    output = host.sh(["python", "-c", WHERE.format(engine=None)])
    assert output.startswith(f"trainwire: local engine (this host has left the Ray cluster at {host.address}:6379;")
    assert "without Ray" in output
    asked_for = host.run("trainwire plan --engine ray")
    assert (asked_for.code, "Connection refused" in asked_for.output) == (1, True)


def test_with_no_cluster_the_first_line_names_this_host_and_ray_is_not_imported(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    program = (
        "import sys; from trainwire._cli.main import main; main(['plan', '--json']); assert 'ray' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert json.loads(output)["engine"] == f"local engine on {socket.gethostname()}"
