"""Gives a job that is about to lose a host, or its driver, the chance to checkpoint. Also grows an elastic job."""

from __future__ import annotations

import math
from collections.abc import Iterable
from signal import SIGINT, SIGTERM, Signals

from msgspec.structs import replace

from trainwire._agent.protocol.events import Agreed, Answer, Preempting
from trainwire._errors import PreemptionInfo, TrainingFailedError
from trainwire._supervisor.lifecycle import exits
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.attempts import enter, stop
from trainwire._supervisor.lifecycle.exits import ANSWER_S
from trainwire._supervisor.lifecycle.failures import CLEAN_EXIT, Fault
from trainwire._supervisor.lifecycle.messages import Actions, Run, Tell, say
from trainwire._supervisor.lifecycle.state import PendingPreemption, Phase, State

_DRAIN_S = 120.0  # for a drain that names no deadline
_LOOK_EVERY_S = 2.0
_LINGER_S = 2.0  # for a loop that returns once it has checkpointed
_HANDLER_S = 30.0  # a job that still reports this long after its checkpoint has gone back to training


def look_around(state: State, event: m.Tick) -> Actions:
    """It grows just after a checkpoint, so that hardly any work is lost."""
    interval_s = state.limits.resize_interval_s
    has_stored, state.polling.stored_at_look = state.storage.stored > state.polling.stored_at_look, state.storage.stored
    if interval_s is not None and has_stored and state.now >= state.polling.grow_at:
        state.polling.grow_at = state.now + interval_s
        yield Run("look_for_room")
    elif state.now >= state.polling.look_at:
        state.polling.look_at = math.inf
        yield Run("look")


def looked(state: State, event: m.Looked) -> Actions:
    state.polling.look_at = state.now + _LOOK_EVERY_S
    if event.ending:
        yield from _give_last_notice(state, event.ending)
    elif hosts := [host for host, node in enumerate(state.layout.nodes) if node in event.draining]:
        deadline_ms = min(filter(None, (event.draining[state.layout.nodes[host]] for host in hosts)), default=None)
        seconds = max(0.0, deadline_ms / 1000 - event.unix_time) if deadline_ms else _DRAIN_S
        cause = f"{state.limits.manager} is draining {state.layout.names_of(hosts)}"
        yield say(f"{cause}; the workers have about {seconds:.0f} s to checkpoint")
        exits.allow_for_saves(state, at_least_s=seconds)
        info, deadline = _info(state, hosts, deadline_ms), state.now + seconds + state.limits.preemption_grace_s
        yield from _give_notice(state, PendingPreemption(cause, info, False, state.now, deadline, state.storage))
    elif event.can_grow and not state.ranks.returned:
        yield from stop(state, Fault("resize", TrainingFailedError("there is room for more workers")))


def signalled(state: State, event: m.Signalled) -> Actions:
    if event.number == SIGINT or not state.ranks.connected:
        yield from exits.signalled(state, event)
    elif not state.shutdown.signal:
        exits.note_signal(state, event.number)
        yield from _on_signal(state, range(len(state.layout.names)), "the driver", event.number, event.unix_time)


def terminated(state: State, event: m.WorkerTerminated) -> Actions:
    if any(end.event != CLEAN_EXIT for end in state.command.ends):
        return  # its launcher ends it, since another rank has failed
    exits.allow_for_saves(state)
    if state.phase is not Phase.EXITING and not (state.shutdown.notice and state.shutdown.notice.is_sigterm):
        host = state.layout.host_of_rank[event.rank]
        who = f"rank {event.rank} on {state.layout.names[host]}"
        yield from _on_signal(state, [host], who, SIGTERM, event.unix_time)


def counted(state: State, event: m.Counted) -> Actions:
    if notice := state.shutdown.notice:
        state.shutdown.notice = replace(
            notice, questions={**notice.questions, event.rank: (event.number, event.question.calls)}
        )
        if notice.threshold is not None:
            yield _answer(notice, event.rank, event.number)


