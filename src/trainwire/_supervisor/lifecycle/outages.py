"""Hosts that fall silent and links that break. Silence is not proof, so a restart must gain something."""

from __future__ import annotations

import math

from msgspec.structs import replace

from trainwire._errors import WorkerGroupError
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.attempts import stop
from trainwire._supervisor.lifecycle.failures import Fault
from trainwire._supervisor.lifecycle.messages import Actions, say
from trainwire._supervisor.lifecycle.reminders import REMIND_S
from trainwire._supervisor.lifecycle.state import Outage, Phase, State

QUIET_S = 3.0
REPLACE_AFTER_S = 12.0  # long enough for an outage of 10 s to be seen to end
REDIAL_S = 1.0  # an agent that lives has a new connection by then
_MAX_NAMED = 5  # the reminders list the rest
_PING_EVERY_S = 0.25
_LONGEST_TCP_RETRY_S = 120.0
_CHECK_EVERY_S = 5.0
_SHARE_OF_TIME = 0.05  # on a large cluster, a check of the links takes seconds


def host_quiet(state: State, event: m.HostQuiet) -> Actions:
    if event.host not in state.hosts.gone:
        if event.host not in state.hosts.outages:
            outage = Outage(state.now - event.seconds, event.is_starting, event.is_disconnected)
            state.hosts.outages = {**state.hosts.outages, event.host: outage}
            yield m.Ping(event.host, wants_spare=False)
        if not (event.is_starting or event.is_disconnected) and len(state.hosts.outages) <= _MAX_NAMED:
            yield _warn_of_silence(state, event.host)


def pinged(state: State, event: m.Pinged) -> Actions:
    if not (outage := state.hosts.outages.get(event.host)):
        return
    if outage.is_starting and not event.is_up and not outage.is_down and len(state.hosts.outages) <= _MAX_NAMED:
        yield _warn_of_silence(state, event.host)
    if event.is_up and outage.is_down:
        state.hosts.back_at = state.now
    pause_s = _CHECK_EVERY_S if event.is_up else _PING_EVERY_S
    state.hosts.outages = {
        **state.hosts.outages,
        event.host: replace(outage, is_down=not event.is_up, ping_at=state.now + pause_s),
    }
    silent_s = state.now - outage.since
    is_over_anyway = state.phase in (Phase.SETTLING, Phase.STOPPING)
    if not event.is_up and outage.is_disconnected and silent_s >= REDIAL_S and is_over_anyway:
        yield from _lose(state, event.host, "was lost: its connection has closed, and it does not answer.")
    elif not event.is_up and silent_s >= REPLACE_AFTER_S and (event.has_spare or is_over_anyway):
        yield from _lose(state, event.host, f"was lost: it has not answered for {silent_s:.0f} s.")


def host_back(state: State, event: m.HostBack) -> Actions:
    if outage := state.hosts.outages.get(event.host):
        state.hosts.outages = {host: other for host, other in state.hosts.outages.items() if host != event.host}
        if outage.is_down:
            state.hosts.back_at = state.now
        if outage.is_down or not outage.is_starting:
            _allow_for_tcp(state, outage.since)
            if len(state.hosts.outages) < _MAX_NAMED and state.now - outage.since >= QUIET_S:
                yield say(f"{state.layout.names[event.host]} answers again, after {state.now - outage.since:.0f} s")


def host_lost(state: State, event: m.HostLost) -> Actions:
    if event.host not in state.hosts.gone:
        yield from _lose(state, event.host, event.text, event.is_up)


def host_cleared(state: State, event: m.HostCleared) -> Actions:
    state.hosts.gone |= {event.host}
    yield from host_back(state, m.HostBack(event.host))


