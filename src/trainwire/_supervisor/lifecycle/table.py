"""The life cycle of a run: in each phase, what each event does, and to which phases it can lead.

An event that has no row in the present phase is ignored. The diagram in docs/contributing.md is made from this table.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trainwire._supervisor.lifecycle import (
    attempts,
    bad_hosts,
    commands,
    exits,
    outages,
    preemption,
    reminders,
    starting,
    watching,
)
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.state import Phase, State

PLACING, MEASURING, STARTING, TRAINING, PREEMPTING, SETTLING, EXITING, STOPPING, BACKING_OFF, WATCHING, ENDED = Phase
RUNNING = (STARTING, TRAINING, PREEMPTING)
WITH_HOSTS = (MEASURING, *RUNNING, SETTLING, EXITING, STOPPING)
WITH_AGENTS = (*WITH_HOSTS, WATCHING)
WITHOUT_HOSTS = (PLACING, BACKING_OFF)

Handler = Callable[[State, Any], m.Actions]

# The phases, the event, its handler, and the other phases that the handler may enter.
TABLE: tuple[tuple[tuple[Phase, ...], type, Handler, tuple[Phase, ...]], ...] = (
    ((PLACING,), m.Placed, watching.placed, (WATCHING,)),
    ((PLACING,), m.Placed, starting.placed, (MEASURING,)),
    ((MEASURING,), m.Measured, starting.measured, (STARTING, STOPPING)),
    ((STARTING,), m.Reached, commands.started, (TRAINING,)),
    ((STARTING,), m.Reached, starting.reached, (TRAINING,)),
    ((TRAINING, PREEMPTING), m.Reached, starting.reached, (EXITING,)),
    ((SETTLING, EXITING), m.Reached, starting.reached, ()),
    ((STARTING,), m.Tick, starting.check_start, (STOPPING,)),
    # Bad hosts
    ((MEASURING,), m.Checked, bad_hosts.checked, (STARTING, STOPPING)),
    ((MEASURING,), m.RoomFound, bad_hosts.room_after_check, (STARTING, STOPPING)),
    ((BACKING_OFF,), m.RoomFound, bad_hosts.room_after_faults, ()),
    # Workers that end
    ((MEASURING, *RUNNING), m.WorkerEnded, exits.worker_ended, (SETTLING,)),
    ((SETTLING, EXITING), m.WorkerEnded, exits.worker_ended, ()),
    ((SETTLING,), m.Tick, exits.settle, (EXITING, STOPPING)),
    ((EXITING,), m.Tick, exits.await_exits, (STOPPING,)),
    # A command, and the workers below it
    ((STARTING,), m.WorkerFound, commands.found, (TRAINING,)),
    ((TRAINING, PREEMPTING), m.WorkerFound, commands.found, ()),
    ((TRAINING,), m.Tick, commands.tick, ()),
    ((*RUNNING, SETTLING, EXITING), m.FoundWorkerEnded, commands.worker_ended, ()),
    ((STARTING,), m.CommandExited, commands.command_exited, (TRAINING, SETTLING, EXITING)),
    ((TRAINING, PREEMPTING), m.CommandExited, commands.command_exited, (SETTLING, EXITING, STOPPING)),
    ((SETTLING, EXITING), m.CommandExited, commands.command_exited, (STOPPING,)),
    ((STARTING, TRAINING), m.HostIsAlone, commands.alone, (TRAINING, STOPPING)),
    # Signals, pre-emption and growth
    (WITHOUT_HOSTS, m.Signalled, exits.signalled, (ENDED,)),
    ((MEASURING,), m.Signalled, exits.signalled, (STOPPING,)),
    ((STARTING, TRAINING), m.Signalled, preemption.signalled, (PREEMPTING, EXITING, STOPPING)),
    ((PREEMPTING, SETTLING), m.Signalled, preemption.signalled, (EXITING, STOPPING, ENDED)),
    ((EXITING, STOPPING), m.Signalled, exits.signalled, (STOPPING, ENDED)),
    (RUNNING, m.WorkerTerminated, preemption.terminated, (PREEMPTING,)),
    ((SETTLING, EXITING), m.WorkerTerminated, preemption.terminated, ()),
    ((TRAINING,), m.Tick, preemption.look_around, ()),
    ((TRAINING,), m.Looked, preemption.looked, (PREEMPTING, STOPPING)),
    ((PREEMPTING, SETTLING, EXITING), m.Counted, preemption.counted, ()),
    ((PREEMPTING, SETTLING, EXITING), m.Tick, preemption.agree, ()),
    ((PREEMPTING, SETTLING), m.Tick, preemption.follow_save, ()),
    ((PREEMPTING,), m.Tick, preemption.await_save, (EXITING, STOPPING)),
    # Outages
    (WITH_HOSTS, m.HostQuiet, outages.host_quiet, ()),
    (WITH_HOSTS, m.HostBack, outages.host_back, ()),
    (WITH_HOSTS, m.Pinged, outages.pinged, (STOPPING,)),
    (WITH_HOSTS, m.HostLost, outages.host_lost, (STOPPING,)),
    (WITH_HOSTS, m.Tick, outages.check_outages, (STOPPING,)),
    ((TRAINING,), m.Tick, outages.stand_by, ()),
    ((STARTING, TRAINING), m.Stalled, outages.stalled, ()),
    ((*RUNNING, SETTLING), m.LinksChecked, outages.links_checked, (STOPPING,)),
    # The end of an attempt
    (WITH_HOSTS, m.Failed, attempts.failed, (STOPPING,)),
    (WITHOUT_HOSTS, m.Failed, attempts.failed, (ENDED,)),
    ((MEASURING, STARTING, STOPPING), m.Tick, attempts.check_storage, (ENDED,)),
    ((STOPPING,), m.HostCleared, outages.host_cleared, ()),
    ((STOPPING,), m.Tick, attempts.finish_stopping, (BACKING_OFF, ENDED)),
    ((BACKING_OFF,), m.Tick, attempts.back_off, (PLACING,)),
    (WITH_HOSTS, m.Tick, reminders.remind, ()),
    # A job that is only watched
    ((WATCHING,), m.WorkerFound, watching.found, ()),
    ((WATCHING,), m.Reached, watching.returned, ()),
    ((WATCHING,), m.WorkerEnded, watching.worker_ended, ()),
    ((WATCHING,), m.WorkerUnwatched, watching.unwatched, ()),
    ((WATCHING,), m.CommandExited, watching.command_exited, ()),
    ((WATCHING,), m.HostLost, watching.host_lost, ()),
    ((WATCHING,), m.HostQuiet, watching.host_quiet, ()),
    ((WATCHING,), m.HostBack, watching.host_back, ()),
    ((WATCHING,), m.Stalled, watching.stalled, ()),
    ((WATCHING,), m.LinksChecked, watching.links_checked, ()),
    ((WATCHING,), m.Failed, watching.failed, (ENDED,)),
    ((WATCHING,), m.Tick, watching.tick, (ENDED,)),
)

_ROWS: dict[tuple[Phase, type], list[tuple[Handler, tuple[Phase, ...]]]] = {}
for _phases, _event, _handler, _targets in TABLE:
    for _phase in _phases:
        _ROWS.setdefault((_phase, _event), []).append((_handler, _targets))


def step(state: State, event: object, now: float) -> tuple[State, list[m.Action]]:
    """Applies the event's rows in their order, until one of them leaves the phase."""
    phase, state = state.phase, state.copy()
    state.now = now
    if isinstance(event, m.Tick):
        state.storage, state.ranks.stuck = event.storage, event.stuck
    actions: list[m.Action] = []
    for handler, targets in _ROWS.get((phase, type(event)), ()):
        actions += handler(state, event)
        if state.phase is not phase:
            assert state.phase in targets, f"{handler.__name__} led from {phase} to {state.phase}"
            break
    return state, actions
