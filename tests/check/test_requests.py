"""A leader that has proved no secret can ask for little."""

import msgspec
import pytest

from trainwire._net import messages
from trainwire._net.probe.prober import Prober

PIN = {"ips": ["127.0.0.1"], "variables": {}}
START = {"type": "StartCheck", "backend": "gloo", "gpus": [], "pin": PIN}


@pytest.mark.parametrize(
    "change",
    [
        {"gpus": [0] * 1000},
        {"pin": PIN | {"variables": {"LD_PRELOAD": "x"}}},
        {"pin": PIN | {"confinement": {"ips": ["not an address"], "ports": [2000, 2001]}}},
    ],
)
def test_a_check_that_asks_for_too_much_is_refused_as_it_is_read(change):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(START | change, messages.Request)


def test_a_host_whose_own_command_asked_for_no_check_runs_none():
    with pytest.raises(ConnectionError):
        Prober(b"").handle(msgspec.convert(START, messages.Request))
