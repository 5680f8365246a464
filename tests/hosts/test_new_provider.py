"""A new kind of host takes one class, and one line in ENGINES."""

import os

import trainwire
from tests.support import events_of
from trainwire import FailureConfig
from trainwire._agent.agent import HostAgent
from trainwire._hosts.placement import Cluster, Node
from trainwire._hosts.provider import HostProvider
from trainwire._net.survey import Contact
from trainwire._run.config import ENGINES


class Racks(HostProvider):
    """Two hosts of one CPU each, whose agents run in this process."""

    shares_interpreter = True

    def __init__(self, choice, needs, notify):
        self.secret, self.agents = needs.secret, {}

    def look(self):
        return Cluster(tuple(Node(name, name, {"CPU": 1}, {"CPU": 1}, {}, False, Contact()) for name in "ab"))

    def acquire(self, bundles, seconds):
        return {node: [()] * len(wanted) for node, wanted in bundles.items()}

    def start_agent(self, node):
        self.agents[node] = HostAgent.start(self.secret, {**os.environ, "RACK": node})
        return self.agents[node].channel

    def release(self, node):
        if agent := self.agents.pop(node, None):
            agent.stop()

    def close(self):
        for node in list(self.agents):
            self.release(node)


def test_a_job_runs_and_restarts_on_a_provider_that_the_supervisor_has_never_heard_of(plain_fit, monkeypatch, tmp_path):
    def train():
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise RuntimeError("once")
        trainwire.report({"rack": os.environ["RACK"]})

    monkeypatch.setitem(ENGINES, "racks", f"{__name__}:Racks")
    plain_fit(train, run={"engine": "racks", "failure_config": FailureConfig(max_failures=1)})
    run = tmp_path / "run"
    assert [event["engine"] for event in events_of(run, "run_started")] == ["racks"]
    assert len(events_of(run, "failure")) == 1
    assert {event["rank"]: event["metrics"]["rack"] for event in events_of(run, "report")} == {0: "a", 1: "b"}
