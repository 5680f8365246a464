"""A job whose attempts the user's own launcher begins and ends. It is never restarted, and ended only past a limit."""

from __future__ import annotations

import math

from msgspec.structs import replace

from trainwire._agent.protocol.events import Kill
from trainwire._net.explain.words import ranks
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle import outages
from trainwire._supervisor.lifecycle.attempts import end, enter, log_failure
from trainwire._supervisor.lifecycle.failures import CLEAN_EXIT, root_cause, to_fault
from trainwire._supervisor.lifecycle.messages import Actions, Run, WriteLog, say
from trainwire._supervisor.lifecycle.state import LinkHealth, Phase, RankStatus, State

_SETTLE_S = 2.0  # for the other ranks' last words after a failure
_LAST_WORDS_S = 3.0  # for the other hosts, once the first one's command has ended
_PATIENCE_S = 120.0
_RECHECK_S = 10.0


def placed(state: State, event: m.Placed) -> Actions:
    if state.limits.is_only_watched:
        state.layout = replace(event.layout, host_of_rank=())
        enter(state, Phase.WATCHING)
    yield from ()


def found(state: State, event: m.WorkerFound) -> Actions:
    rank, size = event.rank, event.event.size
    if rank >= size or (state.size not in (0, size) and not (event.event.has_group or state.ranks.done)):
        return  # on another host, the real workers have begun already
    if size != state.size or rank in state.ranks.done:
        yield from _begin_attempt(state, size)
    hosts, name = state.layout.host_of_rank, state.layout.names[event.host]
    state.layout = replace(state.layout, host_of_rank=(*hosts[:rank], event.host, *hosts[rank + 1 :]))
    state.ranks.loaded |= {rank}
    if not state.watch.is_blind:
        state.ranks.connected = state.ranks.loaded
    yield m.Locate(rank, event.host)
    yield WriteLog("worker_placed", {"rank": rank, "host": name})
    yield WriteLog("worker_started", {"rank": rank, "host": name, "pid": event.event.pid})


def returned(state: State, event: m.Reached) -> Actions:
    yield from _note_done(state, event.rank)


def worker_ended(state: State, event: m.WorkerEnded) -> Actions:
    failure, earlier = event.failure, state.ranks.failures
    assert failure.rank is not None
    if failure.event != CLEAN_EXIT and all(failure.rank != other.rank for other in earlier):
        state.ranks.failures, state.since = (*earlier, failure), state.since if earlier else state.now
    yield from _note_done(state, failure.rank)


def unwatched(state: State, event: m.WorkerUnwatched) -> Actions:
    if event.rank not in state.ranks.done:
        yield from _lose_sight(state, ranks([event.rank]))


def command_exited(state: State, event: m.CommandExited) -> Actions:
    state.watch.exit_codes = {**state.watch.exit_codes, event.host: event.code}
    yield from _let_go(state, event.host)


def host_lost(state: State, event: m.HostLost) -> Actions:
    if event.host not in state.hosts.gone:
        yield from _lose_sight(state, state.layout.names[event.host])
        yield from _let_go(state, event.host)


def host_quiet(state: State, event: m.HostQuiet) -> Actions:
    state.watch.quiet |= {event.host}
    yield from ()


def host_back(state: State, event: m.HostBack) -> Actions:
    state.watch.quiet -= {event.host}
    yield from ()


def stalled(state: State, event: m.Stalled) -> Actions:
    if quiet := sorted(state.watch.quiet - state.hosts.gone):
        yield m.BlameLinks(f"{state.layout.names[0]} no longer hears from {state.layout.names_of(quiet)}")
    elif not state.hosts.gone:
        yield from outages.stalled(state, event)


def links_checked(state: State, event: m.LinksChecked) -> Actions:
    state.links.check_began, state.links.check_at = None, state.now + _RECHECK_S
    yield from ()


