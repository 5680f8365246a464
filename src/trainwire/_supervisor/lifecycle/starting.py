"""The start of an attempt: its hosts are placed and measured, and its ranks load, connect and train."""

from __future__ import annotations

from msgspec.structs import replace

from trainwire._errors import WorkerGroupError
from trainwire._net.explain.words import count
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.attempts import enter, stop
from trainwire._supervisor.lifecycle.exits import finish
from trainwire._supervisor.lifecycle.failures import Fault
from trainwire._supervisor.lifecycle.messages import Actions, Run, WriteLog
from trainwire._supervisor.lifecycle.reminders import REMIND_S, awaited
from trainwire._supervisor.lifecycle.state import Phase, State

START_TIMEOUT_S = 1800.0
ONE_WAY_DEADLINE_S = 10.0


def placed(state: State, event: m.Placed) -> Actions:
    state.layout = event.layout
    yield WriteLog("attempt_started", {"attempt": state.counts.attempt, "workers": state.size})
    if state.counts.workers not in (0, state.size):
        yield WriteLog("resized", {"workers": state.size, "text": f"going on with {count(state.size, 'worker')}"})
    enter(state, Phase.MEASURING)
    yield Run("measure")


def measured(state: State, event: m.Measured) -> Actions:
    state.startup.connect_error = event.error
    if state.hosts.back_at > state.since:  # an outage has spoilt the measurement
        enter(state, Phase.MEASURING)
        yield Run("measure")
    elif event.may_work and state.limits.checks_hosts and not state.counts.hosts.checked >= {*state.layout.nodes}:
        state.startup.is_checking = True
        yield Run("check_hosts")
    elif event.may_work:
        enter(state, Phase.STARTING)
        yield Run("start")
    else:
        yield from _stop_for_network(state)


def reached(state: State, event: m.Reached) -> Actions:
    if event.point == "started":
        state.startup.has_started, state.since = True, state.now
    elif event.point == "loaded":
        state.ranks.loaded |= {event.rank}
        if len(state.ranks.loaded) == state.size and state.phase is Phase.STARTING:
            state.since = state.now
            yield WriteLog("phase", {"name": "connect"})
    elif event.point == "connected":
        state.ranks.connected |= {event.rank}
        if len(state.ranks.connected) == state.size and state.phase is Phase.STARTING:
            enter(state, Phase.TRAINING)
            state.polling.grow_at = state.now + (state.limits.resize_interval_s or 0)
            yield WriteLog("phase", {"name": "train"})
    elif event.point == "keeps_state":
        state.ranks.keeps_state = True
    elif event.point == "advanced":
        state.ranks.has_advanced = True
    elif event.point == "warned":
        state.shutdown.is_warned = True
    elif event.point == "handling" and event.rank not in state.ranks.done:
        state.ranks.handling |= {event.rank}
    elif event.point == "returned":
        if not state.ranks.returned:
            state.remind_at = state.now + 2 * REMIND_S
        state.ranks.returned |= {event.rank}
        state.ranks.done |= {event.rank}
    has_finished = len(state.ranks.returned) == state.size
    if state.counts.failed_at is not None and (event.point in ("stepped", "advanced") or has_finished):
        yield WriteLog("recovered", {"seconds": round(state.now - state.counts.failed_at, 3)})
        state.counts = replace(state.counts, failed_at=None)
    if has_finished and not state.ranks.failures and state.phase is not Phase.EXITING:
        yield from finish(state)


def check_start(state: State, event: m.Tick) -> Actions:
    if state.is_in_outage or state.now < state.links.retry_until:  # an outage has a limit of its own
        state.since = state.now
    elif state.startup.connect_error and len(state.ranks.loaded) == state.size and state.waited >= ONE_WAY_DEADLINE_S:
        yield from _stop_for_network(state)
    elif state.startup.has_started and state.waited >= START_TIMEOUT_S:
        error = WorkerGroupError(f"Waited {START_TIMEOUT_S:g} s in vain for {awaited(state)}.")
        yield from stop(state, Fault("hang", error))


def _stop_for_network(state: State) -> Actions:
    """If it has never worked, trying again would only delay the news."""
    assert state.startup.connect_error
    yield from stop(state, Fault("network" if state.counts.attempt else "fatal", state.startup.connect_error))
