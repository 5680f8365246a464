"""A checkpoint that `report()` has accepted is kept, and every rank gets its own files back."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pyarrow.fs
import pytest

import trainwire
from tests.lab import networks
from tests.lab.ssh import start_sshd
from tests.loops import attempt, rank, read, save
from tests.support import events_of, eventually, write
from trainwire import Checkpoint, CheckpointConfig, FailureConfig, Result, RunConfig, ScalingConfig, WorkerGroupError
from trainwire._supervisor.trainer import Trainer

RANK_0_SAVES = """
    import os, signal, sys, tempfile, time
    from pathlib import Path
    import trainwire

    Path(f"pid{os.environ['RANK']}").write_text(str(os.getpid()))
    if checkpoint := trainwire.get_checkpoint():
        print("resumes at", Path(checkpoint.to_directory(), "epoch").read_text())
        sys.exit()
    if os.environ["RANK"] == "0":
        for epoch in range(5):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "epoch").write_text(str(epoch))
                trainwire.report({"epoch": epoch}, trainwire.Checkpoint.from_directory(folder))
        Path("saved").touch()
    time.sleep(600)
"""


def test_checkpoints_of_rank_0_alone_outlast_a_killed_worker_and_a_killed_or_terminated_driver(tmp_path):
    def start(name):
        folder = write(tmp_path / name / "train.py", RANK_0_SAVES).parent
        words = ["run", "--workers=2", "--max-restarts=1", "--name=run", "--storage-path=runs", "train.py"]
        environment = {**os.environ, "TMPDIR": str(tmp_path)}
        command = [sys.executable, "-m", "trainwire", *words]
        return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)

    drivers = {name: start(name) for name in ("worker", "SIGKILL", "SIGTERM")}
    for name, driver in drivers.items():
        eventually((tmp_path / name / "saved").exists)
        victim = int((tmp_path / name / "pid1").read_text()) if name == "worker" else driver.pid
        os.kill(victim, getattr(signal, name, signal.SIGKILL))
    outputs = {name: driver.communicate(timeout=60)[0] for name, driver in drivers.items()}
    assert outputs["worker"].count("resumes at 4") == 2
    for name in drivers:
        assert [read(one, "epoch") for one, _ in Result.from_path(tmp_path / name / "runs/run").best_checkpoints] == [
            *"01234"
        ]
    assert start("SIGKILL").communicate(timeout=60)[0].count("resumes at 4") == 2


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("trainwire._supervisor.checkpoints.aligner._HEARTBEATS", 1)


def test_one_checkpoint_of_rank_0_is_resumed_from_after_its_own_crash(plain_fit, quick):
    def train():
        if attempt():
            return read(trainwire.get_checkpoint())
        if rank() == 0:
            save("kept")
            raise RuntimeError("a bug")
        return time.sleep(600)

    assert plain_fit(train, run={"failure_config": FailureConfig(1)}).return_value == "kept"


def test_a_rank_that_waits_in_a_collective_has_no_share_to_give(fit, quick, tmp_path):
    def train():
        import torch.distributed as dist

        dist.barrier()
        if rank() == 0:
            save("kept", file="epoch0.pt")
            raise RuntimeError("a bug")
        dist.barrier()

    with pytest.raises(WorkerGroupError, match="a bug"):
        fit(train)
    assert read(Result.from_path(tmp_path / "run").checkpoint, "epoch0.pt") == "kept"


def test_a_first_checkpoint_that_lacks_a_dead_ranks_part_is_set_aside(plain_fit, tmp_path, capsys):
    def train():
        if attempt():
            return trainwire.get_checkpoint()
        if rank() == 0:
            save("half")
            time.sleep(600)
        eventually(lambda: list(tmp_path.glob("run/.staging*/*/*/state")))
        os._exit(1)

    result = plain_fit(train, run={"failure_config": FailureConfig(1)})
    assert (result.return_value, result.checkpoint) == (None, None)
    assert next(tmp_path.glob("run/incomplete-*/rank0/state")).read_text() == "half"
    assert "seems to lack the files of rank 1, so it is not resumed from" in capsys.readouterr().err


def in_bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "bucket").mkdir()
    filesystem = pyarrow.fs.SubTreeFileSystem(str(tmp_path / "bucket"), pyarrow.fs.LocalFileSystem())
    return {"storage_path": "all", "storage_filesystem": filesystem}


@pytest.mark.parametrize("is_remote", [False, True], ids=["disk", "bucket"])
def test_a_rank_that_is_slow_to_save_completes_what_was_stored_without_it(tmp_path, monkeypatch, quick, is_remote):
    def train():
        if rank() == 1:
            eventually((tmp_path / "saved").exists)
        for step in range(3):
            save(step, {"step": step}, file="ab"[rank()])
        (tmp_path / "saved").touch()

    storage = in_bucket(tmp_path, monkeypatch) if is_remote else {"storage_path": tmp_path}
    config = RunConfig("run", **storage, checkpoint_config=CheckpointConfig(2))
    result = Trainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=config).fit()
    kept = [(Path(one.path).name, read(one, "a"), read(one, "b")) for one, _ in result.best_checkpoints]
    assert kept == [("checkpoint_000001", "1", "1"), ("checkpoint_000002", "2", "2")]


def test_shards_form_one_checkpoint_though_rank_0_reports_more_often(plain_fit):
    def train():
        for step in range(3):
            for _ in range(0 if rank() else 4):
                trainwire.report({"loss": 1.0})
            save(step, {"step": step}, file=f"shard{rank()}")
            trainwire.collective.barrier()
            assert read(trainwire.get_checkpoint(), f"shard{1 - rank()}") == str(step)

    result = plain_fit(train)
    kept = [(read(one, "shard0"), read(one, "shard1"), metrics) for one, metrics in result.best_checkpoints]
    assert kept == [(str(step), str(step), {"step": step}) for step in range(3)]
    assert not events_of(result.path, "checkpoint_removed")


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): (path.read_text(), path.stat().st_mode & 0o777) for path in paths}


def own_state(number):
    return {"model": ("same", 0o644), "inner/state.pt": (f"of {number}", 0o600)}


def save_and_read_own_state():
    def check(checkpoint, number):
        with checkpoint.as_directory() as folder:
            assert files_in(folder) == own_state(number)
        assert files_in(checkpoint.to_directory(tempfile.mkdtemp())) == own_state(number)

    if checkpoint := trainwire.get_checkpoint():
        check(checkpoint, number := rank() if rank() < 2 else 0)
        assert files_in(checkpoint.path) == own_state(number)
        return "resumed"
    with tempfile.TemporaryDirectory() as folder:
        for name, (text, mode) in own_state(rank()).items():
            write(Path(folder, name), text).chmod(mode)
        trainwire.report({}, Checkpoint(folder))
    check(trainwire.get_checkpoint(), rank())
    return "saved"


@pytest.mark.parametrize("is_remote", [False, True], ids=["disk", "bucket"])
def test_each_rank_gets_its_own_file_back_with_its_mode(tmp_path, monkeypatch, capsys, is_remote):
    def fit(workers):
        scaling = ScalingConfig(num_workers=workers)
        return Trainer(save_and_read_own_state, scaling_config=scaling, run_config=RunConfig("run", **storage)).fit()

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    storage = in_bucket(tmp_path, monkeypatch) if is_remote else {"storage_path": tmp_path}
    first = fit(2)
    expected = own_state(0) | {".ranks/1/inner/state.pt": ("of 1", 0o600)}
    assert files_in(first.checkpoint.to_directory(tmp_path / "copy")) == expected
    assert "copies of inner/state.pt differ, so all are kept" in capsys.readouterr().err
    assert fit(3).return_value == "resumed"
    assert "2 workers saved checkpoint_000000, each with its own inner/state.pt" in capsys.readouterr().err


def test_a_rank_that_returns_early_leaves_no_shard_missing_after_a_restart(plain_fit):
    def train():
        if not (attempt() and rank()):
            save(attempt(), file=f"shard{rank()}")
        if not attempt():
            trainwire.collective.barrier()
            raise WorkerGroupError("once")

    result = plain_fit(train, run={"failure_config": FailureConfig(1)})
    assert [read(result.checkpoint, f"shard{one}") for one in (0, 1)] == ["0", "0"]


OWN_STATE = """
    import os, tempfile
    from pathlib import Path
    import trainwire

    rank = os.environ["RANK"]
    if checkpoint := trainwire.get_checkpoint():
        file = Path(checkpoint.path, "state.pt")
        print(f"rank {rank} has {file.read_text()} with mode {file.stat().st_mode & 0o777:o}")
    else:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state.pt").touch(0o600)
            Path(folder, "state.pt").write_text(f"state{rank}")
            trainwire.report({}, trainwire.Checkpoint(folder))
        trainwire.collective.barrier()
        raise RuntimeError("once")
