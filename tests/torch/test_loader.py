from collections import namedtuple

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, WeightedRandomSampler

from trainwire.torch._loader import DeviceLoader, shard

DATA = list(range(20))
Pair = namedtuple("Pair", ["image", "caption"])


def items(loader):
    return [int(item) for batch in loader for item in batch]


def test_shards_cover_the_data_once_and_reshuffle_by_epoch():
    loaders = [shard(DataLoader(DATA, batch_size=4, shuffle=True), rank, 2) for rank in (0, 1)]
    before = items(loaders[0])
    assert sorted(before + items(loaders[1])) == DATA
    loaders[0].sampler.set_epoch(1)
    assert items(loaders[0]) != before


def test_the_loaders_settings_are_kept():
    settings = {"batch_size": 3, "num_workers": 1, "prefetch_factor": 7, "persistent_workers": True, "drop_last": True}
    loader = shard(DataLoader(DATA, **settings), 0, 2)
    assert {name: getattr(loader, name) for name in settings} == settings


def test_a_loader_that_is_sharded_already_is_left_alone():
    loader = DataLoader(DATA, sampler=DistributedSampler(DATA, 2, 0))
    assert shard(loader, 0, 2) is loader


def test_a_custom_sampler_is_never_replaced_silently():
    with pytest.warns(UserWarning, match="WeightedRandomSampler"):
        shard(DataLoader(DATA, sampler=WeightedRandomSampler([1] * 20, 20)), 0, 2)
    with pytest.raises(ValueError, match="batch_sampler"):
        shard(DataLoader(DATA, batch_sampler=BatchSampler(DATA, 2, False)), 0, 2)


def test_nested_batches_move_and_keep_their_shape():
    loader = DeviceLoader(
        DataLoader([{"pair": Pair(torch.ones(2), "text")}] * 4, batch_size=2), torch.device("meta"), True
    )
    assert (len(loader), loader.batch_size) == (2, 2)
    assert [(batch["pair"].image.device.type, *batch["pair"].caption) for batch in loader] == [
        ("meta", "text", "text")
    ] * 2
