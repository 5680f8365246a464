"""Checkpoints, pre-emption, FSDP2 and another number of workers, inside a TorchTrainer."""

import os
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import trainwire
from tests.support import events_of
from trainwire import CheckpointConfig, FailureConfig


def sharded(config):
    """Each attempt notes the weights that it has come to at the step of the fault."""
    from torch.distributed.fsdp import fully_shard

    attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), torch.distributed.get_rank()
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.BatchNorm1d(7), torch.nn.Dropout()))
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(rank)
    progress = trainwire.torch.Progress(model=model, optimizer=optimizer, save_every=10, snapshot_every=4)
    weights = {}
    for step in progress.steps(config["steps"]):
        if step == 23:
            weights = {name: value.full_tensor().tolist() for name, value in model.named_parameters()}
            Path(config["folder"], f"attempt{attempt}-rank{rank}").write_text(repr([weights, model[1].running_mean]))
        if (step, attempt, rank) == (23, 0, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.randn(8, 4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            trainwire.report({"loss": step})
        time.sleep(0.01)
    return {name: value.full_tensor().tolist() for name, value in model.named_parameters()}


def test_fsdp2_goes_on_from_a_snapshot_and_its_checkpoint_loads_at_another_size(fit, tmp_path):
    run = {"failure_config": FailureConfig(1), "checkpoint_config": CheckpointConfig(num_to_keep=1)}
    result = fit(sharded, config={"steps": 30, "folder": tmp_path}, run=run)
    first, again = events_of(tmp_path / "run", "resumed")
    assert "a snapshot every 4 steps" in first["text"]
    assert again["source"] == "snapshot" and again["step"] + again["steps_lost"] == 23 and again["steps_lost"] > 0
    assert (tmp_path / "attempt0-rank1").read_text() == (tmp_path / "attempt1-rank1").read_text()
    assert result.metrics == {"loss": 29}
    assert {folder.name for folder in (tmp_path / "run").glob("progress*")} == {"progress-a", "progress-b"}

    whole = {"model": {"0.weight": torch.empty(7, 4)}}
    dcp.load(whole, checkpoint_id=result.checkpoint.path)
    assert whole["model"]["0.weight"].tolist() == result.return_value["0.weight"]


def test_fsdp2_resumes_on_fewer_workers_from_the_checkpoint_before_a_damaged_one(fit, tmp_path):
    config = {"steps": 20, "folder": tmp_path}
    first = fit(sharded, config=config)
    assert fit(sharded, 1, config).return_value == first.return_value
    Path(first.checkpoint.path, "__0_0.distcp").write_bytes(b"")
    fit(sharded, 1, config)
    assert [(one["source"], one["step"]) for one in events_of(tmp_path / "run", "resumed")[1:]] == [
        ("checkpoint", 20),
        ("checkpoint", 10),
    ]


def counting(config):
    """A weight grows by 1 each time that its sample is trained on."""
    attempt, size = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), torch.distributed.get_world_size()
    model = trainwire.torch.prepare_model(torch.nn.Embedding.from_pretrained(torch.zeros(300, 1), freeze=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    loader = trainwire.torch.prepare_data_loader(torch.utils.data.DataLoader(range(300), 3, shuffle=True))
    progress = trainwire.torch.Progress(model=model, optimizer=optimizer, save_every=None)
    for _ in progress.epochs(2):
        for samples in progress.batches(loader):
            (-size * model(samples).sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
            if config["is_preempted"] and attempt == 0 and progress.step >= 7:
                if progress.step == 7:
                    os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.3)
    return model.module.weight.flatten().round().tolist()


def test_a_preempted_job_goes_on_with_fewer_workers_and_sees_each_sample_once(fit, tmp_path):
    with pytest.raises(trainwire.PreemptionError):
        fit(counting, 3, {"is_preempted": True}, run={"failure_config": FailureConfig(max_preemption_failures=0)})
    seen = Counter(fit(counting, 2, {"is_preempted": False}).return_value)
    resumed = events_of(tmp_path / "run", "resumed")[-1]
    assert resumed["source"] == "checkpoint" and 7 < resumed["step"] < 33
    assert seen == ({2: 299, 3: 1} if resumed["step"] % 2 else {2: 300})  # an odd rest needs one of padding