"""


def test_a_host_without_the_drivers_disk_gets_its_own_file_back(lab):
    first, _ = networks.lan(lab, 2)
    hosts = start_sshd(lab)
    write(first.path("/mnt/home/project/train.py"), OWN_STATE)
    result = first.run(f"cd ~/project; trainwire run --hosts {hosts} --workers 2 --max-restarts 1 train.py")
    assert result.code == 0, result.output
    assert all(f"rank {one} has state{one} with mode 600" in result.output for one in (0, 1)), result.output


def test_rank_0s_own_checkpoints_before_and_after_the_shards_are_kept_apart(plain_fit):
    def train():
        if rank() == 0:
            save("best", file="best.pt")
        for step in range(2):
            save(step, file=f"shard{rank()}")
        if rank() == 0:
            save("final", file="model.pt")

    kept = [
        {name: text for name, (text, _) in files_in(one.path).items()} for one, _ in plain_fit(train).best_checkpoints
    ]
    shards = [{"shard0": str(step), "shard1": str(step)} for step in range(2)]
    assert kept == [{"best.pt": "best"}, *shards, {"model.pt": "final"}]


def test_rank_0s_first_checkpoint_in_its_handler_counts_though_the_other_rank_exits_at_once(plain_fit):
    def train():
        def handle(*_):
            if rank() == 0:
                save("at the notice")
            sys.exit(143)

        if checkpoint := trainwire.get_checkpoint():
            return read(checkpoint)
        signal.signal(signal.SIGTERM, handle)
        trainwire.collective.barrier()
        os.kill(os.getpid(), signal.SIGTERM)
        return time.sleep(600)

    assert plain_fit(train).return_value == "at the notice"


def test_a_background_upload_outlasts_an_exception_that_follows_it(plain_fit, tmp_path):
    def train():
        os.mkfifo(state := Path(tempfile.mkdtemp(dir=tmp_path), "state"))
        trainwire.report({}, Checkpoint(state.parent), checkpoint_upload_mode=trainwire.CheckpointUploadMode.ASYNC)
        threading.Timer(1, state.write_text, ["slow"]).start()
        raise RuntimeError("a bug")

    with pytest.raises(WorkerGroupError, match="a bug"):
        plain_fit(train, 1)
    assert read(Result.from_path(tmp_path / "run").checkpoint) == "slow"
