import itertools
import pickle
import random
import warnings
from types import SimpleNamespace

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from trainwire.torch import _sharding, prepare_data_loader
from trainwire.torch._sharding import shard

DATA = list(range(20))
TRAINING = list(range(4, 16))


@pytest.fixture(autouse=True)
def new_process():
    _sharding._next_epochs.clear()


def batches(loader):
    return [batch.tolist() for batch in loader]


def items(*loaders):
    return [item for loader in loaders for batch in batches(loader) for item in batch]


def shares(make, ranks=2):
    return [shard(make(rank), rank, ranks) for rank in range(ranks)]


class Shuffled:
    """It has no length, and draws as it goes."""

    def __init__(self, pick, generator=None):
        self.pick, self.generator = pick, generator

    def __iter__(self):
        left = list(TRAINING)
        while left:
            yield left.pop(int(self.pick(self.generator, len(left))))


class ByEpoch:
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(TRAINING, len(TRAINING)))


SAMPLERS = {
    "subset": lambda seed: SubsetRandomSampler(TRAINING),
    "subset, own generator": lambda seed: SubsetRandomSampler(TRAINING, torch.Generator().manual_seed(seed)),
    "weighted": lambda seed: WeightedRandomSampler([item in TRAINING for item in DATA], 12, replacement=False),
    "random": lambda seed: Shuffled(lambda _, size: random.randrange(size)),
    "numpy": lambda seed: Shuffled(lambda _, size: numpy.random.randint(size)),
    "Random": lambda seed: Shuffled(lambda own, size: own.randrange(size), random.Random(seed)),
    "RandomState": lambda seed: Shuffled(lambda own, size: own.randint(size), numpy.random.RandomState(seed)),
    "Generator": lambda seed: Shuffled(lambda own, size: own.integers(size), numpy.random.default_rng(seed)),
    "by epoch": lambda seed: ByEpoch(),
}


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("as_batches", [False, True], ids=["sampler", "batch_sampler"])
@pytest.mark.parametrize("seeds", [(7, 7, 7), (1, 2, 3)], ids=["seeded alike", "seeded apart"])
def test_ranks_read_each_of_the_samplers_items_once_in_a_new_order_each_epoch(kind, as_batches, seeds):
    def make(rank):
        sampler = SAMPLERS[kind](seeds[rank])
        if as_batches:
            return DataLoader(DATA, batch_sampler=BatchSampler(sampler, 2, False))
        return DataLoader(DATA, batch_size=2, sampler=sampler)

    def read(loader, seed):
        for seed_with in (torch.manual_seed, random.seed, numpy.random.seed):
            seed_with(seed)
        return items(loader)

    loaders = shares(make, 3)
    epochs = [sum(map(read, loaders, seeds), []) for _ in range(3)]  # noqa: RUF017
    assert [sorted(epoch) for epoch in epochs] == [TRAINING] * 3
    assert len(set(map(tuple, epochs))) == 3
    for loader in loaders:
        loader.sampler.set_epoch(1)
    assert items(*loaders) == epochs[1]


@given(st.integers(0, 600), st.integers(2, 7), st.integers(1, 9), st.booleans())
def test_every_rank_has_as_many_batches_as_its_loader_says(size, ranks, batch_size, drop_last):
    loaders = shares(lambda _: DataLoader(range(999), batch_size, sampler=range(size), drop_last=drop_last), ranks)
    drawn = [list(loader.batch_sampler) for loader in loaders]
    assert len({tuple(map(len, share)) for share in drawn}) == 1
    assert len(drawn[0]) == len(loaders[0])
    read = [item for share in drawn for batch in share for item in batch]
    assert len(read) - len(set(read)) < ranks
    assert drop_last or set(read) == set(range(size))


def test_weights_decide_how_often_an_item_is_read():
    read = items(*shares(lambda _: DataLoader(range(3), 50, sampler=WeightedRandomSampler([0, 1, 9], 1000))))
    assert (len(read), read.count(0), read.count(2)) == (1000, 0, pytest.approx(900, abs=40))


def test_a_random_sampler_keeps_its_number_of_samples():
    assert len(set(items(*shares(lambda _: DataLoader(DATA, sampler=RandomSampler(DATA, num_samples=6)))))) == 6


def test_items_that_a_sampler_put_in_one_batch_stay_together():
    first, second = shares(lambda _: DataLoader(DATA, 3, sampler=[1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4]))
    assert (batches(first), batches(second)) == ([[1] * 3, [3] * 3], [[2] * 3, [4] * 3])


def test_a_batch_samplers_batches_stay_whole_even_if_it_reuses_its_list():
    class Growing:
        def __iter__(self):
            batch = []
            for item in range(3):
                batch.append(item)
                yield batch

    first, second = shares(lambda _: DataLoader(DATA, batch_sampler=Growing()))
    assert (batches(first), batches(second)) == ([[0], [0, 1, 2]], [[0, 1], [0]])


def test_a_sampler_may_never_end():
    loader = shard(DataLoader(DATA, 2, sampler=itertools.cycle(range(8))), 1, 2)
    assert batches(itertools.islice(loader, 300)) == [[2, 3], [6, 7]] * 150
    with pytest.raises(TypeError):
        len(loader)


