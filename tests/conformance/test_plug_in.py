"""`trainwire.ray`."""

from importlib.util import find_spec
from pathlib import Path

import pytest


def test_ray_still_asks_for_the_stores_address_in_the_way_that_is_answered():
    source = Path(find_spec("ray").origin).with_name("train").joinpath("torch", "config.py").read_text()
    assert "worker_group.execute_single(0,get_address_and_port)" in "".join(source.split())


@pytest.mark.parametrize("is_v2", ["1", pytest.param("0", marks=pytest.mark.slow)], ids=["today's", "the first"])
def test_ray_trains_own_trainer_gets_the_measured_addresses(cluster, is_v2):
    assert cluster.run("plug_in", RAY_TRAIN_V2_ENABLED=is_v2) == {
        "totals": ["2.0", "2.0"],
        "refusal": "TorchConfig(network) must be a NetworkConfig, not str.",
    }
