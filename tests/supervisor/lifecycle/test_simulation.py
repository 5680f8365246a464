import copy
import inspect
import signal
import sys
import textwrap

import pytest

from tests.supervisor.lifecycle.simulation import OWN_ERROR, Simulation, exit_policies, simulate
from trainwire._agent.protocol.events import AgreeOnPreemption, Exited
from trainwire._agent.worker.jobs import ScriptJob
from trainwire._supervisor.lifecycle import attempts, bad_hosts, exits, outages, reminders, starting
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.failures import Failure
from trainwire._supervisor.lifecycle.state import AttemptLayout, CheckpointStatus, Counts, Phase, State
from trainwire._supervisor.lifecycle.table import TABLE, WATCHING, step

SEEDS = range(10_000)


def test_ten_thousand_fault_schedules_keep_every_promise_and_take_every_move_of_the_table():
    endings, moves = simulate(SEEDS)
    assert endings.keys() == {"finished", "raised", "killed", "host-lost", "network", "hang", "preempted", "fatal"}
    allowed = {(one, to) for phases, _, _, targets in TABLE for one in phases for to in targets if one is not to}
    assert moves == {move for move in allowed if WATCHING not in move}  # those have test_watching.py


@pytest.mark.parametrize(
    ("function", "right", "wrong", "complaint"),
    [
        (attempts.finish_stopping, "if state.storage.is_committing:", "if False:", "checkpoint was lost"),
        (
            attempts.finish_stopping,
            "if len(state.hosts.gone) < len(state.layout.names):",
            "if False:",
            "events were lost",
        ),
        (State.may_restart, "cost <= limit", "cost <= limit + (limit > 0)", "passed its failure budget"),
        (outages.pinged, "(event.has_spare or is_over_anyway)", "True", "up without proof"),
        (starting._stop_for_network, '"network" if state.counts.attempt else ', "", "was not retried"),
        (attempts.end, "state.phase, state.fault = Phase.ENDED, fault", "pass", r"ended \d+ times"),
        (reminders.remind, "if what := awaited(state):", "if what := '':", "waits silently"),
        (exits.may_be_saving, " or _ranks_in_handlers(state)", "", "cut a save short"),
        (exits.finish, "if state.has_taken_notice", "if False", "finished without doing its work"),
        (attempts._blame_host, " and node == record.last_at_fault", "", "aside without proof"),
        (bad_hosts.room_after_check, "if not suspect.is_usable)", "if False)", "host that failed the check"),
    ],
    ids=lambda value: value.__name__ if callable(value) else "",
)
def test_the_simulation_catches_a_planted_bug(monkeypatch, function, right, wrong, complaint):
    source, planted = textwrap.dedent(inspect.getsource(function)), {}
    assert right in source
    exec(source.replace(right, wrong), vars(sys.modules[function.__module__]), planted)
    monkeypatch.setattr(function, "__code__", planted[function.__name__].__code__)
    with pytest.raises(AssertionError, match=complaint):
        simulate(SEEDS)


def scripted(fault, seconds, spares, max_failures, at=6):
    """Two hosts and one network, with one fault in mid-training."""
    simulation = Simulation(0, hosts=2, spares=spares, max_failures=max_failures, outage_timeout_s=600.0)
    simulation.faults, simulation.has_second_network = [], False
    simulation.at(at, simulation.strike, fault, seconds)
    simulation.run().check()
    return simulation


@pytest.mark.parametrize("fault", ["outage", "busy_host", "broken_link"])
@pytest.mark.parametrize(("spares", "max_failures"), [(0, 0), (0, -1), (1, 0)])
def test_an_outage_is_ridden_out_where_a_restart_gains_nothing(fault, spares, max_failures):
    simulation = scripted(fault, 200, spares, max_failures)
    assert (simulation.ends, simulation.attempt) == ([None], 0)
    assert simulation.said[0].startswith("warning: ")


@pytest.mark.parametrize(
    ("fault", "seconds", "restarts"), [("outage", 10, 0), ("outage", 30, 1), ("busy_host", 200, 0)]
)
def test_a_spare_replaces_only_a_host_that_stays_down(fault, seconds, restarts):
    simulation = scripted(fault, seconds, spares=1, max_failures=1)
    assert (simulation.ends, simulation.attempt) == ([None], restarts)


def test_a_closed_connection_is_proof_only_once_the_workers_connections_have_broken_too():
    def after(seconds, phase):
        state = State(
            Simulation(0, max_failures=1).limits, phase=phase, layout=AttemptLayout(("a", "b"), ("a", "b"), (0, 1))
        )
        state, actions = step(state, m.HostQuiet(1, 0, is_starting=False, is_disconnected=True), 100)
        assert actions == [m.Ping(1, wants_spare=False)]
        return step(state, m.Pinged(1, is_up=False, has_spare=True), 100 + seconds)[0]

    assert after(1, Phase.SETTLING).fault.kind == "host-lost"
    assert after(0.3, Phase.SETTLING).fault is None
    assert after(10, Phase.TRAINING).fault is None