def test_drawing_leaves_the_ranks_own_random_numbers_alone():
    def next_numbers(sampler):
        torch.manual_seed(5), random.seed(5), numpy.random.seed(5)
        list(sampler)
        return torch.rand(1).item(), random.random(), numpy.random.rand()

    assert next_numbers(shard(DataLoader(DATA, sampler=SubsetRandomSampler(DATA)), 0, 2).sampler) == next_numbers([])


def test_the_script_may_go_on_using_its_own_sampler():
    own = ByEpoch()
    loader = shard(DataLoader(DATA, 6, sampler=own), 0, 2)
    for epoch in (5, 9):
        own.set_epoch(epoch)
        assert items(loader) == random.Random(epoch).sample(TRAINING, 12)[:6]

    loader = shard(DataLoader(DATA, sampler=SubsetRandomSampler(DATA)), 0, 2)
    loader.sampler.indices = [3, 3]
    assert (items(loader), loader.sampler.indices) == ([3], [3, 3])
    assert list(pickle.loads(pickle.dumps(loader.sampler))) == [3]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_shuffled_loader_goes_through_a_distributed_samplers_epochs_by_itself(workers):
    loader, reference = shard(DataLoader(DATA, 4, shuffle=True, **workers), 1, 2), DistributedSampler(DATA, 2, 1)
    for epoch in (0, 1, 7, 8):
        if epoch == 7:
            loader.sampler.set_epoch(epoch)
        reference.set_epoch(epoch)
        assert items(loader) == list(reference)


def test_a_pass_that_is_left_early_counts_as_an_epoch():
    loader = shard(DataLoader(DATA, 8, shuffle=True), 0, 2)
    assert next(iter(loader)).tolist() != next(iter(loader)).tolist()


def test_a_loader_that_is_made_anew_in_each_epoch_has_a_new_order_too():
    first, second = (items(*shares(lambda _: DataLoader(DATA, 4, shuffle=True))) for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == DATA


def test_a_loader_that_is_sharded_already_is_not_sharded_again():
    class OfALibrary:
        def __init__(self):
            self._rank, self._world_size = 0, 2

        def __iter__(self):
            return iter(DATA[::2])

    for loader in (
        DataLoader(DATA, sampler=DistributedSampler(DATA, 2, 0)),
        DataLoader(DATA, batch_sampler=BatchSampler(DistributedSampler(DATA, 2, 0), 2, False)),
        DataLoader(DATA, sampler=OfALibrary()),
        SimpleNamespace(sampler=DistributedSampler(DATA, 2, 0)),
        shard(DataLoader(DATA, batch_sampler=[[0], [1]]), 0, 2),
    ):
        assert shard(loader, 0, 2) is loader


def test_the_scripts_own_distributed_sampler_reshuffles_and_still_obeys_set_epoch():
    own = DistributedSampler(DATA, 2, 0, seed=3)
    expected = list(own)
    loader = shard(DataLoader(DATA, sampler=own), 0, 2)
    assert items(loader) == expected != items(loader)
    own.set_epoch(0)
    assert items(loader) == expected


def test_the_loaders_settings_and_class_are_kept_and_the_original_is_unchanged():
    class Negating(DataLoader):
        def __iter__(self):
            return (-batch for batch in super().__iter__())

    settings = {"batch_size": 3, "num_workers": 1, "prefetch_factor": 7, "persistent_workers": True, "drop_last": True}
    original = Negating(DATA, **settings)
    loader = shard(original, 0, 2)
    assert {name: getattr(loader, name) for name in settings} == settings
    assert (items(loader), len(original)) == ([-item for item in DATA[:18:2]], 6)


def test_a_loader_that_reads_through_an_iterator_of_its_own_is_replaced_with_a_warning():
    class Started(DataLoader):
        def __init__(self):
            super().__init__(DATA, 5)
            self.iterator = super().__iter__()

        def __iter__(self):
            return self.iterator

    with pytest.warns(UserWarning, match="replaces the Started"):
        assert items(shard(Started(), 0, 2)) == DATA[::2]


def test_what_is_no_loader_cannot_be_sharded():
    with pytest.raises(TypeError, match=r"not a list.*add_dist_sampler=False"):
        shard(DATA, 0, 2)


def test_workers_keep_off_held_out_samples_and_refuse_splits_that_differ(fit):
    def train():
        rank = torch.distributed.get_rank()
        torch.manual_seed(rank)

        def read(sampler):
            loader = prepare_data_loader(DataLoader(range(12), batch_size=2, sampler=sampler))
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    return [int(item) for batch in loader for item in batch], [str(each.message) for each in caught]
                except ValueError as error:
                    return [], [f"refused: {error}"]

        if rank == 1:  # alone, so it must wait for nobody
            read([8, 9])
        seen = [None, None]
        samplers = [SubsetRandomSampler(range(8)), SubsetRandomSampler(range(rank, 12, 2))]
        own = [read(sampler) for sampler in (*samplers, WeightedRandomSampler([rank, 1 - rank], 4))]
        torch.distributed.all_gather_object(seen, own)
        return seen

    (first, first_by_hand, first_drawn), (second, second_by_hand, second_drawn) = fit(train).return_value
    assert sorted(first[0] + second[0]) == list(range(8))
    assert first[1] == second[1] == []
    (refusal,) = first_by_hand[1] + second_by_hand[1]
    assert refusal.startswith("refused") and "add_dist_sampler=False" in refusal
    (warning,) = first_drawn[1] + second_drawn[1]
    assert not warning.startswith("refused")
