"""Sets aside a host that fails the check or keeps causing faults, if the job can go on without it."""

from __future__ import annotations

from msgspec.structs import replace

from trainwire._errors import WorkerGroupError
from trainwire._net.explain.words import listing
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.attempts import enter, stop
from trainwire._supervisor.lifecycle.failures import Fault
from trainwire._supervisor.lifecycle.messages import Actions, Run, say
from trainwire._supervisor.lifecycle.state import Phase, State


def checked(state: State, event: m.Checked) -> Actions:
    state.startup.is_checking = False
    if state.hosts.back_at > state.since:  # an outage has spoilt the check
        enter(state, Phase.MEASURING)
        yield Run("measure")
    elif event.is_unexplained:
        yield from stop(state, Fault("network" if state.counts.attempt else "fatal", WorkerGroupError(event.text)))
    else:
        passed = {*state.layout.nodes}.difference(suspect.node for suspect in event.suspects if not suspect.is_usable)
        record = state.counts.hosts
        state.counts = replace(state.counts, hosts=replace(record, checked=record.checked | passed))
        state.hosts.suspects, state.startup.check_text = event.suspects, event.text
        yield from _go_on_after_check(state)


def room_after_check(state: State, event: m.RoomFound) -> Actions:
    if event.is_enough:
        yield from _replace_hosts(state)
    elif slow := [suspect for suspect in state.hosts.suspects if suspect.is_usable]:
        for suspect in slow:
            yield say(f"warning: {suspect.name} {suspect.reason}. It stays, since the job does not fit without it.")
        state.hosts.suspects = tuple(suspect for suspect in state.hosts.suspects if not suspect.is_usable)
        yield from _go_on_after_check(state)
    elif state.counts.attempt:  # a job that has trained waits for other hosts, as after any loss
        yield from _replace_hosts(state)
    else:
        names = listing([suspect.name for suspect in state.hosts.suspects])
        advice = f"The job cannot go on without {names}. Add a host, or give the number of workers as a range."
        yield from stop(state, Fault("fatal", WorkerGroupError(f"{state.startup.check_text}\n{advice}")))


def room_after_faults(state: State, event: m.RoomFound) -> Actions:
    for suspect in state.hosts.suspects:
        if event.is_enough:
            yield from _set_aside(state)
            state.counts = replace(state.counts, hosts=replace(state.counts.hosts, on_trial=suspect))
        else:
            yield say(f"warning: {suspect.name} {suspect.reason}. It stays, since the job does not fit without it.")
    state.hosts.suspects = ()


def _go_on_after_check(state: State) -> Actions:
    nodes = frozenset(suspect.node for suspect in state.hosts.suspects)
    remaining = sum(state.layout.nodes[host] not in nodes for host in state.layout.host_of_rank)
    if not nodes:
        enter(state, Phase.STARTING)
        yield Run("start")
    elif not state.limits.may_restart:
        yield from room_after_check(state, m.RoomFound(is_enough=False))
    elif remaining and state.limits.takes_all_hosts and not state.counts.attempt:
        yield from _replace_hosts(state, workers=remaining)
    else:
        yield m.FindRoomWithout(nodes)


def _replace_hosts(state: State, workers: int = 0) -> Actions:
    yield from _set_aside(state, workers)
    error = WorkerGroupError(" ".join(f"{suspect.name} {suspect.reason}." for suspect in state.hosts.suspects))
    yield from stop(state, Fault("bad-host", error))


def _set_aside(state: State, workers: int = 0) -> Actions:
    for suspect in state.hosts.suspects:
        yield say(f"warning: setting {suspect.name} aside, because it {suspect.reason}")
        yield m.WriteLog("host_set_aside", {"host": suspect.name, "reason": suspect.reason})
    yield m.SetAside(state.hosts.suspects, workers)
