"""Steps the life cycle by hand, on a made-up clock."""

from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.state import CheckpointStatus, State
from trainwire._supervisor.lifecycle.table import step


class SteppedRun:
    def __init__(self, limits):
        self.state, self.now, self.actions = State(limits), 0.0, []
        self.wait(0)

    def feed(self, *events):
        for event in events:
            self.state, actions = step(self.state, event, self.now)
            self.actions += actions

    def wait(self, seconds):
        self.now += seconds
        self.feed(m.Tick(CheckpointStatus()))