def failed(state: State, event: m.Failed) -> Actions:
    assert event.fault
    if event.fault.kind == "fatal":
        yield say(f"the job is no longer watched, and goes on: {event.fault.error!r}")
        yield from _log_end(state, "ended")
        yield from end(state, None)
    elif event.fault.kind != "hang":  # a host could not do its part in a check
        yield from links_checked(state, m.LinksChecked())
    elif not state.watch.has_killed:
        state.watch.has_killed = True
        if not state.fault:
            state.fault = event.fault
            yield log_failure(event.fault)
        yield say(f"{event.fault.error}\nThe workers are being killed.")
        yield m.Tell(range(state.size), Kill())


def tick(state: State, event: m.Tick) -> Actions:
    if state.waited >= _SETTLE_S:
        yield from _log_failures(state)
    if state.now >= state.remind_at:
        state.remind_at = math.inf
        if (missing := set(range(state.size)) - state.ranks.loaded) and not state.ranks.done:
            yield say(f"nothing has been heard from {ranks(missing)}, and verdicts need every rank")
    if state.now >= state.watch.ends_at or len(state.hosts.gone) == len(state.layout.names):
        yield from _end_run(state)
        yield from end(state, None)


def _begin_attempt(state: State, size: int) -> Actions:
    yield from _close_attempt(state)
    if state.watch.status == "running":
        # Processes that only started the real workers were no attempt.
        state.counts = replace(state.counts, attempt=state.counts.attempt + bool(state.fault))
    else:  # a command may run one job after another
        state.watch.status, state.counts = "running", replace(state.counts, attempt=0)
        yield WriteLog("run_started", {**state.limits.identity, "workers": size})
    state.layout = replace(state.layout, host_of_rank=(0,) * size)
    state.ranks, state.fault, state.remind_at = RankStatus(), None, state.now + _PATIENCE_S
    state.links = LinkHealth()  # the loop drops the answer to an earlier attempt's check
    state.watch.is_blind = state.watch.has_killed = False
    yield m.ExpectRanks(size)
    yield WriteLog("attempt_started", {"attempt": state.counts.attempt, "workers": size})


def _note_done(state: State, rank: int) -> Actions:
    state.ranks.done |= {rank}
    if _has_finished(state):  # Slurm and containers kill us as soon as the command ends
        yield from _end_run(state)


def _has_finished(state: State) -> bool:
    return len(state.ranks.done) == state.size and not (state.ranks.failures or state.fault)


def _lose_sight(state: State, who: str) -> Actions:
    if len(state.ranks.connected) == state.size > len(state.ranks.done):
        yield say(f"{who} can no longer be watched, so there will be no verdicts; the job goes on")
    state.watch.is_blind, state.ranks.connected = True, frozenset()


def _let_go(state: State, host: int) -> Actions:
    state.hosts.gone |= {host}
    if host == 0:
        state.watch.ends_at = state.now + _LAST_WORDS_S
    yield m.Drop(host)


def _close_attempt(state: State) -> Actions:
    yield Run("judge_speed")
    yield from _log_failures(state)


def _log_failures(state: State) -> Actions:
    if state.ranks.failures and not state.fault:
        state.fault = to_fault(state.ranks.failures)
        yield log_failure(state.fault)
        if known := root_cause(state.ranks.failures).known:
            yield say(f"{state.fault.summary}\n{known.advice}")
        if len(state.ranks.connected) == state.size:
            yield Run("explain_crash")


def _end_run(state: State) -> Actions:
    yield from _close_attempt(state)
    codes, error = state.watch.exit_codes, state.fault.summary if state.fault else ""
    if host_and_code := next(((host, code) for host, code in codes.items() if code), None):
        host, code = host_and_code
        error = error or f"The command on {state.layout.names[host]} ended with code {code}."
    has_finished = codes.get(0) == 0 or _has_finished(state)
    yield from _log_end(state, "failed" if error else "finished" if has_finished else "ended", error)


def _log_end(state: State, status: str, error: str = "") -> Actions:
    if state.watch.status not in ("", status):
        state.watch.status = status
        yield WriteLog("run_ended", {"status": status, "error": error or None})
