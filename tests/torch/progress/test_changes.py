"""A value that the script has changed takes effect or is refused by name. What training has moved is restored."""

import shutil
import time
from collections import Counter

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tests.support import ROOT
from trainwire.torch import Progress

pytestmark = pytest.mark.filterwarnings("ignore:.*single process")


class Notes:
    def __init__(self, patience, size):
        self.patience, self.count, self.began, self.weights = patience, 0, time.time(), torch.zeros(size)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def fit(directory, steps, schedule=None, kind=torch.optim.SGD, then=None, scale=None, notes=(3, 1), **options):
    model = torch.nn.Linear(1, 1)
    optimizer = kind(model.parameters(), **{"lr": 0.1} | options)
    scheduler, notes = schedule and schedule(optimizer), Notes(*notes)
    scaler = torch.amp.GradScaler("cpu", **{"growth_interval": 2} | (scale or {}))
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "notes": notes}
    progress, rates = Progress(**objects, directory=directory), []
    if then:
        optimizer.param_groups[0]["lr"] = then(optimizer.param_groups[0]["lr"])
    for _ in progress.steps(steps):
        rates.append(round(float(optimizer.param_groups[0]["lr"]), 6))
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(1))).backward()
        scaler.step(optimizer)
        scaler.update()
        notes.count += 1
        if scheduler:
            scheduler.step()
    return rates, objects


def halving(every):
    return lambda optimizer: lr_scheduler.StepLR(optimizer, every, 0.5)


def cosine(steps):
    return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, steps)


def warming_up(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 10))


@pytest.mark.parametrize("size", [1, 100_000], ids=["a small object", "a large one"])
def test_values_that_training_has_left_alone_take_effect(size, tmp_path, capsys):
    began = fit(tmp_path, 4, momentum=0.9, notes=(3, size))[1]["notes"].began
    rates, objects = fit(tmp_path, 6, lr=0.5, momentum=0.8, scale={"growth_factor": 4}, notes=(7, size))
    assert (rates, objects["optimizer"].param_groups[0]["momentum"]) == ([0.5, 0.5], 0.8)
    assert objects["scaler"].get_scale() == 2**16 * 2 * 2 * 4
    assert (objects["notes"].patience, objects["notes"].count, objects["notes"].began) == (7, 6, began)
    assert "optimizer[0].lr from 0.1 to 0.5" in capsys.readouterr().err
    assert fit(tmp_path, 7, lr=0.1, notes=(7, size))[0] == [0.1]


def test_a_schedule_that_has_not_begun_may_change_and_one_that_has_is_restored(tmp_path):
    fit(tmp_path, 2, halving(3), lr=torch.tensor(0.1))
    assert fit(tmp_path, 5, halving(4), lr=torch.tensor(0.4))[0] == [0.4, 0.4, 0.2]
    assert fit(tmp_path, 6, halving(4), lr=torch.tensor(0.4), weight_decay=0.1)[0] == [0.2]


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({"schedule": halving(2)}, {"lr": 0.5}, r"optimizer\[0\].lr from 0.1 to 0.5"),
        ({"schedule": warming_up}, {"lr": 0.5}, r"scheduler.base_lrs from \[0.1\] to \[0.5\]"),
        ({"schedule": cosine(4)}, {"schedule": cosine(8)}, "scheduler.T_max from 4 to 8"),
        ({"schedule": cosine(4)}, {"schedule": halving(2)}, "scheduler from CosineAnnealingLR to StepLR"),
        ({"schedule": cosine(4)}, {"schedule": None}, "scheduler from CosineAnnealingLR to none"),
        ({}, {"kind": torch.optim.Adam}, "optimizer from SGD to Adam"),
        ({}, {"scale": {"init_scale": 8}}, "scaler.scale from 65536 to 8"),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused_and_costs_nothing(before, after, named, tmp_path):
    fit(tmp_path, 3, **before)
    with pytest.raises(ValueError, match=f"cannot go on from step 3: .*{named}"):
        fit(tmp_path, 5, **before | after)
    assert fit(tmp_path, 4, **before)[0] == fit(None, 4, **before)[0][3:]


@pytest.mark.parametrize("then", [lambda rate: 0.4, lambda rate: 4 * rate], ids=["to a value", "by a factor"])
def test_a_rate_that_is_set_after_the_progress_is_made_counts_once(then, tmp_path):
    assert fit(tmp_path, 2, halving(1), then=then)[0] == [0.4, 0.2]
    assert fit(tmp_path, 4, halving(1), then=then)[0] == [0.1, 0.05]
    assert fit(tmp_path, 6, halving(1), then=lambda rate: 0.8)[0] == [0.8, 0.4]
    assert fit(tmp_path, 7, halving(1), then=lambda rate: 0.8)[0] == [0.2]


def count_samples(directory, loader, stop_at=None):
    """A weight grows by 1 each time that its sample is trained on."""
    torch.manual_seed(0)
    model = torch.nn.Embedding.from_pretrained(torch.zeros(40, 1), freeze=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    progress = Progress(model=model, optimizer=optimizer, save_every=4, directory=directory)
    for _ in progress.epochs(1):
        for samples in progress.batches(loader):
            if stop_at == (progress.step, "before"):
                return None
            (-model(samples).sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
            if stop_at == (progress.step, "after"):
                return None
    return Counter(model.weight.flatten().tolist())


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("sampling", [{"shuffle": True}, {"sampler": DistributedSampler(range(40), 1, 0)}])
def test_each_sample_is_seen_once_through_changes_of_the_batch_size(sampling, moment, tmp_path):
    count_samples(tmp_path, DataLoader(range(40), 2, **sampling), stop_at=(5, moment))
    count_samples(tmp_path, DataLoader(range(40), 9, **sampling), stop_at=(7, moment))
    assert count_samples(tmp_path, DataLoader(range(40), 3, **sampling)) == {1: 40}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(40))


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda size: DataLoader(range(80 // size), 2), "its length from 40 to 10"),
        (lambda size: DataLoader(Stream(), size), "batch size has changed from 2 to 8"),
        (lambda size: torch.arange(40).split(size), "its length from 20 to 5"),
        (lambda size: iter(torch.arange(40).split(size)), "ends before batch 6"),
    ],
)
def test_data_in_which_the_place_is_lost_is_refused(make, named, tmp_path):
    count_samples(tmp_path, make(2), stop_at=(6, "before"))
    with pytest.raises(ValueError, match=named):
        count_samples(tmp_path, make(8))
    assert count_samples(tmp_path, make(2)) == {1: 40}


def test_a_checkpoint_of_format_1_goes_on(tmp_path):
    """The release wrote it, in `count_samples` with this loader, at step 4."""
    saved = shutil.copytree(ROOT / "tests" / "data" / "progress-format-1", tmp_path / "saved")
    assert Progress(directory=saved).step == 4
    assert count_samples(saved, DataLoader(range(40), 2, shuffle=True)) == {1: 40}
