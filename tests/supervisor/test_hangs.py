import ctypes
import inspect
import os
import signal
import time

import pytest

import trainwire
from tests.loops import attempt, rank
from tests.support import events_of
from trainwire import FailureConfig, WorkerGroupError

HOST = os.uname().nodename


def misbehave(fault, pause_s=600):
    import torch
    import torch.distributed as dist

    for step in range(6):
        now = fault if (rank(), step) == (2, 3) else None
        if now == "sleeps":
            time.sleep(pause_s)  # asleep
        elif now == "holds the GIL":
            ctypes.PyDLL(None).sleep(600)  # holding
        elif now == "is stopped":
            time.sleep(1.5) or os.kill(os.getpid(), signal.SIGSTOP)  # stopping
        elif now == "returns":
            return
        if now != "skips a collective":
            dist.all_reduce(torch.ones(4))  # reducing
        if now != "skips a report":
            trainwire.report({"step": step})  # reporting
    dist.barrier()  # ending


def line(comment):
    lines, first = inspect.getsourcelines(misbehave)
    return f"test_hangs.py:{first + next(i for i, text in enumerate(lines) if text.endswith(f'# {comment}' + chr(10)))}"


OTHERS = f"ranks 0-1 wait in all_reduce at {line('reducing')}"
HANGS = {
    "sleeps": f"{OTHERS}; rank 2 on {HOST} is in {line('asleep')}",
    "holds the GIL": f"{OTHERS}; rank 2 on {HOST} holds the GIL at {line('holding')}",
    "is stopped": f"{OTHERS}; rank 2 on {HOST} is stopped by a signal or a debugger, last seen at {line('stopping')}",
    "returns": f"{OTHERS}; rank 2 on {HOST} has returned",
    "skips a collective": f"{OTHERS}; rank 2 on {HOST} waits in barrier at {line('ending')}",
}
CAUSES = ["never-arrived", "never-arrived", "stopped", "never-arrived", "different-collective"]


@pytest.mark.slow
def test_each_kind_of_hang_is_named_with_its_rank_and_line_and_restarted_past_the_users_limit(fit):
    def train():
        misbehave([*HANGS, "skips a report"][attempt()])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainwire._supervisor.lifecycle.attempts._LONGEST_DELAY_S", 0)
        result = fit(train, 3, run={"failure_config": FailureConfig(-1, hang_warning_s=3, hang_timeout_s=5)})
    failures = events_of(result.path, "failure")
    assert [(failure["kind"], failure["rank"]) for failure in failures] == [("hang", 2)] * len(HANGS)
    for failure, text in zip(failures, HANGS.values(), strict=True):
        assert text in failure["summary"]
    noted = events_of(result.path, "stuck")
    verdicts = [[one for one in noted if one["time"] <= failure["time"]][-1] for failure in failures]
    assert [(verdict["cause"], verdict["ranks"]) for verdict in verdicts] == [(cause, [2]) for cause in CAUSES]
    assert verdicts[0]["place"] == line("asleep")
    warnings = [event["text"] for event in events_of(result.path, "stall")]
    assert any(text.startswith(f"rank 2 on {HOST} skipped a collective before the report()") for text in warnings)
    assert f"rank 2 on {HOST} skipped the report() that ranks 0-1 made at {line('reporting')}" in warnings[-1]


def test_a_pause_is_only_warned_of_but_a_job_that_cannot_go_on_ends(fit, tmp_path, monkeypatch):
    def train():
        misbehave("sleeps", pause_s=6)
        misbehave("returns")

    monkeypatch.setattr("trainwire._supervisor.health.hangs._PROOF_S", 1)
    with pytest.raises(WorkerGroupError, match=f"^The job cannot go on.*{HANGS['returns']}"):
        fit(train, 3, run={"failure_config": FailureConfig(hang_warning_s=3)})
    pause, end = events_of(tmp_path / "run", "stuck")
    assert (pause["place"], pause["certain"], end["certain"]) == (line("asleep"), False, True)
    assert pause["time"] < events_of(tmp_path / "run", "unstuck")[0]["time"] < end["time"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", HANGS)
def test_on_default_settings_each_hang_is_reported_within_a_minute(fit, tmp_path, fault):
    with pytest.raises(WorkerGroupError) as caught:
        fit(lambda: misbehave(fault), 3, run={"failure_config": FailureConfig(hang_timeout_s=60)})
    assert HANGS[fault] in events_of(tmp_path / "run", "stacks")[-1]["text"]
    assert ("cannot go on" in str(caught.value)) == (fault in ("returns", "skips a collective"))


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_healthy_job_with_a_five_minute_pause_on_rank_0_finishes(fit):
    def train():
        import torch.distributed as dist

        dist.barrier()
        time.sleep(300 * (rank() == 0))
        dist.barrier()

    assert len(events_of(fit(train).path, "stuck")) in (2, 3)
