"""What the user asked for, and the variables that carry it to the workers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

FAST_VARIABLE = "TRAINWIRE_FAST_DDP"
COMPRESS_VARIABLE = "TRAINWIRE_COMPRESS"
SYNC_VARIABLE = "TRAINWIRE_SYNC_EVERY"
SHARD_VARIABLE = "TRAINWIRE_SHARD_WITHIN_HOST"
VARIABLES = (FAST_VARIABLE, COMPRESS_VARIABLE, SYNC_VARIABLE, SHARD_VARIABLE)
COMPRESSIONS = ("none", "fp16", "powersgd")
_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_WORTHWHILE_GAIN = 1.15


@dataclass(frozen=True)
class DdpSettings:
    shares_memory: bool = False
    compress: str = "none"
    sync_every: int = 1
    shards_within_host: bool = False

    def __post_init__(self) -> None:
        if self.compress != "none" and self.sync_every > 1:
            raise ValueError("--compress and --sync-every cannot be combined: choose one.")
        if self.flag and self.shards_within_host:
            raise ValueError(
                f"{self.flag} cannot be combined with --shard-within-host: it works through DDP's communication "
                "hook, which FSDP does not call. To send fewer bytes, accumulate gradients, or give fully_shard a "
                "MixedPrecisionPolicy with reduce_dtype=torch.bfloat16."
            )

    @property
    def flag(self) -> str:
        """The setting that changes the arithmetic, as it is typed, or nothing."""
        if self.sync_every > 1:
            return f"--sync-every {self.sync_every}"
        return "" if self.compress == "none" else f"--compress {self.compress}"

    @property
    def is_on(self) -> bool:
        return self.shares_memory or bool(self.flag)


def from_environment(environ: Mapping[str, str], is_on_by_default: bool = False) -> DdpSettings:
    fast, compress, every, shard = (environ.get(name, "").strip().lower() for name in VARIABLES)
    for name, switch in ((FAST_VARIABLE, fast), (SHARD_VARIABLE, shard)):
        if switch and switch not in _SWITCH:
            raise ValueError(f"{name} is {switch!r}, but must be 0 or 1.")
    if compress and compress not in COMPRESSIONS:
        raise ValueError(f"{COMPRESS_VARIABLE} is {compress!r}, but must be one of {', '.join(COMPRESSIONS)}.")
    if every and not (every.isdecimal() and int(every) >= 1):
        raise ValueError(f"{SYNC_VARIABLE} is {every!r}, but must be a whole number of steps, from 1.")
    asked = DdpSettings(False, compress or "none", int(every or 1))
    shares_memory = _SWITCH[fast] if fast else is_on_by_default or bool(asked.flag)
    return DdpSettings(shares_memory, asked.compress, asked.sync_every, _SWITCH.get(shard, False))


def variables_for_workers(environ: Mapping[str, str]) -> dict[str, str]:
    from_environment(environ)  # refuses a malformed one
    return {name: environ[name] for name in VARIABLES if environ.get(name)}


def as_variables(is_fast: bool | None, compress: str | None, sync_every: int | None) -> dict[str, str]:
    """For what was given in a command or a call. Either way to send fewer bytes replaces the environment's."""
    variables = {} if is_fast is None else {FAST_VARIABLE: str(int(is_fast))}
    if compress is not None or sync_every is not None:
        variables[COMPRESS_VARIABLE] = "none" if compress is None else str(compress)
        variables[SYNC_VARIABLE] = "1" if sync_every is None else str(sync_every)
    return variables


# Which setting fits a job that waits for the link between its hosts.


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

    `in_use` is the job's `DdpSettings.flag`.
    """
    if network_s <= 0 or in_use not in ("", _FP16.flag):
        return None
    uncompressed_s = network_s / _FP16.network if in_use else network_s
    setting = next((one for one in _SETTINGS if uncompressed_s <= one.fits_up_to * compute_s), _SETTINGS[-1])
    gain = (compute_s + network_s) / (compute_s * setting.compute + uncompressed_s * setting.network)
    return Suggestion(setting.flag, gain) if gain >= _WORTHWHILE_GAIN else None
