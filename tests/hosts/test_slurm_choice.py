"""What is decided inside a Slurm job before any of Slurm's commands runs."""

import os
import signal

import pytest

from tests.support import write
from trainwire._hosts.select import choose_engine
from trainwire._supervisor.signals import SignalCatcher
from trainwire._supervisor.slurm import name_in_job


@pytest.fixture(autouse=True)
def in_batch_script(monkeypatch, tmp_path):
    write(tmp_path / "srun", "").chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "gpu[1-2]", "SLURMD_NODENAME": "gpu1", "SLURM_TASK_PID": "100"}
    for name, value in {**job, "PATH": tmp_path, "XDG_CACHE_HOME": tmp_path, "RAY_TMPDIR": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("TRAINWIRE_ENGINE", raising=False)


@pytest.mark.parametrize(
    ("variable", "value", "engine"),
    [
        ("SLURM_PROCID", "0", "slurm"),
        ("SLURM_STEP_ID", "4294967290", "slurm"),
        ("SLURM_STEP_ID", "0", "local"),
        ("OMPI_COMM_WORLD_RANK", "0", "local"),
        ("SLURM_JOB_NODELIST", "gpu1", "local"),
        ("PATH", "/nowhere", "local"),
        ("TRAINWIRE_ENGINE", "local", "local"),
        ("RAY_ADDRESS", "127.0.0.1:6379", "ray"),
        ("TRAINWIRE_HOSTS", "gpu1", "ssh"),
    ],
)
def test_the_allocation_is_taken_only_where_nothing_else_has_placed_the_run(monkeypatch, variable, value, engine):
    monkeypatch.setenv(variable, value)
    assert choose_engine(None).name == engine


def test_each_run_of_a_job_gets_its_own_name_back_after_a_requeue_and_a_reused_job_id_gets_none(monkeypatch):
    def names(*rates):
        return [name_in_job("7", {"rate": rate, "model": object()}, pytest.fail) for rate in rates]

    first = names(1, 1, 2)
    assert len(set(first)) == 3
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert names(2, 1, 1) == [first[2], *first[:2]]
    monkeypatch.delenv("SLURM_RESTART_COUNT")
    monkeypatch.setenv("SLURM_TASK_PID", "200")
    assert not set(names(1, 1, 2)) & set(first)


def test_a_cache_that_cannot_be_written_costs_only_a_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "srun"))
    said = []
    assert name_in_job("7", None, said.append).startswith("slurm-7-")
    assert "give it a name" in said[0]


def test_the_drivers_own_handler_for_a_warning_is_left_alone():
    heard = []
    before = signal.signal(signal.SIGUSR1, lambda number, frame: heard.append(number))
    try:
        with SignalCatcher() as signals:
            signals.catch_warnings([signal.SIGUSR1, signal.SIGUSR2])
            os.kill(os.getpid(), signal.SIGUSR1)
            os.kill(os.getpid(), signal.SIGUSR2)
        assert (heard, signals.warning) == ([signal.SIGUSR1], signal.SIGUSR2)
        assert signal.getsignal(signal.SIGUSR2) is signal.SIG_DFL
    finally:
        signal.signal(signal.SIGUSR1, before)
