import random

import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def _own_randomness():
    """Progress seeds this process's generators."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng():
        yield
    random.setstate(states[0])
    np.random.set_state(states[1])
