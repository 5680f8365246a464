import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import trainwire
from tests.loops import attempt, rank, read, save, steps
from tests.support import ROOT, events_of, eventually, write
from trainwire import Checkpoint, CheckpointConfig, FailureConfig, Result, RunConfig, WorkerGroupError
from trainwire._cli.main import main
from trainwire._supervisor.trainer import Trainer
from trainwire.tensorflow import TensorflowTrainer
from trainwire.torch import TorchConfig, TorchTrainer


def restarts(count, **more):
    return {"failure_config": FailureConfig(count, **more)}


def test_a_killed_worker_restarts_from_the_last_checkpoint_on_the_warm_fork_server(fit, tmp_path):
    def train():
        import torch.distributed as dist

        for step in steps(6):
            if (rank(), step) == (1, 2 + 2 * attempt()):
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()
            (tmp_path / f"server{os.getppid()}").touch()

    result = fit(train, run={**restarts(2), "checkpoint_config": CheckpointConfig(2)})
    assert (result.metrics["step"], result.metrics["first"]) == (5, 4)
    assert [(event["kind"], event["rank"]) for event in events_of(result.path, "failure")] == [("killed", 1)] * 2
    assert len(events_of(result.path, "recovered")) == 2
    assert len(list(tmp_path.glob("server*"))) == 1
    assert sorted(path.name for path in Path(result.path).glob("checkpoint_*")) == [
        "checkpoint_000004",
        "checkpoint_000005",
    ]


def test_the_last_failure_is_raised_once_the_limit_is_spent(plain_fit, tmp_path):
    with pytest.raises(WorkerGroupError, match="raised KeyError: 1"):
        plain_fit(lambda: {}[attempt()], 1, run=restarts(1))
    assert "KeyError: 1" in str(Result.from_path(tmp_path / "run").error)


def test_a_fork_server_that_is_killed_is_replaced(plain_fit):
    def train():
        if not attempt():
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
        return "done"

    assert plain_fit(train, 1, run=restarts(1)).return_value == "done"


