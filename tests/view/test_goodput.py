"""The share of time that went to steps that counted. A made-up run takes 6.5 s to start, and 0.5 s to end."""

import pytest

from tests.view.runs import MadeUpRun, document, trainwire


def goodput_of(capsys, folder):
    run = document(capsys, "show", folder)
    return pytest.approx(run["goodput"]["share"] * run["seconds"]), run["goodput"]["exact"]


def resume(run, after, source, lost):
    return run.add("resumed", after, step=0, source=source, steps_lost=None, seconds_lost=lost)


def test_with_progress_only_the_steps_that_were_kept_count(capsys, tmp_path):
    run = resume(MadeUpRun(tmp_path).start(), 3, "start", 0).train(range(100))
    resume(run.kill(1).start(), 2, "snapshot", 10 + 8.5).train(range(4))
    # The second fault goes back to the same snapshot.
    resume(run.kill(1).start(), 2, "snapshot", 10 + 8.5 + 4 + 8.5).train(range(50)).end()
    assert goodput_of(capsys, tmp_path) == (140.5, True)
    assert "Goodput     77.6% of the time" in trainwire(capsys, "show", tmp_path)[1]


def test_nothing_counts_that_came_before_a_start_from_the_beginning(capsys, tmp_path):
    run = resume(MadeUpRun(tmp_path).start(), 3, "start", 0).train(range(100))
    resume(run.kill(1).start(), 2, "start", None).train(range(20)).end()
    assert goodput_of(capsys, tmp_path) == (20.5, True)


def test_without_progress_it_is_an_upper_bound_less_the_work_since_the_last_checkpoint(capsys, tmp_path):
    run = MadeUpRun(tmp_path).start().train(range(60)).add("checkpoint", name="checkpoint_000000").train(range(40))
    run.kill(1).start().train(range(50)).end()
    assert goodput_of(capsys, tmp_path) == (110.5, False)
    assert "Goodput     at most 68% of the time" in trainwire(capsys, "status", tmp_path)[1]


def test_a_script_that_keeps_its_own_checkpoints_is_not_said_to_have_lost_work(capsys, tmp_path):
    run = MadeUpRun(tmp_path)
    for _ in range(300):
        run.start().train(range(10), ranks=[]).kill(1)
    run.end("failed")
    assert goodput_of(capsys, tmp_path) == (3000, False)


@pytest.mark.parametrize(("goes_on", "seconds"), [(False, 20), (True, 60.5)])
def test_a_stall_counts_only_if_the_job_comes_out_of_it(capsys, tmp_path, goes_on, seconds):
    run = resume(MadeUpRun(tmp_path).start(), 3, "start", 0).train(range(20))
    run.add("stuck", 30, text="Stuck for 30 s", seconds=30).add("unstuck" if goes_on else "notice", 10, text="").end()
    assert goodput_of(capsys, tmp_path) == (seconds, True)