def agree(state: State, event: m.Tick) -> Actions:
    """All ranks must see the notice at the same call, so they settle on the highest count."""
    notice = state.shutdown.notice
    if not notice or notice.threshold is not None:
        return
    if state.present <= state.ranks.done | notice.questions.keys() or state.now - notice.since >= ANSWER_S:
        threshold = max((calls for _, calls in notice.questions.values()), default=0)
        state.shutdown.notice = notice = replace(notice, threshold=threshold)
        for rank, (number, _) in notice.questions.items():
            yield _answer(notice, rank, number)
        # A drain sends no signal. For a job that neither asks nor reports checkpoints, a handler is the only chance.
        if not (notice.is_sigterm or state.shutdown.is_last_attempt or threshold or state.storage.stored):
            yield Tell(_running(state), Preempting(signals=(SIGTERM,)))


def follow_save(state: State, event: m.Tick) -> Actions:
    notice, storage, now = state.shutdown.notice, state.storage, state.now
    if not notice or notice.threshold is None:
        return
    if notice.safe_at is None:
        if storage.stored > notice.storage.stored and (storage.was_warned or not notice.threshold):
            state.shutdown.notice = replace(notice, safe_at=now + _LINGER_S if storage.was_warned else now)
    elif notice.late_reports is None and now >= notice.safe_at + _HANDLER_S:
        state.shutdown.notice = replace(notice, late_reports=storage.reports)
    if state.has_taken_notice and not exits.is_storing(state):
        yield from exits.release(state, state.ranks.done)  # a peer that waits for such a rank cannot run its handler


def await_save(state: State, event: m.Tick) -> Actions:
    notice = state.shutdown.notice
    assert notice
    is_safe = notice.safe_at is not None
    is_needed = not is_safe or state.storage.first_unstored < notice.storage.reports
    is_unheeded = not (notice.threshold or state.ranks.handling)
    runs_on = is_unheeded and not is_safe and not state.hosts.gone and state.now < notice.deadline
    has_work = runs_on or exits.may_be_saving(state) or (is_needed and exits.is_storing(state))
    if not has_work or state.now >= state.shutdown.save_until:
        yield from exits.stop_after_notice(state, state.fault or exits.preempted(state))


def _on_signal(state: State, hosts: Iterable[int], who: str, number: int, unix_time: float) -> Actions:
    """When the platform will kill the job is not known, so only the user's own limit is given as a deadline."""
    cause, seconds = f"{who} got {Signals(number).name}", state.limits.shutdown_timeout_s
    info = _info(state, hosts, None if seconds is None else int(1000 * (unix_time + seconds)))
    yield say(f"{cause}; the workers may save before they are ended")
    yield from _give_notice(
        state, PendingPreemption(cause, info, True, state.now, state.now, state.storage), (number, SIGTERM)
    )
    state.remind_at = state.now + 3  # a handler may do nothing, so the user soon learns how to end the wait


def _give_last_notice(state: State, ending: m.Ending) -> Actions:
    """It sets no deadline of its own: a job that does not checkpoint may yet finish before the scheduler's SIGTERM."""
    info = _info(state, range(len(state.layout.names)), ending.deadline_ms)
    yield say(f"{ending.cause}; the run ends after its next checkpoint")
    state.shutdown.is_last_attempt = True
    notice = PendingPreemption(ending.cause, info, False, state.now, math.inf, state.storage)
    yield from _give_notice(state, notice, (ending.signal,) if ending.signal else ())


def _give_notice(state: State, notice: PendingPreemption, signals: tuple[int, ...] = ()) -> Actions:
    earlier = state.shutdown.notice
    if earlier and earlier.threshold != 0:  # the ranks must not come to see it at another call
        notice = replace(earlier, cause=notice.cause, info=notice.info, is_sigterm=True, deadline=notice.deadline)
    state.shutdown.notice = notice
    if state.phase is not Phase.SETTLING:
        enter(state, Phase.PREEMPTING)
    yield Tell(_running(state), Preempting(signals=signals))


def _running(state: State) -> list[int]:
    return sorted(state.present - state.ranks.done)


def _info(state: State, hosts: Iterable[int], deadline_ms: int | None) -> PreemptionInfo:
    ranks: dict[str, list[int]] = {state.layout.nodes[host]: [] for host in hosts}
    for rank, host in enumerate(state.layout.host_of_rank):
        ranks.get(state.layout.nodes[host], []).append(rank)
    return PreemptionInfo(deadline_ms, ranks)


def _answer(notice: PendingPreemption, rank: int, number: int) -> Tell:
    assert notice.threshold is not None
    return Tell([rank], Answer(number, Agreed(notice.threshold, notice.info)))
