import json
import re

import pytest

from trainwire._launchers.job import Placing
from trainwire._launchers.tf_config import from_tf_config
from trainwire._net.pin import Pin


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
    terms = read(text).terms
    assert (terms.rank, [(seat.host, seat.port) for seat in terms.seats]) == (1, [("gpu-a", 2222), ("fd00::2", 2223)])


def test_chief_and_ps_meet_the_evaluator_does_not_and_other_keys_stay():
    cluster = {"evaluator": ["e:4"], "ps": ["p:3"], "worker": ["w:2"], "chief": ["c:1"]}
    job = read(json.dumps({"cluster": cluster, "task": {"type": "ps", "index": 0}, "rpc_layer": "grpc"}))
    assert [seat.label for seat in job.terms.seats] == ["chief 0", "worker 0", "ps 0"]
    placing = Placing(2, 3, 0, 1, 2, Pin((), {}), "", ("fd00::1", "fd00::2", "fd00::3"), (1, 2, 3))
    assert json.loads(job.variables(placing)["TF_CONFIG"]) == {
        "cluster": {"chief": ["[fd00::1]:1"], "worker": ["[fd00::2]:2"], "ps": ["[fd00::3]:3"], "evaluator": ["e:4"]},
        "task": {"type": "ps", "index": 0},
        "rpc_layer": "grpc",
    }
    assert read(json.dumps({"cluster": cluster, "task": {"type": "evaluator", "index": 0}})).alone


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
        ('{"cluster": {"worker": ["a:1", "b:1"]}}', 'has no "task"'),
        ('{"cluster": {"worker": ["a:1"]}, "task": {"type": "chief"}}', "lists only worker"),
        ("{cluster:{worker:[a:1]}}", "put the whole value in single quotes"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "must be an object"),
    ],
    ids=lambda value: value[:30],
)
def test_the_rest_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        read(text)
