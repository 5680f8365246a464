import json
import re
import socket

import pytest

from tests.support import write
from trainwire._hosts.launchers.discover import discover
from trainwire._hosts.launchers.job import Placing
from trainwire._hosts.launchers.schedulers import Flags
from trainwire._hosts.launchers.tf_config import from_tf_config
from trainwire._net.pin import Pin

PLACING = Placing(1, 2, 0, 1, 1, Pin((), {}), "10.0.0.1", ("10.0.0.1", "10.0.0.2"), (1, 2))


def read(text):
    return from_tf_config({"TF_CONFIG": text})


def config(workers, index=0):
    return json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": index}})


@pytest.mark.parametrize(
    "text",
    [
        config(["gpu-a:2222", "[fd00::2]:2223"], 1),
        "{'cluster': {'worker': ['gpu-a:2222', '[fd00::2]:2223',],}, 'task': {'type': 'worker', 'index': '1'},}",
        ' {\r\n "cluster" : {"worker": [" gpu-a : 2222", "[fd00::2]:2223 "]},\n "task": {"index": 1.0}}\n',
        "'" + config("gpu-a:2222, grpc://[fd00::2]:2223", 1) + "'",
        config(["gpu-a:2222", "[fd00::2]:2223"], 1).replace('"', "\u201d"),
    ],
    ids=["json", "python", "spaces", "env file", "curly quotes"],
)
def test_what_is_unambiguous_works(text):
    rendezvous = read(text).rendezvous
    assert (rendezvous.rank, [(seat.host, seat.port) for seat in rendezvous.tasks]) == (
        1,
        [("gpu-a", 2222), ("fd00::2", 2223)],
    )


def test_chief_and_ps_meet_the_evaluator_does_not_and_other_keys_stay():
    cluster = {"evaluator": ["e:4"], "ps": ["p:3"], "worker": ["w:2"], "chief": ["c:1"]}
    job = read(json.dumps({"cluster": cluster, "task": {"type": "ps", "index": 0}, "rpc_layer": "grpc"}))
    assert [seat.label for seat in job.rendezvous.tasks] == ["chief 0", "worker 0", "ps 0"]
    placing = Placing(2, 3, 0, 1, 2, Pin((), {}), "", ("fd00::1", "fd00::2", "fd00::3"), (1, 2, 3))
    assert json.loads(job.variables(placing)["TF_CONFIG"]) == {
        "cluster": {"chief": ["[fd00::1]:1"], "worker": ["[fd00::2]:2"], "ps": ["[fd00::3]:3"], "evaluator": ["e:4"]},
        "task": {"type": "ps", "index": 0},
        "rpc_layer": "grpc",
    }
    assert read(json.dumps({"cluster": cluster, "task": {"type": "evaluator", "index": 0}})).alone


def test_keys_that_trainwire_does_not_know_stay():
    given = {
        "cluster": {"worker": ["10.0.0.1:1", "10.0.0.2:2"], "ps": []},
        "task": {"type": "worker", "index": 1, "trial": "17", "cloud": {"zone": None}},
        "job": {"args": ["--epochs", 3]},
        "index": "a key of the platform's",
    }
    assert json.loads(read(json.dumps(given)).variables(PLACING)["TF_CONFIG"]) == given


@pytest.mark.parametrize("cluster", [{}, {"cluster": {}}])
def test_a_platforms_keys_with_no_cluster_stay_when_a_launcher_describes_the_job(cluster):
    given = {**cluster, "task": {"type": "chief", "index": 0, "trial": "17"}, "environment": "cloud"}
    environ = {"TF_CONFIG": json.dumps(given), "RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "gpu07"}
    assert json.loads(discover(Flags(), ["a"], environ).variables(PLACING)["TF_CONFIG"]) == {
        "cluster": {"worker": ["10.0.0.1:1", "10.0.0.2:2"]},
        "task": {"type": "worker", "index": 1, "trial": "17"},
        "environment": "cloud",
    }


@pytest.mark.parametrize("task", [{}, {"task": {"trial": 3}}, {"task": {"type": "worker"}}])
def test_the_hosts_own_name_tells_the_task(task):
    cluster = {"chief": ["203.0.113.1:1"], "worker": ["203.0.113.2:1", f"{socket.gethostname()}:1"]}
    rendezvous = read(json.dumps({"cluster": cluster, **task})).rendezvous
    assert rendezvous.label(rendezvous.rank) == "worker 1"


def test_a_launchers_rank_tells_the_task_where_no_address_does():
    cluster = {"worker": ["203.0.113.2:1", "203.0.113.3:1"], "chief": ["203.0.113.1:1"]}
    environ = {"TF_CONFIG": json.dumps({"cluster": cluster}), "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "3"}
    rendezvous = discover(Flags(), ["a"], environ).rendezvous
    assert rendezvous.label(rendezvous.rank) == "worker 0"
    with pytest.raises(ValueError, match="start exactly the 3 tasks"):
        discover(Flags(), ["a"], environ | {"SLURM_STEP_NUM_TASKS": "4"})


@pytest.mark.parametrize(
    ("line", "assigns"),
    [
        ("os.environ['TF_CONFIG'] = json.dumps(config)", True),
        ('    environ.update({"TF_CONFIG": text})', True),
        ('os.environ.setdefault("TF_CONFIG", text)', True),
        ("# os.environ['TF_CONFIG'] = text", False),
        ("config = json.loads(os.environ['TF_CONFIG'])", False),
        ("if os.environ['TF_CONFIG'] == '':", False),
    ],
)
def test_a_script_that_sets_tf_config_is_told_of_connect(tmp_path, line, assigns):
    command = ["python", str(write(tmp_path / "a.py", f"import os\r\n{line}\r\n"))]
    assert ("trainwire.connect()" in discover(Flags(1, 0, "localhost"), command, {}).notice) == assigns


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (config(["a:1", "b:1"], 2), "task.index is 2, past its list of 2"),
        (config(["a:1", "b:1"], "one"), "task.index is 'one'"),
        (config(["a:1", "b"]), "'b' has no port"),
        (config(["a:1", "b:99999"]), "the port of 'b:99999'"),
        (config(["a:1", "fd00::2:2222"]), "IPv6 address in brackets"),
        (config(["a:1", "a:1"]), "a:1 for both worker 0 and worker 1"),
        (config(["localhost:1", "b:1"], 1), "lists worker 0 at localhost"),
        ('{"cluster": {"worker": ["203.0.113.1:1", "203.0.113.2:1"]}}', 'has no "task"'),
        ('{"cluster": {"worker": ["a:1"]}, "task": {"type": "chief"}}', "lists only worker"),
        ("{cluster:{worker:[a:1]}}", "put the whole value in single quotes"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "must be an object"),
        ('{"cluster": {"worker": ["localhost:1", "localhost:2"]}}', "listed as worker 0 and worker 1"),
        ('{"cluster": {"worker": []}}', "lists no task"),
        ('{"Cluster": {"worker": ["a:1"]}}', 'has no "cluster"'),
        ('{"worker": ["a:1"]}', 'has no "cluster"'),
    ],
    ids=lambda value: value[:30],
)
def test_the_rest_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        read(text)
