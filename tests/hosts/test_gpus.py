import pytest

from trainwire._agent.resources import visible_gpus
from trainwire._hosts.gpus import number_devices, share_out


@pytest.mark.parametrize(
    ("workers", "each", "devices"),
    [
        (2, 1, [(0,), (1,)]),
        (2, 2, [(0, 1), (2, 3)]),
        (4, 1 / 3, [(0,), (0,), (0,), (1,)]),
        (3, 2, None),
        (5, 0.6, None),
    ],
)
def test_gpus_are_shared_out_and_numbered_from_zero(workers, each, devices):
    shares = share_out(["4", "5", "GPU-ab", "7"], workers, each)
    assert (shares and number_devices(shares)[1]) == devices


@pytest.mark.parametrize(("value", "gpus"), [("2, GPU-ab", ["2", "GPU-ab"]), ("", []), ("1,-1,2", ["1"])])
def test_cuda_visible_devices_is_respected(monkeypatch, value, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert visible_gpus() == gpus
