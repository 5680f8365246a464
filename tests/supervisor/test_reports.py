import math
import os
import tempfile
from pathlib import Path

import pytest

import trainwire
from tests.loops import rank, read, save
from tests.support import events_of, eventually
from trainwire import Checkpoint, TrainingFailedError


def sharded_epochs(config):
    import torch

    rank, first = trainwire.get_context().get_world_rank(), 0
    if checkpoint := trainwire.get_checkpoint():
        first = int(Path(checkpoint.path, "shards", f"{rank}.txt").read_text()) + 1
    for epoch in range(first, 3):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "shards").mkdir()
            Path(folder, "shards", f"{rank}.txt").write_text(str(epoch))
            metrics = {"epoch": epoch, "first": first, "rank": rank, "loss": torch.tensor([math.nan, 1.0, 2.0][epoch])}
            trainwire.report(metrics, Checkpoint.from_directory(folder))
        if (rank, epoch) == config.get("crash"):
            raise OSError("the power went")
        torch.distributed.barrier()


def test_shards_of_all_ranks_form_a_checkpoint_from_which_the_same_name_resumes(fit):
    with pytest.raises(TrainingFailedError, match="the power went"):
        fit(sharded_epochs, config={"crash": (0, 1)})
    result = fit(sharded_epochs)

    assert result.metrics == {"epoch": 2, "first": 2, "rank": 0, "loss": 2.0}
    with result.checkpoint.as_directory() as folder:
        assert {path.name: path.read_text() for path in Path(folder, "shards").iterdir()} == {
            "0.txt": "2",
            "1.txt": "2",
        }
    assert math.isnan(result.best_checkpoints[0][1]["loss"])
    assert Path(result.get_best_checkpoint("loss", "min").path).name == "checkpoint_000001"


def test_a_report_waits_for_no_peer_and_reaches_the_log_at_once(plain_fit, tmp_path):
    def train():
        if trainwire.get_context().get_world_rank() == 0:
            trainwire.report({"step": 1})
            eventually(lambda: '"step": 1' in (tmp_path / "run" / "events.jsonl").read_text())
            for step in range(2, 20_001):
                trainwire.report({"step": step})

    result = plain_fit(train)
    assert (result.metrics, result.checkpoint) == ({"step": 20_000}, None)
    assert [event["metrics"]["step"] for event in events_of(result.path, "report")] == list(range(1, 20_001))


def test_callbacks_hear_each_report_of_all_ranks_and_each_failure(plain_fit):
    class Listener(trainwire.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            heard.append((run_context.get_run_config().name, metrics, checkpoint and read(checkpoint)))

        def after_exception(self, run_context, worker_exceptions):
            heard.append(repr(worker_exceptions))

    def train():
        trainwire.report({"rank": rank()})
        save("saved", {"rank": rank()}, file="state")
        trainwire.collective.barrier()
        return 1 / (1 - rank())

    heard = []
    with pytest.raises(trainwire.WorkerGroupError):
        plain_fit(train, run={"callbacks": [Listener()]})
    both = [{"rank": 0}, {"rank": 1}]
    assert heard == [("run", both, None), ("run", both, "saved"), "{1: ZeroDivisionError('division by zero')}"]


def test_a_callback_that_raises_ends_the_run_by_name(plain_fit):
    class Broken(trainwire.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            raise KeyError("loss")

    with pytest.raises(trainwire.ControllerError, match=r"Broken.after_report raised KeyError\('loss'\)"):
        plain_fit(lambda: save(1), run={"callbacks": [Broken()]})


def test_workers_broadcast_meet_and_list_their_checkpoints(plain_fit):
    def train():
        word = trainwire.collective.broadcast_from_rank_zero(os.environ["WORD"] * 200_000 if rank() == 0 else None)
        for step in range(3):
            save(step, {"step": step, "loss": {"val": [2, 1, 3][step]}}, file="state")
        kept = [(read(one.checkpoint), one.metrics["step"]) for one in trainwire.get_all_reported_checkpoints()]
        assert (word[:4], len(word), kept, read(trainwire.get_checkpoint())) == (
            "hihi",
            400_000,
            [("1", 1), ("2", 2)],
            "2",
        )

    keep = trainwire.CheckpointConfig(1, "loss/val", "min")
    result = plain_fit(train, run={"checkpoint_config": keep, "worker_runtime_env": {"env_vars": {"WORD": "hi"}}})
    assert (read(result.checkpoint), [read(best) for best, _ in result.best_checkpoints]) == ("2", ["1"])
    assert result.metrics_dataframe["loss/val"].tolist() == [2, 1, 3]


def test_a_barrier_that_a_rank_left_out_raises(plain_fit):
    with pytest.raises(TrainingFailedError, match=r"barrier\(\) cannot finish: rank 1 returned without it"):
        plain_fit(lambda: rank() or trainwire.collective.barrier())
