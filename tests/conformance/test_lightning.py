import signal
from pathlib import Path

import pytest

import trainwire
from tests import loops
from tests.support import events_of


def test_two_workers_share_the_data_fit_one_model_and_report_it(fit):
    def train():
        import lightning.pytorch as pl
        import torch

        from trainwire.train import lightning

        class Line(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.rows = torch.nn.Linear(1, 1), set()

            def training_step(self, rows):
                self.rows.update(rows.tolist() if self.current_epoch == 0 else ())
                x = rows.unsqueeze(1) / 10 - 1
                loss = (self.layer(x) - (2 * x + 5)).square().mean()
                self.log("loss", loss)
                return loss

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.3)

        trainer = pl.Trainer(
            max_epochs=6,
            strategy=lightning.RayDDPStrategy(),
            plugins=[lightning.RayLightningEnvironment()],
            callbacks=[lightning.RayTrainReportCallback(checkpoint_frequency=6)],
            enable_checkpointing=False,
            logger=False,
        )
        lightning.prepare_trainer(trainer).fit(model := Line(), torch.utils.data.DataLoader(range(20), batch_size=2))
        ranks = [None, None]
        torch.distributed.all_gather_object(ranks, (list(model.rows), [part.item() for part in model.parameters()]))
        return ranks

    result = fit(train)
    (rows, line), (other_rows, other_line) = result.return_value
    assert sorted(rows + other_rows) == list(range(20))
    assert line == other_line == pytest.approx([2, 5], abs=0.1)
    assert (result.metrics["epoch"], result.metrics["step"]) == (5, 30)
    assert Path(result.checkpoint.path, "checkpoint.ckpt").is_file()


@pytest.fixture(scope="module")
def seen(cluster):
    return cluster.run("lightning_fit")


def test_hosts_of_unequal_size_share_the_data_and_fit_one_model(seen):
    assert sorted(rank["host"] for rank in seen["ranks"]) == ["node1", "node1", "node2"]
    assert sorted(row for rank in seen["ranks"] for row in rank["rows"]) == list(range(30))
    assert [rank["line"] for rank in seen["ranks"]] == [seen["ranks"][0]["line"]] * 3
    assert seen["ranks"][0]["line"] == pytest.approx([2, 5], abs=0.05)


def test_the_callback_reports_checkpoints_that_every_host_resumes_from(seen):
    (first, files), (second, _), (resumed, _) = seen["checkpoints"]
    assert files == ["checkpoint.ckpt"]
    assert [(metrics["epoch"], metrics["step"]) for metrics in (first, second, resumed)] == [(1, 10), (3, 20), (4, 25)]
    assert resumed["loss"] < second["loss"] < first["loss"]


def test_shards_on_several_disks_make_one_checkpoint_and_leave_nothing_behind(seen):
    assert seen["checkpoints"][-1][1] == [f"checkpoint.ckpt/shard{rank}" for rank in range(3)]
    assert [rank["litter"] for rank in seen["ranks"]] == [[]] * 3


def test_prepare_trainer_says_what_is_missing(seen):
    strategy, environment = seen["ranks"][0]["refusals"]
    assert "Pass strategy=RayDDPStrategy()" in strategy
    assert "Pass plugins=[RayLightningEnvironment()]" in environment


def test_sigterm_restarts_the_run_instead_of_finishing_it_early(fit, monkeypatch):
    monkeypatch.setenv("TRAINWIRE_AUTO_RESUME", "0")  # or the signal is a notice, and this job ends before that is due

    def train():
        import lightning.pytorch as pl
        import torch

        from trainwire.lightning import RayDDPStrategy, RayLightningEnvironment

        def stop_in(attempt):
            if loops.attempt() == attempt:
                signal.raise_signal(signal.SIGTERM)

        class Stopped(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def train_dataloader(self):
                stop_in(attempt=0)
                return torch.utils.data.DataLoader(torch.ones(4, 1))

            def training_step(self, batch):
                stop_in(attempt=1)
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        trainer = pl.Trainer(
            max_epochs=2, strategy=RayDDPStrategy(), plugins=[RayLightningEnvironment()], barebones=True
        )
        trainer.fit(Stopped())
        return trainer.global_step

    result = fit(train, workers=1, run={"failure_config": trainwire.FailureConfig(2)})
    assert result.return_value == 8
    assert [failure["kind"] for failure in events_of(result.path, "failure")] == ["raised", "killed"]
