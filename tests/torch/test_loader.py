import copy
from collections import UserDict, namedtuple

import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from trainwire.torch._loader import DeviceLoader

DATA = list(range(20))
Pair = namedtuple("Pair", ["image", "caption"])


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
