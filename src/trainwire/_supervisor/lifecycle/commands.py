"""A job that is a command on each host. It has its own number of ranks, and may run one job after another.

A rank's end means nothing until its command has ended too, since a script or a launcher may deal with it. So ends are
held back here, and go to the usual handlers once a command has failed, or all have succeeded.
"""

from __future__ import annotations

import math
from signal import SIGKILL, SIGTERM

from msgspec.structs import replace

from trainwire._agent.protocol.events import Exited, HoldState
from trainwire._errors import WorkerGroupError
from trainwire._net.explain.words import count
from trainwire._supervisor.lifecycle import exits, starting
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.attempts import enter, stop
from trainwire._supervisor.lifecycle.failures import CLEAN_EXIT, Failure, Fault, to_fault
from trainwire._supervisor.lifecycle.messages import Actions, WriteLog, say
from trainwire._supervisor.lifecycle.reminders import UNSEEN
from trainwire._supervisor.lifecycle.state import Phase, State

_ENDING_S = 10.0  # after a rank has failed, a launcher has mostly ended by then
_STARTING_S = 60.0  # after that, a command that shows no ranks counts as training
_WHY_ALONE = {
    "launcher": (
        "A launcher in the command is told to use one host, as by --standalone, --nnodes 1 or --num_machines 1. "
        "Leave that out, and it gets the hosts of this run."
    ),
    "group": (
        "The command makes a process group that holds only this host's workers. Have it take its rank and size from "
        "RANK and WORLD_SIZE, or from NODE_RANK and NNODES. For Lightning, set the trainer's num_nodes."
    ),
    "no-group": "The script updates its weights, and has made no process group. Call init_process_group, and use DDP.",
    "no-rank": (
        "The command starts one Python on each host, with no launcher, and that makes no process group. Put torchrun "
        "before the script, or give trainwire the script itself. For Lightning, set the trainer's num_nodes."
    ),
    "accelerate": (
        "Accelerate finds no GPU, and so ignores the other ranks. To train on CPUs, set use_cpu in its config or in "
        "the training arguments. Otherwise, see why PyTorch finds no GPU there."
    ),
}


def started(state: State, event: m.Reached) -> Actions:
    if state.limits.finds_workers and event.point == "started":
        _begin(state)
    yield from ()


