"""Real jobs of two ranks: those that learn the wrong thing are named with their cause, and healthy ones never."""

import os
import subprocess

import pytest

from tests.jobs.wrong_faults import FAULTS
from tests.jobs.wrong_healthy import HEALTHY
from tests.support import JOBS, events_of

CAUSES = {}
QUICK = {"no_sync_off_by_one", "stream_not_split", "square_root_of_zero", "group_left_out_of_optimizer"}
QUICK |= {"no_set_epoch", "every_rank_saves_checkpoint", "code_edited_during_start"}
QUICK |= {"local_sgd_by_hand", "gan", "frozen_layers", "overfit_one_batch", "tensor_parallel"}


def each(names):
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in names]


def trainwire(folder, *words, code=0, **env):
    ended = subprocess.run(
        ["trainwire", *map(str, words)], cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=200
    )
    assert ended.returncode == code, ended.stdout + ended.stderr
    return ended.stdout + ended.stderr


def run(folder, *words, code=0):
    return trainwire(folder, "run", "--workers=2", "--name=run", f"--storage-path={folder}", *words, code=code)


@pytest.mark.parametrize("name", each(FAULTS))
def test_a_silent_fault_is_named_with_its_cause(tmp_path, name):
    run(tmp_path, JOBS / "wrong_faults.py", name)
    assert {(one["kind"], one["cause"]) for one in events_of(tmp_path / "run", "wrong")} == CAUSES[name]


@pytest.mark.parametrize("name", each(HEALTHY))
def test_a_healthy_job_raises_no_alarm(tmp_path, name):
    assert "Wrong" not in run(tmp_path, JOBS / "wrong_healthy.py", name)
