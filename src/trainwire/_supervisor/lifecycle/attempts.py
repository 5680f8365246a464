"""The way of an attempt: from placing its workers, through their end, to the next attempt."""

from __future__ import annotations

import math
from collections.abc import Set
from signal import SIGINT, SIGTERM, Signals

from msgspec.structs import replace

from trainwire._agent.protocol.events import Exited, HoldState, Interrupt, Raised, Release, Terminate
from trainwire._errors import ControllerError, PreemptionError, WorkerGroupError
from trainwire._net.explain.words import count, listing, ranks
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.blame import note_fault
from trainwire._supervisor.lifecycle.failures import CLEAN_EXIT, Fault, root_cause, to_fault
from trainwire._supervisor.lifecycle.messages import Actions, Run, Tell, WriteLog, say
from trainwire._supervisor.lifecycle.state import Counts, Phase, State

START_TIMEOUT_S = 1800.0
ONE_WAY_DEADLINE_S = 10.0
ANSWER_S = 10.0  # for a worker to say what it does about a signal
REMIND_S = 30.0
_AFTER_FAILURE_S = 30.0  # torchrun's default
_LONGEST_DELAY_S = 30.0
_EXIT_S = 60.0
_DYING_S = 120.0  # a process that holds much GPU memory is slow to die
_DYING_AFTER_SIGNAL_S = 4.0
_SETTLE_S = 0.3
_SETTLE_AT_MOST_S = 3.3  # for the death behind a "connection reset", or for the rest of a checkpoint
_SAVE_AFTER_FAILURE_S = 15.0
_UPLOAD_AFTER_FAILURE_S = 120.0


def enter(state: State, phase: Phase) -> None:
    state.phase, state.since, state.remind_at = phase, state.now, state.now + REMIND_S


def placed(state: State, event: m.Placed) -> Actions:
    state.layout = event.layout
    yield WriteLog("attempt_started", {"attempt": state.counts.attempt, "workers": state.size})
    if state.counts.workers not in (0, state.size):
        yield WriteLog("resized", {"workers": state.size, "text": f"going on with {count(state.size, 'worker')}"})
    enter(state, Phase.MEASURING)
    yield Run("measure")


def measured(state: State, event: m.Measured) -> Actions:
    state.connect_error = event.error
    if state.back_at > state.since:  # an outage has spoilt the measurement
        enter(state, Phase.MEASURING)
        yield Run("measure")
    elif event.may_work and state.limits.checks_hosts and not state.counts.hosts.checked >= {*state.layout.nodes}:
        state.is_checking = True
        yield Run("check_hosts")
    elif event.may_work:
        enter(state, Phase.STARTING)
        yield Run("start")
    else:
        yield from _stop_for_network(state)


def reached(state: State, event: m.Reached) -> Actions:
    if event.point == "started":
        state.has_started, state.since = True, state.now
    elif event.point == "loaded":
        state.loaded |= {event.rank}
        if len(state.loaded) == state.size and state.phase is Phase.STARTING:
            state.since = state.now
            yield WriteLog("phase", {"name": "connect"})
    elif event.point == "connected":
        state.connected |= {event.rank}
        if len(state.connected) == state.size and state.phase is Phase.STARTING:
            enter(state, Phase.TRAINING)
            state.grow_at = state.now + (state.limits.resize_interval_s or 0)
            yield WriteLog("phase", {"name": "train"})
    elif event.point == "keeps_state":
        state.keeps_state = True
    elif event.point == "advanced":
        state.has_advanced = True
    elif event.point == "warned":
        state.is_warned = True
    elif event.point == "handling" and event.rank not in state.done:
        state.handling |= {event.rank}
    elif event.point == "returned":
        if not state.returned:
            state.remind_at = state.now + 2 * REMIND_S
        state.returned |= {event.rank}
        state.done |= {event.rank}
    has_finished = len(state.returned) == state.size
    if state.counts.failed_at is not None and (event.point in ("stepped", "advanced") or has_finished):
        yield WriteLog("recovered", {"seconds": round(state.now - state.counts.failed_at, 3)})
        state.counts = replace(state.counts, failed_at=None)
    if has_finished and not state.failures and state.phase is not Phase.EXITING:
        # A script's threads and exit handlers are part of its work, as under torchrun. A function's ends as it returns.
        _enter_exiting(state, math.inf if state.limits.is_script else _EXIT_S)
        state.fault = preempted(state) if state.has_taken_notice else None
        yield from release(state, state.done)


