"""Which setting fits a job that waits for the link between its hosts."""

from __future__ import annotations

from typing import NamedTuple

_WORTHWHILE_GAIN = 1.15


class _Setting(NamedTuple):
    flag: str
    network: float  # what it leaves of the network's time
    compute: float  # the factor on the rest
    fits_up_to: float  # the network's time over the rest, without any setting


# The factors on computing were measured with `python -m benchmarks ddp-two-hosts`.
# The more a setting changes the arithmetic, the slower the link must be for it.
_FP16 = _Setting("--compress fp16", 0.5, 1.05, 1)
_SETTINGS = (
    _FP16,
    _Setting("--compress powersgd", 0.05, 1.45, 4),
    _Setting("--sync-every 20", 0.05, 1.1, float("inf")),
)


class Suggestion(NamedTuple):
    flag: str
    gain: float  # times as many steps a second


def suggest(compute_s: float, network_s: float, in_use: str = "") -> Suggestion | None:
    """From the seconds of one step. `compute_s` is all of it but the wait for the network.

    `in_use` is the job's `Settings.flag`.
    """
    if network_s <= 0 or in_use not in ("", _FP16.flag):
        return None
    uncompressed_s = network_s / _FP16.network if in_use else network_s
    setting = next((one for one in _SETTINGS if uncompressed_s <= one.fits_up_to * compute_s), _SETTINGS[-1])
    gain = (compute_s + network_s) / (compute_s * setting.compute + uncompressed_s * setting.network)
    return Suggestion(setting.flag, gain) if gain >= _WORTHWHILE_GAIN else None
