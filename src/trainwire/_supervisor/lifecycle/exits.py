"""How workers end: by returning, by failing or on a signal, and how long each may take to save and exit."""

from __future__ import annotations

import math
from collections.abc import Set
from signal import SIGINT, SIGTERM, Signals

from trainwire._agent.protocol.events import Exited, HoldState, Interrupt, Raised, Release, Terminate
from trainwire._errors import PreemptionError
from trainwire._net.explain.words import ranks
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.attempts import end, enter, stop
from trainwire._supervisor.lifecycle.failures import CLEAN_EXIT, Fault, root_cause, to_fault
from trainwire._supervisor.lifecycle.messages import Actions, Tell, WriteLog, say
from trainwire._supervisor.lifecycle.outages import check_links
from trainwire._supervisor.lifecycle.state import Phase, State

ANSWER_S = 10.0  # for a worker to say what it does about a signal
_AFTER_FAILURE_S = 30.0  # torchrun's default
_SETTLE_S = 0.3
_SETTLE_AT_MOST_S = 3.3  # for the death behind a "connection reset", or for the rest of a checkpoint
_SAVE_AFTER_FAILURE_S = 15.0
_UPLOAD_AFTER_FAILURE_S = 120.0


def finish(state: State) -> Actions:
    """Once the code of every rank has returned."""
    _enter_exiting(state, state.limits.exit_timeout_s)
    state.fault = preempted(state) if state.has_taken_notice else None
    yield from release(state, state.ranks.done)


def worker_ended(state: State, event: m.WorkerEnded) -> Actions:
    failure = event.failure
    if failure.rank is not None:
        state.ranks.done |= {failure.rank}
    if failure.rank in state.ranks.returned or state.phase is Phase.EXITING:
        if isinstance(failure.event, Exited):
            state.ranks.exits += (failure,)
    elif all(failure.rank != earlier.rank for earlier in state.ranks.failures):
        state.ranks.failures += (failure,)
        if state.phase is not Phase.SETTLING:
            enter(state, Phase.SETTLING)
            if state.holds_state:
                yield Tell(range(state.size), HoldState())
    elif isinstance(failure.event, Exited):  # of a rank that had raised, so that nobody waits for it to end
        state.ranks.exits += (failure,)


def settle(state: State, event: m.Tick) -> Actions:
    """Waits for the failure that explains the others, and for checkpoints that can still become whole."""
    root, storage = root_cause(state.ranks.failures), state.storage
    done = state.ranks.returned | {failure.rank for failure in state.ranks.failures}
    lacks_some = len(done - {None}) < state.size
    waits = (
        # A death needs no more evidence. An exception may be the echo of one that has yet to arrive.
        (lacks_some and isinstance(root.event, Raised), _SETTLE_S),
        (lacks_some and (root.is_echo or storage.may_complete), _SETTLE_AT_MOST_S),
        # report() is no barrier, so a slower rank may still be saving for a report that the failed one has made.
        (storage.is_one_behind, _SAVE_AFTER_FAILURE_S if storage.stored else _SETTLE_AT_MOST_S),
        (storage.is_uploading and storage.may_complete, _UPLOAD_AFTER_FAILURE_S),
    )
    has_time = state.now < state.shutdown.save_until
    if has_time and any(is_worth_it and state.waited < seconds for is_worth_it, seconds in waits):
        return
    if has_time and state.shutdown.notice and None not in done and (may_be_saving(state) or is_storing(state)):
        return
    # Only broken connections have been seen, so a lost host or a broken link may lie behind them.
    is_unexplained = root.is_echo and not (state.shutdown.signal or state.has_taken_notice or state.fault)
    if is_unexplained and state.links.fine_at < state.since and state.waited < _UPLOAD_AFTER_FAILURE_S:
        yield from check_links(state)
    elif state.shutdown.notice:
        yield from stop_after_notice(state, state.fault or to_fault(state.ranks.failures))
    elif state.limits.terminates_after_failure and None not in done and not state.shutdown.signal:
        if root.event == Exited(-SIGTERM, False):  # a pre-emption, though this rank had no way to say so
            allow_for_saves(state)
        seconds = state.limits.shutdown_timeout_s
        _enter_exiting(state, _AFTER_FAILURE_S if seconds is None else seconds)
        state.fault, state.remind_at = to_fault(state.ranks.failures), state.now + 3
        yield Tell([rank for rank in range(state.size) if rank not in done], Terminate())
        yield from release(state, set(range(state.size)))
    else:
        yield from stop(state, to_fault(state.ranks.failures))