@pytest.mark.parametrize("damage", ["", "9"], ids=["truncated", "altered"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(plain_fit, capsys, damage):
    def train():
        return list(steps(3))

    Path((first := plain_fit(train)).checkpoint.path, "state").write_text(damage)
    with pytest.warns(UserWarning, match="checkpoint_000002 is damaged"):
        assert Result.from_path(first.path).metrics["step"] == 1
    assert plain_fit(train).return_value == [2]
    assert "checkpoint_000002 is damaged, and will not be used" in capsys.readouterr().err


def test_a_background_upload_returns_at_once_and_is_finished_before_the_run_ends(plain_fit, tmp_path):
    def train():
        os.mkfifo((folder := Path(tempfile.mkdtemp(dir=tmp_path))) / "state")  # reading it waits for the loop
        trainwire.report({}, Checkpoint(folder), checkpoint_upload_mode=trainwire.CheckpointUploadMode.ASYNC)
        (folder / "state").write_text("written after report() returned")

    assert read(plain_fit(train, 1).checkpoint) == "written after report() returned"
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_restore_rebuilds_the_trainer_from_its_run_directory(tmp_path):
    def train(config):
        for step in steps(config["steps"]):
            assert step != 2 or (tmp_path / "mended").exists()
        return trainwire.get_context().get_metadata()

    start = Checkpoint(write(tmp_path / "start" / "state", "0").parent)
    config = RunConfig("run", tmp_path, checkpoint_config=CheckpointConfig(1))
    scaling = trainwire.ScalingConfig(num_workers=2)
    assert not Trainer.can_restore(tmp_path / "run")
    with pytest.raises(WorkerGroupError):
        Trainer(
            train,
            train_loop_config={"steps": 4},
            scaling_config=scaling,
            run_config=config,
            metadata={"by": "me"},
            resume_from_checkpoint=start,
        ).fit()
    assert Result.from_path(tmp_path / "run").metrics == {"step": 1, "first": 1, "workers": 2}
    assert (tmp_path / "run" / "trainer.pickle").stat().st_mode & 0o077 == 0
    (tmp_path / "mended").touch()
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert Trainer.can_restore(moved)
    result = Trainer.restore(moved).fit()
    assert (result.metrics, result.return_value) == ({"step": 3, "first": 2, "workers": 2}, {"by": "me"})
    assert (len(result.best_checkpoints), result.checkpoint.get_metadata()) == (1, {"by": "me"})
    assert TensorflowTrainer.restore(moved, train_loop_config={"steps": 9}).train_loop_config == {"steps": 9}


def test_a_trainer_stored_in_format_1_is_restored():
    trainer = TorchTrainer.restore(ROOT / "tests" / "data" / "run-with-index-format-1")
    assert (trainer.train_loop_per_worker, trainer.train_loop_config) == (repr, {"rate": 0.5})
    assert (trainer.scaling_config.num_workers, trainer.run_config.failure_config.max_failures) == ((1, 2), 3)
    assert trainer._configs() == {"torch_config": TorchConfig(timeout_s=60)}
    result = Result.from_path(ROOT / "tests" / "data" / "run-with-index-format-1")
    assert [read(best) for best, _ in result.best_checkpoints] == ["2", "3"]


def test_a_run_that_the_first_release_stored_resumes_from_its_pickle(tmp_path):
    run = shutil.copytree(ROOT / "tests" / "data" / "interrupted-run-format-1", tmp_path / "run")
    result = TorchTrainer.restore(run).fit()
    assert result.metrics == {"step": 3, "first": 2, "workers": 2}
    assert [read(checkpoint) for checkpoint, _ in result.best_checkpoints] == ["1", "2", "3"]
    assert result.return_value == (
        ["DataConfig", "UserCallback", "FailureConfig", "TrainRunContext", "Checkpoint"],
        ["WorkerGroup", "fit", "report"],
    )
    assert [event["status"] for event in events_of(run, "run_ended")] == ["failed", "finished"]


def test_a_restart_counts_as_recovered_only_once_it_has_made_a_step(plain_fit):
    def train():
        if attempt() < 2:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5)
        trainwire.report({})

    path = plain_fit(train, 1, run=restarts(2)).path
    (recovered,) = events_of(path, "recovered")
    assert recovered["time"] >= events_of(path, "report")[0]["time"]
    assert recovered["seconds"] >= 0.5


def test_a_full_disk_is_named_and_spoils_nothing(lab):
    script = """
        import trainwire
        from tests.loops import save
        from trainwire._supervisor.trainer import Trainer
        try:
            Trainer(lambda: [save("small"), save("x" * 3_000_000)], run_config=trainwire.RunConfig("run", "disk")).fit()
        finally:
            print("kept", trainwire.Result.from_path("disk/run").checkpoint)
    """
    host = lab.host("node1")
    host.sh("mkdir disk; mount -t tmpfs -o size=1m tmpfs disk")
    output = host.run(["python", write(host.folder / "a.py", script)], PYTHONPATH=os.pathsep.join(sys.path)).output
    assert re.search("ControllerError: .*No space left on device. Earlier checkpoints are intact", output), output
    assert "checkpoint_000000')" in output
    assert int(host.sh("du -sk disk").split()[0]) < 100


def checkpoint_when_warned():
    if checkpoint := trainwire.get_checkpoint():
        return read(checkpoint, "0"), read(checkpoint, "1")
    has_saved = False
    for step in range(6000):
        if (info := trainwire.get_preemption_info()) and not has_saved:
            save(step, {"ranks": info.preempted_ranks}, file=str(rank()))
            has_saved = True
        if (step, rank()) == (20, 1):
            print("under way")
            os.kill(int(os.environ.get("VICTIM") or os.getpid()), signal.SIGTERM)
        time.sleep(0.005 * (1 + rank()))
    return None


def test_sigterm_to_a_worker_reaches_all_ranks_at_the_same_step_and_costs_no_failure(plain_fit):
    result = plain_fit(checkpoint_when_warned)
    assert result.return_value[0] == result.return_value[1]
    assert [event["kind"] for event in events_of(result.path, "failure")] == ["preempted"]


def test_sigterm_to_the_driver_lets_the_loop_checkpoint_and_then_ends_it(tmp_path):
    script = f"""
        import os, trainwire
        from tests.supervisor.test_recovery import Trainer, checkpoint_when_warned
        os.environ["VICTIM"] = str(os.getpid())
        scaling, run = trainwire.ScalingConfig(num_workers=2), trainwire.RunConfig("run", "{tmp_path}")
        Trainer(checkpoint_when_warned, scaling_config=scaling, run_config=run).fit()
    """
    assert (
        subprocess.run([sys.executable, "-"], input=write(tmp_path / "a", script).read_bytes(), cwd=ROOT).returncode
        == -15
    )
    result = Result.from_path(tmp_path / "run")
    assert (result.metrics, read(result.checkpoint, "0")) == ({"ranks": [0, 1]}, read(result.checkpoint, "1"))
    assert "pre-empted: the driver got SIGTERM" in str(result.error)


def test_an_upload_in_flight_finishes_after_sigterm(plain_fit, tmp_path):
    def train():
        os.mkfifo((folder := Path(tempfile.mkdtemp(dir=tmp_path))) / "state")
        trainwire.report({}, Checkpoint(folder), checkpoint_upload_mode=trainwire.CheckpointUploadMode.ASYNC)
        os.kill(os.getpid(), signal.SIGTERM)
        eventually(lambda: "got SIGTERM" in (tmp_path / "run" / "events.jsonl").read_text())
        time.sleep(0.5)
        (folder / "state").write_text("late")
        time.sleep(600)

    with pytest.raises(WorkerGroupError, match=r"rank 0 on \S+ got SIGTERM"):
        plain_fit(train, 1)
    assert read(Result.from_path(tmp_path / "run").checkpoint) == "late"


def test_a_rank_that_dies_after_its_report_lets_a_slower_one_finish_that_checkpoint(plain_fit):
    def train():
        if checkpoint := trainwire.get_checkpoint():
            return read(checkpoint)
        if rank() == 1:
            trainwire.report({})
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.7)
        return save("slow") or time.sleep(600)

    assert plain_fit(train, run=restarts(1)).return_value == "slow"


