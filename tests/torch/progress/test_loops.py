"""In this process, as under plain `python`: a second start goes on from the first one's checkpoint."""

import collections
import dataclasses
import random
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from trainwire.torch import Progress

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|set_vital|single process)")


class Noisy(Dataset):
    loads = 0

    def __len__(self):
        return 24

    def __getitem__(self, index):
        Noisy.loads += 1
        return index + (torch.rand(()).item() + random.random() + np.random.rand()) / 4


class Stream(IterableDataset):
    def __init__(self):
        self.place = 0

    def __iter__(self):
        while self.place < 24:
            self.place += 1
            yield Noisy()[self.place]
        self.place = 0


class ResumableStream(Stream):
    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Picks:
    """A batch sampler that draws as it goes, from the generator that the steps use."""

    def __iter__(self):
        return (random.sample(range(24), 4) for _ in range(6))


def seed():
    for seed_one in (torch.manual_seed, random.seed, np.random.seed):
        seed_one(0)


def train(make_loader, directory, stop_at=None):
    seed()
    loader, seen, Noisy.loads = make_loader(), [], 0
    progress = Progress(save_every=4, directory=directory)
    for epoch in progress.epochs(3):
        drawn_at_top = random.random()
        for batch in progress.batches(loader):
            if progress.step == stop_at:
                return seen
            numbers = (drawn_at_top, torch.rand(()).item(), random.random(), np.random.rand())
            seen.append((progress.step, epoch, progress.batch, batch.tolist(), numbers))
    return seen


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "with a generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "distributed": lambda: DataLoader(Noisy(), 2, sampler=DistributedSampler(Noisy(), 2, 1)),
    "with a batch sampler": lambda: DataLoader(Noisy(), batch_sampler=Picks()),
    "with processes": lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True),
    "stateful": lambda: StatefulDataLoader(Noisy(), 4, shuffle=True),
    "stateful stream": lambda: StatefulDataLoader(ResumableStream(), 4),
    "stream": lambda: DataLoader(Stream(), 4),
    "list": lambda: list(torch.arange(24).split(4)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_goes_on_with_the_same_batches_and_random_numbers(kind, tmp_path):
    unbroken = train(LOADERS[kind], None)
    loads = Noisy.loads
    assert train(LOADERS[kind], tmp_path, stop_at=9) == unbroken[:9]
    assert train(LOADERS[kind], tmp_path) == unbroken[9:]
    assert Noisy.loads * 18 == loads * (12 if kind == "stream" else 9)  # which must read its epoch from the start
    assert len({numbers[1:] for *_, numbers in unbroken}) == 18
    if "stream" not in kind and kind != "list":
        assert [int(value) for value in unbroken[0][3]] != [int(value) for value in unbroken[6][3]]


@dataclasses.dataclass
class Best:
    loss: np.float64
    history: collections.deque


class Notes:
    best = None

    def state_dict(self):
        return {"best": self.best}

    def load_state_dict(self, state):
        self.best = state["best"]


def build():
    seed()
    model = torch.nn.Sequential(
        torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3), torch.nn.Dropout(), torch.nn.Flatten()
    )
    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2, 3])


def fit_steps(directory, epochs, stop_at=None):
    model, optimizer, scheduler = build()
    notes, noise = Notes(), np.random.default_rng(1)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "notes": notes, "noise": noise}
    progress = Progress(**objects, scaler=None, save_every=3, directory=directory)
    for _ in progress.epochs(epochs):
        if progress.step:
            scheduler.step()  # at the top, so a restart in mid-epoch runs it again
        for number in progress.steps(4):
            if progress.step == stop_at:
                return None
            loss = model(torch.randn(4, 2, 3, 3) * noise.random()).square().mean()
            loss.backward()
            if number % 2:  # so a checkpoint that is due at an odd step must wait
                optimizer.step()
                optimizer.zero_grad()
            notes.best = Best(
                np.float64(loss.item()), collections.deque([*(notes.best.history if notes.best else ()), 1])
            )
    return {name: value.tolist() for name, value in model.state_dict().items()}, scheduler.get_last_lr(), notes.best


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_any_object_is_kept_and_a_finished_run_can_be_made_longer(tmp_path, capsys):
    fit_steps(tmp_path, 3, stop_at=7)
    assert fit_steps(tmp_path, 3) == fit_steps(None, 3)
    assert fit_steps(tmp_path, 4) == fit_steps(None, 4)
    assert [line.split()[4] for line in capsys.readouterr().err.splitlines()] == ["6", "12"]
    assert sorted(folder.name for folder in tmp_path.iterdir()) == ["step-12", "step-16"]


def test_a_checkpoint_loads_with_pytorch_alone(tmp_path):
    weights = fit_steps(tmp_path, 1)[0]
    model, optimizer, _ = build()
    states = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(states, checkpoint_id=tmp_path / "step-4")
    assert {name: value.tolist() for name, value in states["model"].items()} == weights
    assert states["optimizer"]["state"]["0.weight"]["step"] == 2


def test_a_duration_saves_no_sooner_than_it_has_passed(tmp_path):
    for every, folder in ((timedelta(hours=1), tmp_path / "rarely"), ("0.02 s", tmp_path / "often")):
        for _ in Progress(save_every=every, directory=folder).steps(10):
            time.sleep(0.01)
    assert [folder.name for folder in (tmp_path / "rarely").iterdir()] == ["step-10"]
    assert len(list((tmp_path / "often").iterdir())) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"save_every": 0.5}, "give a number of steps, a duration such as"),
        ({"save_every": "100ms"}, "give a number of steps, a duration such as"),
        ({"snapshot_every": 0}, "snapshot_every=0"),
        ({"best_loss": 1.0}, r"Progress\(best_loss=...\): a float has no state_dict"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Progress(**arguments)


def test_an_object_that_the_checkpoint_lacks_is_named(tmp_path):
    list(Progress(save_every=1, directory=tmp_path).steps(2))
    with pytest.raises(ValueError, match=r"Progress\(notes=...\): the state to resume from has no such object"):
        Progress(notes=Notes(), directory=tmp_path)