def found(state: State, event: m.WorkerFound) -> Actions:
    rank, size, hosts, command = event.rank, event.event.size, len(state.layout.names), state.command
    if not state.limits.finds_workers or not rank < size >= hosts or command.is_failing:
        return
    _begin(state)
    is_resized = size != state.size
    forgotten = [end for end in command.ends if is_resized or end.rank == rank]
    command.ends = tuple(end for end in command.ends if end not in forgotten)
    if _failures(forgotten):
        yield from _tell_of_failure(state, _failures(forgotten))
    if is_resized:
        state.layout = replace(state.layout, host_of_rank=tuple(one * hosts // size for one in range(size)))
        state.ranks.loaded = state.ranks.connected = frozenset(range(size))
        yield say(f"the command starts {count(size, 'worker')}")
        yield WriteLog("attempt_started", {"attempt": state.counts.attempt, "workers": size})
    if is_resized or rank in command.found:
        command.found = frozenset()
        yield m.ExpectRanks(size, state.layout.host_of_rank)
    command.found |= {rank}
    layout = (*state.layout.host_of_rank[:rank], event.host, *state.layout.host_of_rank[rank + 1 :])
    if len(set(layout)) == hosts:  # a host's failure is always put down to one of its ranks
        state.layout = replace(state.layout, host_of_rank=layout)
    yield m.Locate(rank, event.host)


def tick(state: State, event: m.Tick) -> Actions:
    command = state.command
    if state.now >= command.tell_at and _failures(command.ends):
        yield from _tell_of_failure(state, _failures(command.ends))
    is_training = len(command.found) == state.size or state.waited >= _STARTING_S
    if state.limits.finds_workers and is_training and not command.has_logged_training:
        command.has_logged_training = True
        yield WriteLog("phase", {"name": "train"})


def worker_ended(state: State, event: m.FoundWorkerEnded) -> Actions:
    end, command = event.failure, state.command
    earlier = _failures(command.ends)
    if end.event == CLEAN_EXIT and not command.is_failing:  # it has caught its own exit
        command.ends = tuple(other for other in command.ends if other.rank != end.rank)
    is_by_launcher = end.event in (Exited(-SIGTERM, False), Exited(-SIGKILL, False))
    if is_by_launcher and any(other.host == end.host and other.rank != end.rank for other in earlier):
        end = replace(end, event=CLEAN_EXIT)
    command.ends += (end,)
    if end.event != CLEAN_EXIT and not earlier:
        command.tell_at = state.now + _ENDING_S
    if command.is_failing:
        yield from _pass_on(state, end)
    elif end.event != CLEAN_EXIT and not earlier and state.ranks.keeps_state and state.may_restart("killed"):
        yield m.Tell(range(state.size), HoldState())


def command_exited(state: State, event: m.CommandExited) -> Actions:
    _begin(state)
    command, name = state.command, state.layout.names[event.host]
    outcome = Failure(None, name, Exited(event.code or 0, False), event.last_lines, is_command=True)
    command.exits = {**command.exits, event.host: outcome}
    has_failed = bool(event.code) or any(end.host == name for end in _failures(command.ends))
    if command.is_failing:
        yield from _end_ranks(state, event.host)
    elif has_failed:
        command.is_failing = True
        for end in _failures(command.ends):
            yield from _pass_on(state, end)
        for host in command.exits:
            yield from _end_ranks(state, host)
    elif len(command.exits) == len(state.layout.names):
        if error := _error_if_alone(state, must_last=False):
            yield from stop(state, Fault("fatal", error))
            return
        if len(state.layout.names) > 1 and not (command.found or command.alone):
            yield say(
                f"warning: no rank was seen, so if the command has trained, each host may have done so alone. {UNSEEN}"
            )
        for host in command.exits:
            yield from _end_ranks(state, host)


def alone(state: State, event: m.HostIsAlone) -> Actions:
    _begin(state)
    if not ((earlier := state.command.alone.get(event.host)) and earlier.is_lasting):
        state.command.alone = {**state.command.alone, event.host: event.event}
    if error := _error_if_alone(state, must_last=True):
        yield from stop(state, Fault("fatal", error))
    elif event.event.is_lasting and sum(one.is_lasting for one in state.command.alone.values()) == 2:
        yield say("warning: after a job across the hosts, they now each train alone, and share no gradients")


def _begin(state: State) -> None:
    """No wait of ours limits its start, since it may do anything before it trains."""
    if state.phase is Phase.STARTING:
        state.command.placed = state.size
        state.ranks.loaded = state.ranks.connected = frozenset(range(state.size))
        enter(state, Phase.TRAINING)
        state.polling.grow_at = state.now + (state.limits.resize_interval_s or 0)


def _tell_of_failure(state: State, failures: list[Failure]) -> Actions:
    if state.command.tell_at < math.inf:
        state.command.tell_at = math.inf
        yield say(f"warning: the command goes on after a failure. {to_fault(failures).error}")


def _failures(ends: tuple[Failure, ...] | list[Failure]) -> list[Failure]:
    return [end for end in ends if end.event != CLEAN_EXIT]


def _pass_on(state: State, end: Failure) -> Actions:
    assert end.rank is not None
    if end.event == CLEAN_EXIT and end.rank not in state.ranks.done:
        yield from starting.reached(state, m.Reached("returned", end.rank))
    yield from exits.worker_ended(state, m.WorkerEnded(end))


def _end_ranks(state: State, host: int) -> Actions:
    """Of a host whose command has ended. That counts as a failure only where no rank's failure there explains it."""
    outcome = state.command.exits[host]
    is_explained = any(failure.host == outcome.host for failure in state.ranks.failures)
    for rank in sorted(state.still_exiting):
        if state.layout.host_of_rank[rank] == host:
            event = CLEAN_EXIT if is_explained else outcome.event
            yield from _pass_on(state, replace(outcome, rank=rank, event=event))


def _error_if_alone(state: State, must_last: bool) -> WorkerGroupError | None:
    """Where the hosts have trained together too, a step on each host apart is one of the script's own."""
    hosts = {
        host: event
        for host, event in sorted(state.command.alone.items())
        if (event.is_worker or not state.command.found) and (event.is_lasting or not must_last)
    }
    if len(hosts) < 2:
        return None
    headline = f"{state.layout.names_of(hosts)} each train alone, in a world of their own, and share no gradients."
    return WorkerGroupError(f"{headline}\n\n{_WHY_ALONE[next(iter(hosts.values())).cause]}")
