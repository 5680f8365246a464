"""The way of an attempt: from placing its workers, through their end, to the next attempt."""

from __future__ import annotations

import math
from collections.abc import Set
from signal import SIGINT, SIGTERM

from msgspec.structs import replace

from trainwire._errors import ControllerError, PreemptionError, WorkerGroupError
from trainwire._net.explain.words import count, listing, ranks
from trainwire._protocol.events import Exited, HoldState, Interrupt, Order, Raised, Release, Terminate
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.blame import note_fault
from trainwire._supervisor.lifecycle.failures import CLEAN_EXIT, Fault, root_cause, to_fault
from trainwire._supervisor.lifecycle.messages import Actions, Log, Run, Tell, say
from trainwire._supervisor.lifecycle.state import Counts, Phase, State

START_TIMEOUT_S = 1800.0
ONE_WAY_DEADLINE_S = 10.0
SIGTERM_S = 25.0  # Kubernetes and Slurm send SIGKILL 30 s after SIGTERM
REMIND_S = 30.0
_GOT_SIGTERM = "The run was pre-empted: the driver got SIGTERM."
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
    yield Log("attempt_started", {"attempt": state.counts.attempt, "workers": state.size})
    if state.counts.workers not in (0, state.size):
        yield Log("resized", {"workers": state.size, "text": f"going on with {count(state.size, 'worker')}"})
    enter(state, Phase.MEASURING)
    yield Run("measure")


def measured(state: State, event: m.Measured) -> Actions:
    state.doubt = event.error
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
            yield Log("phase", {"name": "connect"})
    elif event.point == "connected":
        state.connected |= {event.rank}
        if len(state.connected) == state.size and state.phase is Phase.STARTING:
            enter(state, Phase.TRAINING)
            state.grow_at = state.now + (state.limits.resize_interval_s or 0)
            yield Log("phase", {"name": "train"})
    elif event.point == "keeps_state":
        state.keeps_state = True
    elif event.point == "advanced":
        state.has_advanced = True
    elif event.point == "returned":
        if not state.returned:
            state.remind_at = state.now + 2 * REMIND_S
        state.returned |= {event.rank}
    has_finished = len(state.returned) == state.size
    if state.counts.failed_at is not None and (event.point in ("stepped", "advanced") or has_finished):
        yield Log("recovered", {"seconds": round(state.now - state.counts.failed_at, 3)})
        state.counts = replace(state.counts, failed_at=None)
    if has_finished and not state.failures and state.phase is not Phase.EXITING:
        enter(state, Phase.EXITING)
        yield Tell(range(state.size), Release())


def check_start(state: State, event: m.Tick) -> Actions:
    if state.is_in_outage or state.now < state.retry_until:  # an outage has a limit of its own
        state.since = state.now
    elif state.doubt and len(state.loaded) == state.size and state.waited >= ONE_WAY_DEADLINE_S:
        yield from _stop_for_network(state)
    elif state.has_started and state.waited >= START_TIMEOUT_S:
        error = WorkerGroupError(f"Waited {START_TIMEOUT_S:g} s in vain for {awaited(state)}.")
        yield from stop(state, Fault("hang", error))


def worker_ended(state: State, event: m.WorkerEnded) -> Actions:
    failure = event.failure
    if failure.rank in state.returned or state.phase is Phase.EXITING:
        if isinstance(failure.event, Exited):
            state.exits += (failure,)
    elif all(failure.rank != earlier.rank for earlier in state.failures):
        state.failures += (failure,)
        if state.phase is not Phase.SETTLING:
            enter(state, Phase.SETTLING)
            if state.holds_state:
                yield Tell(range(state.size), HoldState())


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
        (state.notice is not None and bool(state.notice.handling - done), SIGTERM_S),
    )
    has_time = state.now - state.signalled_at < SIGTERM_S
    if has_time and any(is_worth_it and state.waited < seconds for is_worth_it, seconds in waits):
        return
    # Only broken connections have been seen, so a lost host or a broken link may lie behind them.
    if has_time and root.is_echo and state.links_fine_at < state.since and state.waited < _UPLOAD_AFTER_FAILURE_S:
        yield from check_links(state)
    elif state.limits.is_script and None not in done and not (state.notice or state.signal):  # as under torchrun
        yield from _let_script_end(state, to_fault(state.failures), done, Terminate())
    else:
        yield from stop(state, to_fault(state.failures))


def check_links(state: State) -> Actions:
    if state.link_check_began is None:
        state.link_check_began = state.now
        yield Run("check_links")


def note_signal(state: State, number: int) -> None:
    if not state.signal:
        state.signal, state.signalled_at = number, state.now