def test_a_host_that_never_answers_again_is_lost_at_the_users_limit():
    (fault,) = scripted("dead_host", 1, spares=0, max_failures=0).ends
    assert (fault.kind, fault.summary[6:]) == (
        "host-lost",
        "was lost: it has not answered for 600 s (outage_timeout_s).",
    )


def test_a_network_that_works_one_way_on_a_later_attempt_is_tried_again():
    simulation = Simulation(0, hosts=2, spares=0, max_failures=-1)
    simulation.faults = []
    for fault in ("one_way", "kill"):
        simulation.at(6, simulation.strike, fault)
    simulation.run().check()
    assert (simulation.failures, simulation.ends) == (["killed", "network", "free"], [None])


def after(*moments, size=2, **limits):
    """A script that trains on one host a rank, and then these events, each with its time."""
    names = tuple("abc"[:size])
    limits = {**exit_policies(ScriptJob), "max_failures": 0, "save_limit_s": 3600.0, **limits}
    state = State(Simulation(0, **limits).limits)
    state.phase, state.layout = Phase.TRAINING, AttemptLayout(names, names, tuple(range(size)))
    state.ranks.connected = frozenset(range(size))
    for now, event in moments:
        state = step(state, event, now)[0]
    return state


def ended(rank, event):
    return m.WorkerEnded(Failure(rank, "abc"[rank], event))


TICK = m.Tick(CheckpointStatus())
RANK_0_HANDLES_SIGTERM = [
    (0, m.Signalled(signal.SIGTERM, 0)),
    (0, m.Reached("handling", 0)),
    *((0, m.Counted(rank, 0, AgreeOnPreemption(0))) for rank in (0, 1)),
    (1, TICK),
]


def test_a_step_leaves_the_state_that_it_was_given_as_it_was():
    state = after()
    for now, event in [(0, TICK), (0, m.Stalled()), (0, m.HostQuiet(1, 3, False)), (0, m.Reached("started"))]:
        given, before = state, copy.deepcopy(state)
        state = step(given, event, now)[0]
        assert given == before != state
    before = copy.deepcopy(state)
    assert step(state, m.Signalled(signal.SIGTERM, 0), 0)[0].shutdown != state.shutdown
    assert step(state, m.Reached("returned", 0), 0)[0].ranks != state.ranks
    assert state == before


def test_a_rank_that_raised_and_then_died_is_not_waited_for():
    died = [(0, ended(0, OWN_ERROR)), (0, ended(0, Exited(-6, False))), (4, TICK), (4, ended(1, Exited(-15, False)))]
    state = after(*died, (4, TICK))
    assert (state.phase, state.fault.kind) == (Phase.STOPPING, "raised")


@pytest.mark.parametrize(("limits", "seconds"), [({}, 30), ({"shutdown_timeout_s": 120.0}, 120)])
def test_after_a_failure_the_other_ranks_get_as_long_as_under_torchrun(limits, seconds):
    failed = [(0, ended(0, Exited(1, False))), (0, TICK)]
    phases = [after(*failed, (now, TICK), **limits).phase for now in (seconds - 1, seconds)]
    assert phases == [Phase.EXITING, Phase.STOPPING]


def test_a_save_outlasts_the_loss_of_another_host_but_not_the_limit():
    moments = [*RANK_0_HANDLES_SIGTERM, (30, m.HostLost(1, "was lost.", is_up=False))]
    assert after(*moments, (3599, TICK)).phase is Phase.PREEMPTING
    assert after(*moments, (3600, TICK)).fault.kind == "preempted"


def test_a_handler_is_not_waited_for_once_all_ranks_wait_for_each_other():
    phases = [after(*RANK_0_HANDLES_SIGTERM, (20, m.Tick(CheckpointStatus(), stuck))).phase for stuck in ({0}, {0, 1})]
    assert phases == [Phase.PREEMPTING, Phase.STOPPING]


def test_a_handler_is_not_waited_for_once_the_job_has_checkpointed_and_gone_back_to_training():
    stored = [*RANK_0_HANDLES_SIGTERM, *((now, m.Tick(CheckpointStatus(stored=1, reports=5))) for now in (2, 40, 900))]
    assert after(*stored).phase is Phase.PREEMPTING
    assert after(*stored, (901, m.Tick(CheckpointStatus(stored=1, reports=6)))).phase is Phase.STOPPING


def test_a_drain_waits_past_rays_deadline_for_a_loop_that_has_asked():
    def phase(calls):
        counted = ((0, m.Counted(rank, 0, AgreeOnPreemption(calls))) for rank in (0, 1))
        return after((0, m.Looked({"b": 60_000}, False, 0)), *counted, (1, TICK), (200, TICK)).phase

    assert [phase(0), phase(5)] == [Phase.STOPPING, Phase.PREEMPTING]


def test_back_off_grows_while_no_checkpoint_is_made():
    assert [attempts.delay_s(Counts(without_checkpoint=n)) for n in range(9)] == [0, 0, 1, 2, 4, 8, 16, 30, 30]
