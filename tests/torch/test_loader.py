import copy
from collections import UserDict, namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler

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
    wrapper = SimpleNamespace(sampler=loader.sampler)
    assert shard(wrapper, 0, 2) is wrapper


def test_what_is_no_loader_cannot_be_sharded():
    with pytest.raises(TypeError, match=r"not a list.*add_dist_sampler=False"):
        shard(DATA, 0, 2)


def test_a_custom_sampler_is_never_replaced_silently():
    with pytest.warns(UserWarning, match="WeightedRandomSampler"):
        shard(DataLoader(DATA, sampler=WeightedRandomSampler([1] * 20, 20)), 0, 2)
    with pytest.warns(UserWarning, match="RandomSampler"):
        shard(DataLoader(DATA, sampler=RandomSampler(DATA, num_samples=5)), 0, 2)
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


def test_a_moved_batch_has_the_classes_that_it_has_on_a_cpu():
    batch = UserDict(words=pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False))
    (moved,) = DeviceLoader([batch], torch.device("meta"), False)
    assert type(moved) is UserDict
    assert [part.device.type for part in moved["words"]] == ["meta", "cpu", "meta", "meta"]
    assert batch["words"].data.device.type == "cpu"


def test_a_loader_for_a_device_keeps_its_own_methods_and_can_be_copied():
    class Resumable(DataLoader):
        def state_dict(self):
            return {"batch_size": self.batch_size}

    loader = DeviceLoader(Resumable(DATA, batch_size=4), torch.device("meta"), False)
    assert copy.copy(loader).state_dict() == {"batch_size": 4}