def check_start(state: State, event: m.Tick) -> Actions:
    if state.is_in_outage or state.now < state.retry_until:  # an outage has a limit of its own
        state.since = state.now
    elif state.connect_error and len(state.loaded) == state.size and state.waited >= ONE_WAY_DEADLINE_S:
        yield from _stop_for_network(state)
    elif state.has_started and state.waited >= START_TIMEOUT_S:
        error = WorkerGroupError(f"Waited {START_TIMEOUT_S:g} s in vain for {awaited(state)}.")
        yield from stop(state, Fault("hang", error))


def worker_ended(state: State, event: m.WorkerEnded) -> Actions:
    failure = event.failure
    if failure.rank is not None:
        state.done |= {failure.rank}
    if failure.rank in state.returned or state.phase is Phase.EXITING:
        if isinstance(failure.event, Exited):
            state.exits += (failure,)
    elif all(failure.rank != earlier.rank for earlier in state.failures):
        state.failures += (failure,)
        if state.phase is not Phase.SETTLING:
            enter(state, Phase.SETTLING)
            if state.holds_state:
                yield Tell(range(state.size), HoldState())
    elif isinstance(failure.event, Exited):  # of a rank that had raised, so that nobody waits for it to end
        state.exits += (failure,)


def settle(state: State, event: m.Tick) -> Actions:
    """Waits for the failure that explains the others, and for checkpoints that can still become whole."""
    root, storage = root_cause(state.failures), state.storage
    done = state.returned | {failure.rank for failure in state.failures}
    lacks_some = len(done - {None}) < state.size
    waits = (
        # A death needs no more evidence. An exception may be the echo of one that has yet to arrive.
        (lacks_some and isinstance(root.event, Raised), _SETTLE_S),
        (lacks_some and (root.is_echo or storage.may_complete), _SETTLE_AT_MOST_S),
        # report() is no barrier, so a slower rank may still be saving for a report that the failed one has made.
        (storage.is_one_behind, _SAVE_AFTER_FAILURE_S if storage.stored else _SETTLE_AT_MOST_S),
        (storage.is_uploading and storage.may_complete, _UPLOAD_AFTER_FAILURE_S),
    )
    has_time = state.now < state.save_until
    if has_time and any(is_worth_it and state.waited < seconds for is_worth_it, seconds in waits):
        return
    if has_time and state.notice and None not in done and (may_be_saving(state) or is_storing(state)):
        return
    # Only broken connections have been seen, so a lost host or a broken link may lie behind them.
    is_unexplained = root.is_echo and not (state.signal or state.has_taken_notice or state.fault)
    if is_unexplained and state.links_fine_at < state.since and state.waited < _UPLOAD_AFTER_FAILURE_S:
        yield from check_links(state)
    elif state.notice:
        yield from stop_after_notice(state, state.fault or to_fault(state.failures))
    elif state.limits.is_script and None not in done and not state.signal:  # as under torchrun
        if root.event == Exited(-SIGTERM, False):  # a pre-emption, though this rank had no way to say so
            allow_for_saves(state)
        seconds = state.limits.shutdown_timeout_s
        _enter_exiting(state, _AFTER_FAILURE_S if seconds is None else seconds)
        state.fault, state.remind_at = to_fault(state.failures), state.now + 3
        yield Tell([rank for rank in range(state.size) if rank not in done], Terminate())
        yield from release(state, set(range(state.size)))
    else:
        yield from stop(state, to_fault(state.failures))


def check_links(state: State) -> Actions:
    if state.link_check_began is None:
        state.link_check_began = state.now
        yield Run("check_links")


def note_signal(state: State, number: int) -> None:
    state.signal = state.signal or number
    allow_for_saves(state)


def allow_for_saves(state: State, at_least_s: float = 0.0) -> None:
    seconds = max(at_least_s, state.limits.save_limit_s) + state.limits.preemption_grace_s
    state.save_until = min(state.save_until, state.now + seconds)