def signalled(state: State, event: m.Signalled) -> Actions:
    is_second = bool(state.signal)
    note_signal(state, event.number)
    error = KeyboardInterrupt() if event.number == SIGINT else PreemptionError(_GOT_SIGTERM)
    is_running = bool(state.connected) and state.phase not in (Phase.EXITING, Phase.STOPPING, Phase.BACKING_OFF)
    if event.number == SIGINT and is_second:
        yield from end(state, Fault("fatal", error))
    elif event.number == SIGINT and is_running and state.limits.is_script:  # it may save on its way out
        yield from _let_script_end(state, Fault("fatal", error), state.returned, Interrupt())
    elif event.number == SIGTERM and state.phase in (Phase.EXITING, Phase.STOPPING):
        state.since = state.now  # it is ending anyway, and from now on has little time
    elif event.number == SIGTERM and state.phase is Phase.SETTLING:
        return  # it is saving what it can, and will not restart
    else:
        yield from stop(state, Fault("fatal", error))


def await_exits(state: State, event: m.Tick) -> Actions:
    """A script's threads and exit handlers are part of its work, as under torchrun. A function's ends as it returns."""
    limit = math.inf if state.limits.is_script else _EXIT_S
    if state.signal or state.fault:
        limit = SIGTERM_S
    if _still_exiting(state) and all(ended.rank is not None for ended in state.exits):
        if state.waited < limit:
            return
        yield say(f"ending {ranks(_still_exiting(state))}: a thread or exit handler still ran after {limit:.0f} s")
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
            yield Log("failure", {"kind": fault.kind, **where, "summary": fault.summary, "detail": detail})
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
            yield Run("shun_newcomers")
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
        yield Log("phase", {"name": "place"})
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
        is_harmless = bool(state.returned) and state.phase is not Phase.STOPPING and not state.is_in_outage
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
        case Phase.PREEMPTING | Phase.SETTLING:
            return "the workers' last checkpoint"
        case Phase.EXITING if state.signal == SIGINT:
            return f"the script to end, for up to {SIGTERM_S:.0f} s; Ctrl-C again ends it now"
        case Phase.EXITING if state.fault:
            return f"{ranks(_still_exiting(state))} to end, for up to {SIGTERM_S:.0f} s, since the script has failed"
        case Phase.EXITING:
            return f"the threads and exit handlers of {ranks(_still_exiting(state))}"
        case Phase.STOPPING if late := set(range(len(state.layout.names))) - state.gone:
            return f"the killed workers on {_names(state, sorted(late))} to free their memory"
        case Phase.STOPPING:
            return "a checkpoint to be stored"
    return ""


def _let_script_end(state: State, fault: Fault, done: Set[int | None], order: Order) -> Actions:
    enter(state, Phase.EXITING)
    state.fault, state.remind_at = fault, state.now + (1 if state.signal else 3)
    yield Tell([rank for rank in range(state.size) if rank not in done], order)
    yield Tell(range(state.size), Release())


def _stop_for_network(state: State) -> Actions:
    """If it has never worked, trying again would only delay the news."""
    assert state.doubt
    yield from stop(state, Fault("network" if state.counts.attempt else "fatal", state.doubt))


def _in_light_of_notice(state: State, fault: Fault) -> Fault:
    """A rank that was about to be pre-empted has not failed by dying."""
    notice = state.notice
    if not notice or fault.kind in ("raised", "fatal") or fault.rank not in notice.info.preempted_ranks:
        return fault
    if notice.is_sigterm and notice.threshold == 0 and not state.signal:
        # A loop that never asks is simply killed by SIGTERM, whether or not this rank could put it off.
        return replace(fault, kind="killed", error=WorkerGroupError(f"The run was stopped: {notice.cause}."))
    error = PreemptionError(f"The run was pre-empted: {notice.cause}.", notice.info)
    return replace(fault, kind="preempted", error=error)


def _still_exiting(state: State) -> list[int]:
    ended = {one.rank for one in (*state.exits, *state.failures) if isinstance(one.event, Exited)}
    return [rank for rank, host in enumerate(state.layout.host_of_rank) if rank not in ended and host not in state.gone]


def _restart_line(state: State) -> str:
    line, failures = "restarting", state.counts.failures
    if delay := delay_s(state.counts):
        line += f" in {delay:g} s"
    if failures and state.limits.max_failures >= 0:
        return f"{line} (failures: {failures} of {state.limits.max_failures} allowed)"
    return f"{line} (failures: {failures})" if failures else line


def _names(state: State, hosts: list[int]) -> str:
    return listing([state.layout.names[host] for host in hosts])
