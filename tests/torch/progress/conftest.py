import collections
import random

import numpy as np
import pytest
import torch

from trainwire.torch._progress import checkpoints


@pytest.fixture(autouse=True)
def _own_randomness():
    """Progress seeds this process's generators."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng():
        yield
    random.setstate(states[0])
    np.random.set_state(states[1])


@pytest.fixture(autouse=True)
def _each_progress_is_a_new_start(monkeypatch):
    """As if it were in a process of its own, which has not used its `directory` yet."""
    monkeypatch.setattr(checkpoints, "_directories", collections.deque(maxlen=0))