def signalled(state: State, event: m.Signalled) -> Actions:
    is_second = bool(state.signal)
    note_signal(state, event.number)
    is_over = state.phase in (Phase.EXITING, Phase.STOPPING)
    is_running = bool(state.connected) and not is_over and state.phase is not Phase.BACKING_OFF
    if event.number != SIGINT:
        if state.phase is Phase.STOPPING:
            state.since = state.now  # it is ending anyway, and from now on has little time
        elif not is_over:
            error = PreemptionError(f"The run was pre-empted: the driver got {Signals(event.number).name}.")
            yield from stop(state, Fault("fatal", error))
    elif is_second:
        yield from end(state, Fault("fatal", KeyboardInterrupt()))
    elif is_running and state.limits.may_restart:  # it may save on its way out; a WorkerGroup's workers only serve
        _enter_exiting(state, ANSWER_S)
        state.fault, state.remind_at = Fault("fatal", KeyboardInterrupt()), state.now + 1
        yield Tell([rank for rank in range(state.size) if rank not in state.done], Interrupt())
    else:
        yield from stop(state, Fault("fatal", KeyboardInterrupt()))


def may_be_saving(state: State) -> bool:
    """Whether code that still runs may be acting on the notice. Nothing tells a slow save from other work."""
    notice = state.notice
    assert notice
    if notice.threshold is None or _ranks_in_handlers(state):
        return True
    if not notice.threshold or state.present - state.done <= state.stuck:
        return False
    if notice.safe_at is not None:
        return state.now < notice.safe_at
    storage = state.storage
    has_saved_in_vain = bool(state.lost) and storage.first_unstored < math.inf and not storage.may_complete
    return not has_saved_in_vain


def is_storing(state: State) -> bool:
    """Whether a checkpoint is on its way, and can arrive."""
    storage = state.storage
    return storage.is_uploading and storage.first_unstored < math.inf and (storage.may_complete or not state.lost)


def preempted(state: State) -> Fault:
    assert state.notice
    host = state.layout.host_of_rank[state.notice.info.preempted_ranks[0]]
    return state.host_fault("preempted", PreemptionError(state.notice.cause), host)


def stop_after_notice(state: State, fault: Fault) -> Actions:
    """A rank whose code has ended may still be saving, in a thread or an exit handler."""
    if state.now >= state.save_until:
        yield _limit_has_passed(state)
    elif state.done & _still_exiting(state):
        _enter_exiting(state, 0)
        state.fault = fault
        return
    yield from stop(state, fault)


def release(state: State, which: Set[int]) -> Actions:
    if waiting := which - state.released:
        state.released |= waiting
        yield Tell(sorted(waiting), Release())


def await_exits(state: State, event: m.Tick) -> Actions:
    is_uploading = (
        _is_asked_to_end(state) and is_storing(state) and state.storage.first_unstored < state.reports_at_exit
    )
    if not is_uploading:
        yield from release(state, state.done)
    if all(ended.rank is not None for ended in state.exits):
        if is_uploading or _awaited_exits(state):
            if state.now < state.save_until:
                return
            yield _limit_has_passed(state)
        elif _still_exiting(state) and state.exit_by > state.since:
            yield say(f"ending {ranks(_still_exiting(state))}, which still ran after {state.waited:.0f} s")
    crashes = [ended for ended in state.exits if ended.event != CLEAN_EXIT and ended.rank is not None]
    if crashes and not state.fault:
        # A framework may abort as it shuts down, merely because a peer has left first.
        if state.limits.is_script and not root_cause(crashes).is_echo:
            state.fault = to_fault(crashes)
        else:
            yield say("warning, after its work was done: " + to_fault(crashes).summary)
    yield from stop(state, state.fault)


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
        state.suspects = ()
        enter(state, Phase.STOPPING)
        yield Run("clear_hosts")
        if fault and fault.kind not in ("resize", "bad-host", "fatal"):
            detail = str(fault.error).partition("\n")[2].strip()
            where = {"rank": fault.rank, "host": fault.host}
            yield WriteLog("failure", {"kind": fault.kind, **where, "summary": fault.summary, "detail": detail})
            if state.counts.failed_at is None:
                state.counts = replace(state.counts, failed_at=state.now)


