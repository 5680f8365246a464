"""`trainwire.ray`. tests/engines runs it under today's Ray Train."""

from importlib.util import find_spec
from pathlib import Path

import pytest


def test_ray_still_asks_for_the_stores_address_in_the_way_that_is_answered():
    source = Path(find_spec("ray").origin).with_name("train").joinpath("torch", "config.py").read_text()
    assert "worker_group.execute_single(0,get_address_and_port)" in "".join(source.split())


@pytest.mark.slow
def test_the_first_version_of_ray_train_gets_the_measured_addresses_too(cluster):
    assert cluster.run("plug_in", RAY_TRAIN_V2_ENABLED="0") == {
        "totals": ["2.0", "2.0"],
        "refusal": "TorchConfig(network) must be a NetworkConfig, not str.",
    }