def check_outages(state: State, event: m.Tick) -> Actions:
    limit = state.limits.outage_timeout_s
    for host, outage in state.hosts.outages.items():
        silent_s = state.now - outage.since
        if silent_s >= limit and (outage.is_down or not outage.is_starting):
            yield from _lose(
                state, host, f"was lost: it has not answered for {limit:g} s ({state.limits.outage_setting})."
            )
        elif state.now >= outage.ping_at:
            state.hosts.outages = {**state.hosts.outages, host: replace(outage, ping_at=math.inf)}
            # Asking early lets a spare get ready while the host is waited for.
            wants_spare = outage.is_down and state.phase is not Phase.EXITING and state.may_restart("host-lost")
            if wants_spare:
                state.hosts.is_standing_by = False
            yield m.Ping(host, wants_spare)
    is_slow_to_start = state.phase is Phase.STARTING and state.startup.has_started and state.waited >= REMIND_S
    if is_slow_to_start or (state.links.broken_at is not None and state.phase in (Phase.STARTING, Phase.TRAINING)):
        yield from stalled(state, m.Stalled())


def stand_by(state: State, event: m.Tick) -> Actions:
    is_calm = not any(outage.is_down for outage in state.hosts.outages.values())
    if is_calm and not state.hosts.is_standing_by and state.may_restart("host-lost"):
        state.hosts.is_standing_by = True
        yield m.Run("stand_by")


def stalled(state: State, event: m.Stalled) -> Actions:
    if (
        len(state.layout.names) > 1
        and not state.hosts.outages
        and (event.is_urgent or state.now >= state.links.check_at)
    ):
        yield from check_links(state)


def check_links(state: State) -> Actions:
    if state.links.check_began is None:
        state.links.check_began = state.now
        yield m.Run("check_links")


def links_checked(state: State, event: m.LinksChecked) -> Actions:
    began, state.links.check_began = state.links.check_began, None
    if began is None or (event.error and (state.hosts.outages or state.hosts.back_at > began)):
        return  # a host's outage explains it
    if not event.error:
        if state.links.broken_at is not None:
            _allow_for_tcp(state, state.links.broken_at)
            yield say("the network is back")
        state.links.broken_at, state.links.fine_at = None, state.now
        state.links.check_at = state.now + max(_CHECK_EVERY_S, (state.now - began) / _SHARE_OF_TIME)
        return
    if state.shutdown.notice:
        return  # the attempt is ending anyway, and a save may need no link
    is_news, state.links.check_at = state.links.broken_at is None, state.now + 1
    state.links.broken_at = broken_at = began if state.links.broken_at is None else state.links.broken_at
    can_move = bool(event.other_network) and state.may_restart("network")
    if can_move or state.phase is Phase.SETTLING or state.now - broken_at >= state.limits.outage_timeout_s:
        yield from stop(state, Fault("network", event.error))
    elif is_news:
        yield say(f"warning: {event.error}")
        if event.other_network:
            yield say(f"with restarts allowed, the run would go on {event.other_network}")
        yield _waiting(state, "the network to come back")


def _lose(state: State, host: int, what: str, is_up: bool = False) -> Actions:
    state.hosts.gone |= {host}
    state.hosts.outages = {other: outage for other, outage in state.hosts.outages.items() if other != host}
    yield m.Drop(host)
    # An agent that has died on a host that is up counts as a failure even in an elastic run.
    error = WorkerGroupError(f"{state.layout.names[host]} {what}")
    fault = state.host_fault("killed" if is_up else "host-lost", error, host)
    if state.phase in (Phase.EXITING, Phase.STOPPING):
        yield say(fault.summary)
    elif state.shutdown.notice and state.phase in (
        Phase.PREEMPTING,
        Phase.SETTLING,
    ):  # the other hosts may still be saving
        state.fault = state.fault or fault
        yield say(fault.summary)
    else:
        yield from stop(state, fault)


def _allow_for_tcp(state: State, since: float) -> None:
    """TCP doubles the time between its retries, so the job may stand still for as long again."""
    state.links.retry_until = max(state.links.retry_until, state.now + min(state.now - since, _LONGEST_TCP_RETRY_S))


def _warn_of_silence(state: State, host: int) -> m.WriteLog:
    silent_s = state.now - state.hosts.outages[host].since
    waiting = _waiting(state, "it").fields["text"]
    return say(f"warning: {state.layout.names[host]} has been quiet for {silent_s:.0f} s; {waiting}")


def _waiting(state: State, what: str) -> m.WriteLog:
    state.remind_at = state.now + REMIND_S
    return say(f"waiting up to {state.limits.outage_timeout_s:g} s for {what} ({state.limits.outage_setting})")