def finish_stopping(state: State, event: m.Tick) -> Actions:
    """No attempt ends before its hosts have sent all that they have, or while a checkpoint is being listed."""
    if len(state.gone) < len(state.layout.names):
        if state.waited < (_DYING_AFTER_SIGNAL_S if state.signal else _DYING_S):
            return
        late = [host for host in range(len(state.layout.names)) if host not in state.gone]
        yield say(f"warning: going on without word that the workers on {_names(state, late)} have ended")
        state.gone |= set(late)
        yield from map(m.Drop, late)
    if state.storage.is_committing:
        return
    if state.storage.first_unstored < math.inf:
        yield say("not every rank finished its part of the last checkpoint, so it is dropped")
    fault = state.fault
    if fault and (exceptions := getattr(fault.error, "worker_failures", None)):
        yield m.CallBack(exceptions)
    # An elastic run that was doing well must not end for having tried new hosts.
    cannot_grow = state.counts.is_growing and len(state.connected) < state.size and bool(state.layout.newcomers)
    if fault and fault.kind == "bad-host" and state.may_restart(fault.kind):
        hosts = replace(state.counts.hosts, replacements=state.counts.hosts.replacements + 1)
        state.counts = replace(state.counts, hosts=hosts, workers=state.size)
        enter(state, Phase.BACKING_OFF)
    elif fault and fault.kind != "fatal" and state.may_restart(kind := "resize" if cannot_grow else fault.kind):
        failures, preemptions = state.cost_of(kind)
        in_a_row = 0 if state.storage.stored or state.has_advanced else state.counts.without_checkpoint + 1
        number, is_growing = state.counts.attempt + 1, fault.kind == "resize"
        failed_at, hosts = state.counts.failed_at, state.counts.hosts
        state.counts = Counts(number, failures, preemptions, in_a_row, state.size, is_growing, failed_at, hosts)
        yield say(str(fault.error))
        yield say(_restart_line(state))
        if cannot_grow:
            yield say(f"leaving {listing(state.layout.newcomers)} out for now")
            yield Run("exclude_new_hosts")
        else:
            yield from note_fault(state, fault)
        enter(state, Phase.BACKING_OFF)
    else:
        yield from end(state, fault)


def back_off(state: State, event: m.Tick) -> Actions:
    if state.waited >= delay_s(state.counts) and not state.suspects:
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


def remind(state: State, event: m.Tick) -> Actions:
    if state.now >= state.remind_at:
        # Long waits that are harmless, such as for rank 0's last evaluation, are mentioned less and less often.
        is_harmless = bool(state.returned) and state.phase is not Phase.STOPPING
        is_harmless &= not (state.is_in_outage or _is_asked_to_end(state))
        state.remind_at = state.now + (max(REMIND_S, state.waited) if is_harmless else REMIND_S)
        if what := awaited(state):
            yield say(f"waiting for {what}")


def awaited(state: State) -> str:
    """What the run waits for. Empty while it trains, and while it is placed, where the placer says why."""
    everyone = frozenset(range(state.size))
    if quiet := [host for host, outage in state.outages.items() if outage.is_down or not outage.is_starting]:
        return f"{_names(state, quiet)} to answer"
    if state.links_broken_at is not None:
        return "the network to come back"
    if state.storage.stuck_s >= REMIND_S / 3:
        return f"the run directory, which has not answered for {state.storage.stuck_s:.0f} s"
    match state.phase:
        case Phase.MEASURING if state.is_checking:
            return "the check of the hosts"
        case Phase.MEASURING:
            return f"{_names(state, list(state.outages)) or 'the hosts'} to start and measure the network"
        case Phase.STARTING if not state.has_started:
            return "the hosts to be sent the job and its checkpoint"
        case Phase.STARTING if len(state.loaded) < state.size:
            return f"{ranks(everyone - state.loaded)} to import the framework and the training code"
        case Phase.STARTING:
            return f"{ranks(everyone - state.connected)} to connect"
        case Phase.TRAINING if state.returned:
            return f"{ranks(everyone - state.returned)}; {ranks(state.returned)} finished"
        case Phase.PREEMPTING | Phase.SETTLING | Phase.EXITING if state.save_until < math.inf:
            limit = f"for up to {state.save_until - state.now:.0f} s ({state.limits.shutdown_setting})"
            again = "Ctrl-C again" if state.signal == SIGINT else "a second signal"
            return f"the workers to save and end, {limit}" + (f"; {again} ends them now" if state.signal else "")
        case Phase.PREEMPTING | Phase.SETTLING:
            return "the workers' last checkpoint"
        case Phase.EXITING if state.failures and not state.notice:
            limit = f"for up to {state.exit_by - state.now:.0f} s ({state.limits.shutdown_setting})"
            return f"{ranks(_still_exiting(state))} to end, {limit}, since the script has failed"
        case Phase.EXITING:
            return f"the threads and exit handlers of {ranks(_still_exiting(state))}"
        case Phase.STOPPING if late := set(range(len(state.layout.names))) - state.gone:
            return f"the killed workers on {_names(state, sorted(late))} to free their memory"
        case Phase.STOPPING:
            return "a checkpoint to be stored"
    return ""


