"""Ends an attempt, and decides whether another follows, how soon, and without which host."""

from __future__ import annotations

import math
import re

from msgspec.structs import replace

from trainwire._errors import ControllerError, PreemptionError, WorkerGroupError
from trainwire._net.explain.words import listing
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.failures import Fault
from trainwire._supervisor.lifecycle.messages import Actions, Run, WriteLog, say
from trainwire._supervisor.lifecycle.reminders import REMIND_S
from trainwire._supervisor.lifecycle.state import Counts, Phase, State, Suspect

_LONGEST_DELAY_S = 30.0
_DYING_S = 120.0  # a process that holds much GPU memory is slow to die
_DYING_AFTER_SIGNAL_S = 4.0


def enter(state: State, phase: Phase) -> None:
    state.phase, state.since, state.remind_at = phase, state.now, state.now + REMIND_S


def failed(state: State, event: m.Failed) -> Actions:
    is_over = state.phase in (Phase.EXITING, Phase.STOPPING, Phase.BACKING_OFF)
    if not (is_over and event.fault and event.fault.kind != "fatal"):
        yield from stop(state, event.fault)


def stop(state: State, fault: Fault | None) -> Actions:
    """Ends the attempt. With no fault, the run has done its work."""
    if state.phase in (Phase.PLACING, Phase.BACKING_OFF):
        yield from end(state, fault)
    elif state.phase is Phase.STOPPING:
        if fault and not state.is_doomed:
            state.fault = fault
    else:
        state.fault = fault = fault and _in_light_of_notice(state, fault)
        state.hosts.suspects = ()
        enter(state, Phase.STOPPING)
        yield Run("clear_hosts")
        if fault and fault.kind not in ("resize", "bad-host", "fatal"):
            yield log_failure(fault)
            if state.counts.failed_at is None:
                state.counts = replace(state.counts, failed_at=state.now)


def log_failure(fault: Fault) -> WriteLog:
    detail = str(fault.error).partition("\n")[2].strip()
    where = {"rank": fault.rank, "host": fault.host}
    return WriteLog("failure", {"kind": fault.kind, **where, "summary": fault.summary, "detail": detail})


def finish_stopping(state: State, event: m.Tick) -> Actions:
    """No attempt ends before its hosts have sent all that they have, or while a checkpoint is being listed."""
    if len(state.hosts.gone) < len(state.layout.names):
        if state.waited < (_DYING_AFTER_SIGNAL_S if state.shutdown.signal else _DYING_S):
            return
        late = [host for host in range(len(state.layout.names)) if host not in state.hosts.gone]
        yield say(f"warning: going on without word that the workers on {state.layout.names_of(late)} have ended")
        state.hosts.gone |= set(late)
        yield from map(m.Drop, late)
    if state.storage.is_committing:
        return
    if state.storage.first_unstored < math.inf:
        yield say("not every rank finished its part of the last checkpoint, so it is dropped")
    fault = state.fault
    if fault and (exceptions := getattr(fault.error, "worker_failures", None)):
        yield m.CallBack(exceptions)
    # An elastic run that was doing well must not end for having tried new hosts.
    cannot_grow = state.counts.is_growing and len(state.ranks.connected) < state.size and bool(state.layout.newcomers)
    if fault and fault.kind == "bad-host" and state.may_restart(fault.kind):
        hosts = replace(state.counts.hosts, replacements=state.counts.hosts.replacements + 1)
        state.counts = replace(state.counts, hosts=hosts, workers=state.size)
        enter(state, Phase.BACKING_OFF)
    elif fault and _would_repeat(state, fault) and state.may_restart(fault.kind):
        yield say(f"not restarting, since a GPU has run out of memory at step {fault.full_gpu_at} twice in a row")
        yield from end(state, fault)
    elif fault and fault.kind != "fatal" and state.may_restart(kind := "resize" if cannot_grow else fault.kind):
        failures, preemptions = state.cost_of(kind)
        in_a_row = 0 if state.storage.stored or state.ranks.has_advanced else state.counts.without_checkpoint + 1
        number, is_growing = state.counts.attempt + 1, fault.kind == "resize"
        failed_at, hosts = state.counts.failed_at, state.counts.hosts
        workers = state.command.placed or state.size
        state.counts = Counts(
            number, failures, preemptions, in_a_row, workers, is_growing, failed_at, hosts, fault.full_gpu_at
        )
        yield say(str(fault.error))
        yield say(_restart_line(state))
        if cannot_grow:
            yield say(f"leaving {listing(state.layout.newcomers)} out for now")
            yield Run("exclude_new_hosts")
        else:
            yield from _blame_host(state, fault)
        enter(state, Phase.BACKING_OFF)
    else:
        yield from end(state, fault)


def _would_repeat(state: State, fault: Fault) -> bool:
    is_same = fault.full_gpu_at is not None and fault.full_gpu_at == state.counts.full_gpu_at
    return is_same and fault.kind == "raised" and not state.counts.is_growing


