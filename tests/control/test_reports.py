import math
import tempfile
from pathlib import Path

import pytest

import trainwire
from tests.support import events_of, eventually
from trainwire import Checkpoint, TrainingFailedError
from trainwire._control.ledger import Ledger
from trainwire._worker.events import Reported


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


def test_a_report_waits_for_no_peer_and_reaches_the_log_at_once(fit, tmp_path):
    def train():
        if trainwire.get_context().get_world_rank() == 0:
            trainwire.report({"step": 1})
            eventually(lambda: '"step": 1' in (tmp_path / "run" / "events.jsonl").read_text())
            for step in range(2, 20_001):
                trainwire.report({"step": step})

    result = fit(train)
    assert (result.metrics, result.checkpoint) == ({"step": 20_000}, None)
    assert [event["metrics"]["step"] for event in events_of(result.path, "report")] == list(range(1, 20_001))


def test_a_checkpoint_is_whole_only_when_every_rank_has_passed_it():
    ledger = Ledger(3)
    ledger.add(0, Reported(0, 0.0, {"from": 0}, False, None))
    ledger.add(1, Reported(0, 0.0, {"from": 1}, True, "best"))
    assert ledger.take_whole() == []
    ledger.finish(2)
    assert [(c.name, c.ranks, c.metrics) for c in ledger.take_whole()] == [("best", [1], {"from": 0})]