def _enter_exiting(state: State, seconds: float) -> None:
    enter(state, Phase.EXITING)
    state.exit_by, state.reports_at_exit = state.now + seconds, state.storage.reports


def _is_asked_to_end(state: State) -> bool:
    return state.notice is not None or state.save_until < math.inf


def _ranks_in_handlers(state: State) -> frozenset[int]:
    """None if all ranks wait for each other, or if the job has checkpointed and then gone back to training."""
    running, late_reports = state.present - state.done, state.notice.late_reports if state.notice else None
    has_gone_on = late_reports is not None and state.storage.reports > late_reports
    return frozenset() if has_gone_on or running <= state.stuck else running & state.handling


def _awaited_exits(state: State) -> frozenset[int]:
    exiting = _still_exiting(state)
    if state.now < state.exit_by:
        return exiting
    if not _is_asked_to_end(state):
        return frozenset()
    if state.limits.is_script or state.waited < _EXIT_S:
        return exiting & (state.done | _ranks_in_handlers(state))
    return _ranks_in_handlers(state)


def _limit_has_passed(state: State) -> WriteLog:
    limits = state.limits
    return say(f"warning: ending the workers, which have had {limits.save_limit_s:g} s ({limits.shutdown_setting})")


def _stop_for_network(state: State) -> Actions:
    """If it has never worked, trying again would only delay the news."""
    assert state.connect_error
    yield from stop(state, Fault("network" if state.counts.attempt else "fatal", state.connect_error))


def _in_light_of_notice(state: State, fault: Fault) -> Fault:
    """A rank that was about to be pre-empted has not failed by dying, nor has a job by leaving when it was told."""
    notice = state.notice
    if not notice or fault.kind == "fatal":
        return fault
    if not state.has_taken_notice and (fault.kind == "raised" or fault.rank not in notice.info.preempted_ranks):
        return fault
    text = f"The run was pre-empted: {notice.cause}."
    if fault.kind == "raised" and not any(word in fault.summary for word in ("SystemExit", "SIGTERM")):
        text += f"\n\n{fault.error}"  # it may be the save that has failed
    error = PreemptionError(text, notice.info)
    never_asks = notice.threshold == 0 or (notice.threshold is None and bool(state.handling))
    has_checkpointed = bool(state.handling) and state.storage.stored > notice.storage.stored
    if not (notice.is_sigterm and never_asks) or state.signal or has_checkpointed:
        return replace(fault, kind="preempted", error=error)
    # Nothing shows that such a job can resume, so it restarts only as often as it may after a failure.
    stopped = WorkerGroupError(f"The run was stopped: {notice.cause}.")
    return replace(fault, kind="killed", error=error if state.handling else stopped)


def _still_exiting(state: State) -> frozenset[int]:
    return state.present - {one.rank for one in (*state.exits, *state.failures) if isinstance(one.event, Exited)}


def _restart_line(state: State) -> str:
    line, failures = "restarting", state.counts.failures
    if delay := delay_s(state.counts):
        line += f" in {delay:g} s"
    if failures and state.limits.max_failures >= 0:
        return f"{line} (failures: {failures} of {state.limits.max_failures} allowed)"
    return f"{line} (failures: {failures})" if failures else line


def _names(state: State, hosts: list[int]) -> str:
    return listing([state.layout.names[host] for host in hosts])
