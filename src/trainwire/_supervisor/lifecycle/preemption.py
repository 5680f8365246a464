"""Gives a job that is about to lose a host, or its driver, the chance to checkpoint. Also grows an elastic job."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterable
from signal import SIGTERM

from msgspec.structs import replace

from trainwire._errors import PreemptionError, PreemptionInfo, TrainingFailedError
from trainwire._net.explain.words import listing
from trainwire._protocol.events import Answer, Preempting
from trainwire._supervisor.lifecycle import attempts
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.attempts import SIGTERM_S, enter, stop
from trainwire._supervisor.lifecycle.failures import Fault
from trainwire._supervisor.lifecycle.messages import Actions, Run, Tell, say
from trainwire._supervisor.lifecycle.state import Notice, Phase, State

_DRAIN_S = 120.0  # for a drain that names no deadline
_LOOK_EVERY_S = 2.0
_AGREE_S = 3.0
_LINGER_S = 2.0  # for a loop that returns once it has checkpointed
_UPLOAD_S = 600.0


def look_around(state: State, event: m.Tick) -> Actions:
    """It grows just after a checkpoint, so that hardly any work is lost."""
    interval_s = state.limits.resize_interval_s
    has_stored, state.stored_at_look = state.storage.stored > state.stored_at_look, state.storage.stored
    if interval_s is not None and has_stored and state.now >= state.grow_at:
        state.grow_at = state.now + interval_s
        yield Run("look_for_room")
    elif state.now >= state.look_at:
        state.look_at = math.inf
        yield Run("look")


def looked(state: State, event: m.Looked) -> Actions:
    state.look_at = state.now + _LOOK_EVERY_S
    if event.ending:
        yield from _give_last_notice(state, event.ending)
    elif hosts := [host for host, node in enumerate(state.layout.nodes) if node in event.draining]:
        deadline_ms = min(filter(None, (event.draining[state.layout.nodes[host]] for host in hosts)), default=None)
        seconds = max(0.0, deadline_ms / 1000 - event.unix_time) if deadline_ms else _DRAIN_S
        cause = f"Ray is draining {listing([state.layout.names[host] for host in hosts])}"
        yield from _give_notice(state, hosts, cause, deadline_ms, seconds, is_sigterm=False)
    elif event.can_grow and not state.returned:
        yield from stop(state, Fault("resize", TrainingFailedError("there is room for more workers")))


def signalled(state: State, event: m.Signalled) -> Actions:
    if event.number == SIGTERM and state.connected:
        attempts.note_signal(state, SIGTERM)
        yield from _on_sigterm(state, range(len(state.layout.names)), "the driver", event.unix_time)
    else:
        yield from attempts.signalled(state, event)


def terminated(state: State, event: m.Terminated) -> Actions:
    host = state.layout.host_of_rank[event.rank]
    yield from _on_sigterm(state, [host], f"rank {event.rank} on {state.layout.names[host]}", event.unix_time)


def counted(state: State, event: m.Counted) -> Actions:
    if notice := state.notice:
        handling = notice.handling | {event.rank} if event.question.is_handling else notice.handling
        questions = {**notice.questions, event.rank: (event.number, event.question.calls)}
        state.notice = replace(notice, questions=questions, handling=handling)
        if notice.threshold is not None:
            yield _answer(notice, event.rank, event.number)


def agree(state: State, event: m.Tick) -> Actions:
    """All ranks must see the notice at the same call, so they settle on the highest count."""
    notice = state.notice
    if not notice or notice.threshold is not None:
        return
    if len(state.returned | notice.questions.keys()) == state.size or state.now - notice.since >= _AGREE_S:
        threshold = max((calls for _, calls in notice.questions.values()), default=0)
        state.notice = notice = replace(notice, threshold=threshold)
        for rank, (number, _) in notice.questions.items():
            yield _answer(notice, rank, number)


def check_deadline(state: State, event: m.Tick) -> Actions:
    notice, storage, now = state.notice, state.storage, state.now
    if not notice or notice.threshold is None:
        return
    is_heeded = notice.threshold > 0
    if notice.safe_at is None and storage.stored > notice.storage.stored and (storage.was_warned or not is_heeded):
        state.notice = notice = replace(notice, safe_at=now + _LINGER_S if storage.was_warned else now)
    is_in_flight = storage.is_uploading and storage.first_unstored < notice.storage.reports
    if notice.safe_at is not None and now >= notice.safe_at and not is_in_flight:
        is_time = True
    elif storage.is_uploading and (is_in_flight or is_heeded):
        is_time = now >= notice.deadline + _UPLOAD_S
    else:
        is_time = now >= notice.deadline or (notice.is_sigterm and not is_heeded)
    if is_time and not (notice.handling - state.returned and now < notice.deadline):
        host = state.layout.host_of_rank[notice.info.preempted_ranks[0]]
        yield from stop(state, state.host_fault("preempted", PreemptionError(notice.cause), host))


def _on_sigterm(state: State, hosts: Iterable[int], who: str, unix_time: float) -> Actions:
    deadline_ms = int(1000 * (unix_time + SIGTERM_S))
    yield from _give_notice(state, hosts, f"{who} got SIGTERM", deadline_ms, SIGTERM_S, is_sigterm=True)


def _give_last_notice(state: State, ending: m.Ending) -> Actions:
    """It sets no deadline of its own: a job that does not checkpoint may yet finish before the scheduler's SIGTERM."""
    info = PreemptionInfo(ending.deadline_ms, _ranks_by_node(state, range(len(state.layout.names))))
    yield say(f"{ending.cause}; the run ends after its next checkpoint")
    state.is_last_attempt = True
    state.notice = Notice(ending.cause, info, False, state.now, math.inf, state.storage)
    enter(state, Phase.PREEMPTING)
    yield Tell(range(state.size), Preempting(ends_driver=False, warning=ending.signal))


def _ranks_by_node(state: State, hosts: Iterable[int]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {state.layout.nodes[host]: [] for host in hosts}
    for rank, host in enumerate(state.layout.host_of_rank):
        ranks.get(state.layout.nodes[host], []).append(rank)
    return ranks


def _give_notice(
    state: State, hosts: Iterable[int], cause: str, deadline_ms: int | None, seconds: float, is_sigterm: bool
) -> Actions:
    if state.notice and state.notice.is_sigterm:
        return
    info = PreemptionInfo(deadline_ms, _ranks_by_node(state, hosts))
    deadline = state.now + seconds + state.limits.preemption_grace_s
    yield say(f"{cause}; the workers have up to {seconds:.0f} s to checkpoint")
    # A loop that never asked is told again, since it may have a handler for the driver's SIGTERM.
    if state.notice and not (state.signal and state.notice.threshold == 0):
        state.notice = replace(state.notice, cause=cause, info=info, is_sigterm=is_sigterm, deadline=deadline)
    else:
        state.notice = Notice(cause, info, is_sigterm, state.now, deadline, state.storage)
        enter(state, Phase.PREEMPTING)
        yield Tell(range(state.size), Preempting(ends_driver=bool(state.signal)))


def _answer(notice: Notice, rank: int, number: int) -> Tell:
    return Tell([rank], Answer(number, pickle.dumps((notice.threshold, notice.info))))