def back_off(state: State, event: m.Tick) -> Actions:
    if state.waited >= delay_s(state.counts) and not state.hosts.suspects:
        fresh = State(state.limits, state.counts, now=state.now)
        for name in State.__struct_fields__:
            setattr(state, name, getattr(fresh, name))
        enter(state, Phase.PLACING)
        yield WriteLog("phase", {"name": "place"})
        yield Run("place")


def delay_s(counts: Counts) -> float:
    """The first restart is immediate. A fault that keeps coming back is tried less and less often."""
    if counts.without_checkpoint < 2:
        return 0.0
    return min(_LONGEST_DELAY_S, 2.0 ** min(counts.without_checkpoint - 2, 10))


def check_storage(state: State, event: m.Tick) -> Actions:
    """While workers train, a run directory that hangs ends nothing. No other phase can get on without it."""
    limits, storage = state.limits, state.storage
    limit, argument = limits.outage_timeout_s, limits.outage_setting
    # A commit can be slow and sound, so it is held to the shorter limit only where it has stalled the job.
    stalled_s = max(storage.stuck_s, storage.commit_s if state.fault and state.fault.kind == "hang" else 0)
    if limits.hang_timeout_s and stalled_s >= limits.hang_timeout_s:
        limit, argument = limits.hang_timeout_s, limits.hang_setting
    if max(storage.stuck_s, storage.commit_s) >= limit and state.waited >= 2:  # the driver may only have been paused
        text = f"The run directory has not answered for {limit:g} s ({argument}). Is its mount hung?"
        before = f"\n\n{state.fault.error}" if state.fault else ""
        yield from end(state, Fault("fatal", ControllerError(text + before)))


def end(state: State, fault: Fault | None) -> Actions:
    state.phase, state.fault = Phase.ENDED, fault
    yield m.End(fault)


def _in_light_of_notice(state: State, fault: Fault) -> Fault:
    """A rank that was about to be pre-empted has not failed by dying, nor has a job by leaving when it was told."""
    notice = state.shutdown.notice
    if not notice or fault.kind == "fatal":
        return fault
    if not state.has_taken_notice and (fault.kind == "raised" or fault.rank not in notice.info.preempted_ranks):
        return fault
    text = f"The run was pre-empted: {notice.cause}."
    if fault.kind == "raised" and not any(word in fault.summary for word in ("SystemExit", "SIGTERM")):
        text += f"\n\n{fault.error}"  # it may be the save that has failed
    error = PreemptionError(text, notice.info)
    never_asks = notice.threshold == 0 or (notice.threshold is None and bool(state.ranks.handling))
    has_checkpointed = bool(state.ranks.handling) and state.storage.stored > notice.storage.stored
    if not (notice.is_sigterm and never_asks) or state.shutdown.signal or has_checkpointed:
        return replace(fault, kind="preempted", error=error)
    # Nothing shows that such a job can resume, so it restarts only as often as it may after a failure.
    stopped = WorkerGroupError(f"The run was stopped: {notice.cause}.")
    return replace(fault, kind="killed", error=error if state.ranks.handling else stopped)


def _restart_line(state: State) -> str:
    line, failures = "restarting", state.counts.failures
    if delay := delay_s(state.counts):
        line += f" in {delay:g} s"
    if failures and state.limits.max_failures >= 0:
        return f"{line} (failures: {failures} of {state.limits.max_failures} allowed)"
    return f"{line} (failures: {failures})" if failures else line


def _blame_host(state: State, fault: Fault) -> Actions:
    """Finds a host that causes one fault after another. Call it when a restart has been decided on."""
    if fault.kind in ("preempted", "resize"):
        return
    record, layout, symptom = state.counts.hosts, state.layout, _symptom(fault)
    # A bug in the script strikes wherever its rank runs, and must not cost the job one host after another.
    if record.on_trial and symptom and symptom == record.on_trial.symptom:
        yield say(f"the same fault has happened without {record.on_trial.name}, so that host may be used again")
        yield m.TakeBack(record.on_trial.node)
        record = replace(record, jobs_own=record.jobs_own | {symptom})
    is_hosts_own = fault.host in layout.names and not fault.is_widespread and symptom not in record.jobs_own
    host = layout.names.index(fault.host) if is_hosts_own else None
    node = "" if host is None else layout.nodes[host]
    state.counts = replace(state.counts, hosts=replace(record, last_at_fault=node, on_trial=None))
    if host is not None and node == record.last_at_fault:
        reason = "has caused two faults in a row"
        state.hosts.suspects = (Suspect(node, layout.names[host], reason, is_usable=True, symptom=symptom),)
        yield m.FindRoomWithout(frozenset({node}))


def _symptom(fault: Fault) -> str:
    """What would be the same on another host. Empty for a fault that no script can cause."""
    if fault.kind == "host-lost" or fault.is_hardware:
        return ""
    return re.sub(r"\d+", "N", fault.summary.replace(fault.host or "", ""))