def test_a_checkpoint_that_lacks_the_shard_of_a_rank_that_returned_does_not_replace_a_whole_one(plain_fit, capsys):
    result = plain_fit(
        lambda: [save(step, file=f"shard{rank()}") for step in range(2 - rank())],
        run={"checkpoint_config": CheckpointConfig(1)},
    )
    assert [read(result.checkpoint, f"shard{one}") for one in (0, 1)] == ["0", "0"]
    assert next(Path(result.path).glob("incomplete-*/rank0/shard0")).read_text() == "1"
    assert "seems to lack the files of rank 1" in capsys.readouterr().err


def test_a_checkpoint_that_a_dead_rank_never_reached_is_said_to_be_dropped(plain_fit, capsys):
    def train():
        save("whole", file=f"shard{rank()}")
        if rank() == 0:
            save("half", file="shard0")
        trainwire.collective.barrier()
        os._exit(1)

    with pytest.raises(WorkerGroupError):
        plain_fit(train)
    assert "not every rank finished its part of the last checkpoint" in capsys.readouterr().err


def test_a_misspelt_score_is_named_and_costs_no_checkpoint(plain_fit, capsys):
    keep = CheckpointConfig(1, checkpoint_score_attribute="accuracy")
    result = plain_fit(lambda: [save(step, {"acc": step}) for step in range(3)], 1, run={"checkpoint_config": keep})
    assert len(list(Path(result.path).glob("checkpoint_0*"))) == 3
    assert "no number under 'accuracy' (checkpoint_score_attribute); it has 'acc'" in capsys.readouterr().err


def test_an_exit_that_a_library_disguises_as_clean_is_a_failure(plain_fit):
    class Terminated(SystemExit):
        pass

    def train():
        raise Terminated

    with pytest.raises(WorkerGroupError, match="Terminated"):
        plain_fit(train, 1)


def test_status_of_a_resumed_run_shows_the_checkpoints_that_it_inherited(plain_fit, capsys):
    result = [plain_fit(lambda: list(steps(2)), 1) for _ in range(2)][-1]
    assert main(["status", result.path]) == 0
    assert "checkpoint_000001" in capsys.readouterr().out
