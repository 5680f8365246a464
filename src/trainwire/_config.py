"""What users configure. Every value is checked here, before anything starts."""

from __future__ import annotations

import difflib
import math
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
ENGINES = ("local", "ray")
MEETING_TIMEOUT_S = 900.0


@dataclass(kw_only=True)
class ScalingConfig:
    """How many workers train, and what each is given.

    `resources_per_worker` defaults to 1 CPU, plus 1 GPU with `use_gpu`. Its other keys are Ray's
    `memory` and custom resources.
    """

    num_workers: int = 1
    use_gpu: bool = False
    resources_per_worker: dict[str, float] | None = None
    placement_strategy: str = "PACK"

    def __post_init__(self) -> None:
        if isinstance(self.num_workers, bool) or not isinstance(self.num_workers, numbers.Integral):
            raise TypeError(f"ScalingConfig(num_workers={self.num_workers!r}): it must be a whole number.")
        self.num_workers = int(self.num_workers)
        if self.num_workers < 1:
            raise ValueError(f"ScalingConfig(num_workers={self.num_workers}): it must be at least 1.")
        if self.use_gpu not in (True, False):
            raise TypeError(f"ScalingConfig(use_gpu={self.use_gpu!r}): it must be True or False.")
        check_choice("ScalingConfig(placement_strategy={!r})", self.placement_strategy, STRATEGIES)
        check_type("ScalingConfig(resources_per_worker)", self.resources_per_worker, Mapping)
        for name, amount in (self.resources_per_worker or {}).items():
            self._check_resource(name, amount)
        if not resources_of(self):
            raise ValueError("ScalingConfig(resources_per_worker): a worker must ask for something, such as CPU.")

    def _check_resource(self, name: str, amount: float) -> None:
        argument = f"ScalingConfig(resources_per_worker={{{name!r}: {amount!r}}})"
        if not isinstance(name, str) or not isinstance(amount, numbers.Real) or not 0 <= amount < math.inf:
            raise ValueError(f"{argument}: it must map a name to a number that is not negative.")
        if name in ("cpu", "gpu"):
            raise ValueError(f"{argument}: write {name.upper()!r}.")
        if name == "GPU" and bool(amount) != bool(self.use_gpu):
            raise ValueError(f"{argument} contradicts use_gpu={self.use_gpu}.")
        if name == "GPU" and amount > 1 and amount != int(amount):
            raise ValueError(f"{argument}: more than one GPU must be a whole number.")


@dataclass(kw_only=True)
class NetworkConfig:
    """Confines traffic between hosts. Entries are interface names, patterns (`ib*`), addresses or subnets."""

    use: Sequence[str] = ()
    avoid: Sequence[str] = ()

    def __post_init__(self) -> None:
        from trainwire._net.settings import parse_rules

        self.use = parse_rules(self.use, "NetworkConfig(use)")
        self.avoid = parse_rules(self.avoid, "NetworkConfig(avoid)")


@dataclass
class RunConfig:
    """Where a run is stored, and on what it runs.

    The run directory is `storage_path/name`. Without `engine`, Ray is used if `ray.init()` was called
    or RAY_ADDRESS is set, and local processes otherwise.
    """

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    _: KW_ONLY
    engine: Literal["local", "ray"] | None = None
    network: NetworkConfig | None = None

    def __post_init__(self) -> None:
        check_type("RunConfig(name)", self.name, str)
        if self.name:
            check_folder_name("RunConfig(name={!r})", self.name)
        if not isinstance(self.storage_path, os.PathLike):
            check_type("RunConfig(storage_path)", self.storage_path, str)
        if self.engine is not None:
            check_choice("RunConfig(engine={!r})", self.engine, ENGINES)
        check_type("RunConfig(network)", self.network, NetworkConfig)


def resources_of(scaling: ScalingConfig) -> dict[str, float]:
    resources = {"CPU": 1, "GPU": int(scaling.use_gpu), **(scaling.resources_per_worker or {})}
    return {name: float(amount) for name, amount in resources.items() if amount}


def check_choice(argument: str, value: Any, choices: Collection[str]) -> None:
    if isinstance(value, str) and value in choices:
        return
    by_lower = {choice.lower(): choice for choice in choices}
    guess = "".join(
        f" Did you mean {by_lower[near]!r}?" for near in difflib.get_close_matches(str(value).lower(), by_lower, 1)
    )
    raise ValueError(f"{argument.format(value)}: it must be one of {', '.join(choices)}.{guess}")


def check_seconds(argument: str, value: Any) -> None:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{argument.format(value)}: it must be a positive number of seconds.")


def check_type(argument: str, value: Any, kind: type) -> None:
    """None always passes: it asks for the default."""
    if value is not None and not isinstance(value, kind):
        given = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        hint = " Import it from trainwire." if given.startswith("ray.") else ""
        raise TypeError(f"{argument} must be a {kind.__name__}, not {given}.{hint}")


def check_folder_name(argument: str, name: str) -> None:
    if not name or name.startswith(("/", ".")) or ".." in name.split("/") or "\0" in name:
        raise ValueError(
            f"{argument.format(name)}: it must be a relative folder name, with no leading dot and no '..'."
        )
