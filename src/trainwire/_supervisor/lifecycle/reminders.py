"""Says what the run is waiting for, so that no wait is silent."""

from __future__ import annotations

import math
from signal import SIGINT

from trainwire._net.explain.words import ranks
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.messages import Actions, say
from trainwire._supervisor.lifecycle.state import Phase, State

REMIND_S = 30.0
UNSEEN = "A Python is seen only if PYTHONPATH keeps what it had, as in PYTHONPATH=src:$PYTHONPATH."


def remind(state: State, event: m.Tick) -> Actions:
    if state.now >= state.remind_at:
        # Long waits that are harmless, such as for rank 0's last evaluation, are mentioned less and less often.
        is_harmless = bool(state.ranks.returned or state.command.placed) and state.phase is not Phase.STOPPING
        is_harmless &= not (state.is_in_outage or state.shutdown.is_asked_for)
        state.remind_at = state.now + (max(REMIND_S, state.waited) if is_harmless else REMIND_S)
        if what := awaited(state):
            yield say(f"waiting for {what}")


def awaited(state: State) -> str:
    """What the run waits for. Empty while it trains, and while it is placed, where the placer says why."""
    everyone = frozenset(range(state.size))
    if quiet := [host for host, outage in state.hosts.outages.items() if outage.is_down or not outage.is_starting]:
        return f"{state.layout.names_of(quiet)} to answer"
    if state.links.broken_at is not None:
        return "the network to come back"
    if state.storage.stuck_s >= REMIND_S / 3:
        return f"the run directory, which has not answered for {state.storage.stuck_s:.0f} s"
    match state.phase:
        case Phase.MEASURING if state.startup.is_checking:
            return "the check of the hosts"
        case Phase.MEASURING:
            return f"{state.layout.names_of(state.hosts.outages) or 'the hosts'} to start and measure the network"
        case Phase.STARTING if not state.startup.has_started:
            return "the hosts to be sent the job and its checkpoint"
        case Phase.STARTING if len(state.ranks.loaded) < state.size:
            return f"{ranks(everyone - state.ranks.loaded)} to import the framework and the training code"
        case Phase.STARTING:
            return f"{ranks(everyone - state.ranks.connected)} to connect"
        case Phase.TRAINING if ended := sorted(state.command.exits):
            running = [host for host in range(len(state.layout.names)) if host not in ended]
            hint = "A launcher that only some hosts start needs --standalone or --num_machines 1."
            names = state.layout.names_of
            return f"the command on {names(running)}; it has ended on {names(ended)}. {hint}"
        case Phase.TRAINING if state.command.placed and (missing := everyone - state.command.found):
            has_peers = len(state.layout.names) > 1 or state.command.found
            hint = "" if state.command.found else f". {UNSEEN}"
            return f"the command to start {ranks(missing)}{hint}" if has_peers and state.waited >= 2 * REMIND_S else ""
        case Phase.TRAINING if state.ranks.returned:
            return f"{ranks(everyone - state.ranks.returned)}; {ranks(state.ranks.returned)} finished"
        case Phase.PREEMPTING | Phase.SETTLING | Phase.EXITING if state.shutdown.save_until < math.inf:
            limit = f"for up to {state.shutdown.save_until - state.now:.0f} s ({state.limits.shutdown_setting})"
            again = "Ctrl-C again" if state.shutdown.signal == SIGINT else "a second signal"
            return f"the workers to save and end, {limit}" + (
                f"; {again} ends them now" if state.shutdown.signal else ""
            )
        case Phase.PREEMPTING | Phase.SETTLING:
            return "the workers' last checkpoint"
        case Phase.EXITING if state.ranks.failures and not state.shutdown.notice:
            limit = f"for up to {state.shutdown.exit_by - state.now:.0f} s ({state.limits.shutdown_setting})"
            return f"{ranks(state.still_exiting)} to end, {limit}, since the script has failed"
        case Phase.EXITING:
            return f"the threads and exit handlers of {ranks(state.still_exiting)}"
        case Phase.STOPPING if late := set(range(len(state.layout.names))) - state.hosts.gone:
            return f"the killed workers on {state.layout.names_of(sorted(late))} to free their memory"
        case Phase.STOPPING:
            return "a checkpoint to be stored"
    return ""