def signalled(state: State, event: m.Signalled) -> Actions:
    is_second = bool(state.shutdown.signal)
    note_signal(state, event.number)
    is_over = state.phase in (Phase.EXITING, Phase.STOPPING)
    is_running = bool(state.ranks.connected) and not is_over and state.phase is not Phase.BACKING_OFF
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
        yield Tell([rank for rank in range(state.size) if rank not in state.ranks.done], Interrupt())
    else:
        yield from stop(state, Fault("fatal", KeyboardInterrupt()))


def note_signal(state: State, number: int) -> None:
    state.shutdown.signal = state.shutdown.signal or number
    allow_for_saves(state)


def allow_for_saves(state: State, at_least_s: float = 0.0) -> None:
    seconds = max(at_least_s, state.limits.save_limit_s) + state.limits.preemption_grace_s
    state.shutdown.save_until = min(state.shutdown.save_until, state.now + seconds)


def may_be_saving(state: State) -> bool:
    """Whether code that still runs may be acting on the notice. Nothing tells a slow save from other work."""
    notice = state.shutdown.notice
    assert notice
    if notice.threshold is None or _ranks_in_handlers(state):
        return True
    if not notice.threshold or state.present - state.ranks.done <= state.ranks.stuck:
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
    assert state.shutdown.notice
    host = state.layout.host_of_rank[state.shutdown.notice.info.preempted_ranks[0]]
    return state.host_fault("preempted", PreemptionError(state.shutdown.notice.cause), host)


def stop_after_notice(state: State, fault: Fault) -> Actions:
    """A rank whose code has ended may still be saving, in a thread or an exit handler."""
    if state.now >= state.shutdown.save_until:
        yield _limit_has_passed(state)
    elif state.ranks.done & state.still_exiting:
        _enter_exiting(state, 0)
        state.fault = fault
        return
    yield from stop(state, fault)


def release(state: State, which: Set[int]) -> Actions:
    if waiting := which - state.ranks.released:
        state.ranks.released |= waiting
        yield Tell(sorted(waiting), Release())


def await_exits(state: State, event: m.Tick) -> Actions:
    is_uploading = (
        state.shutdown.is_asked_for
        and is_storing(state)
        and state.storage.first_unstored < state.shutdown.reports_at_exit
    )
    if not is_uploading:
        yield from release(state, state.ranks.done)
    if all(ended.rank is not None for ended in state.ranks.exits):
        if is_uploading or _awaited_exits(state):
            if state.now < state.shutdown.save_until:
                return
            yield _limit_has_passed(state)
        elif state.still_exiting and state.shutdown.exit_by > state.since:
            yield say(f"ending {ranks(state.still_exiting)}, which still ran after {state.waited:.0f} s")
    crashes = [ended for ended in state.ranks.exits if ended.event != CLEAN_EXIT and ended.rank is not None]
    if crashes and not state.fault:
        # A framework may abort as it shuts down, merely because a peer has left first.
        if state.limits.is_judged_by_exit_code and not root_cause(crashes).is_echo:
            state.fault = to_fault(crashes)
        else:
            yield say("warning, after its work was done: " + to_fault(crashes).summary)
    yield from stop(state, state.fault)


def _enter_exiting(state: State, seconds: float) -> None:
    enter(state, Phase.EXITING)
    state.shutdown.exit_by, state.shutdown.reports_at_exit = state.now + seconds, state.storage.reports


def _ranks_in_handlers(state: State) -> frozenset[int]:
    """None if all ranks wait for each other, or if the job has checkpointed and then gone back to training."""
    running, late_reports = (
        state.present - state.ranks.done,
        state.shutdown.notice.late_reports if state.shutdown.notice else None,
    )
    has_gone_on = late_reports is not None and state.storage.reports > late_reports
    return frozenset() if has_gone_on or running <= state.ranks.stuck else running & state.ranks.handling


def _awaited_exits(state: State) -> frozenset[int]:
    exiting = state.still_exiting
    if state.now < state.shutdown.exit_by:
        return exiting
    if not state.shutdown.is_asked_for:
        return frozenset()
    if state.waited < state.limits.exit_timeout_s:
        return exiting & (state.ranks.done | _ranks_in_handlers(state))
    return _ranks_in_handlers(state)


def _limit_has_passed(state: State) -> WriteLog:
    limits = state.limits
    return say(f"warning: ending the workers, which have had {limits.save_limit_s:g} s ({limits.shutdown_setting})")
