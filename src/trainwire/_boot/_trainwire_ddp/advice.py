"""Which setting fits a job that waits for the link between its hosts."""

from __future__ import annotations

from typing import NamedTuple

_WORTHWHILE_GAIN = 1.2
_MOST_OF_THE_GAIN = 0.75

# The mildest change to the arithmetic comes first: the flag, the share of the network's time that is left, and the
# factor on the time spent computing.
_SETTINGS = (
    ("--compress fp16", 0.5, 1.05),
    ("--compress powersgd", 0.05, 1.25),
    ("--sync-every 50", 0.02, 1.0),
)


class Suggestion(NamedTuple):
    flag: str
    gain: float  # times as many steps a second


def suggest(compute_s: float, network_s: float, in_use: str = "") -> Suggestion | None:
    """The mildest setting that gets most of what there is to gain, from the seconds of one step.

    `compute_s` is all of the step but the wait for the network. `in_use` is the job's `Settings.flag`.
    """
    if network_s <= 0 or in_use not in ("", _SETTINGS[0][0]):
        return None
    uncompressed_s = network_s / _SETTINGS[0][1] if in_use else network_s
    options = [
        Suggestion(flag, (compute_s + network_s) / (compute_s * work + uncompressed_s * share))
        for flag, share, work in _SETTINGS
    ]
    enough = max(_WORTHWHILE_GAIN, _MOST_OF_THE_GAIN * max(option.gain for option in options))
    return next((option for option in options if option.gain >= enough), None)
