"""How many workers there are, what each gets, and where they may go."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainwire._run.config.checks import check_choice, check_count, check_seconds, check_type, refuse_if, spell
from trainwire._run.config.hosts import parse_excluded

STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
MAX_WORKERS = 100_000
SMALLEST_AMOUNT = 1e-4  # Ray counts resources in these steps
_LABEL = r"[A-Za-z0-9][\w.-]*"
_CONDITION = re.compile(rf"|!?{_LABEL}|!?in\({_LABEL}(, ?{_LABEL})*\)")


@dataclass(kw_only=True)
class ScalingConfig:
    """How many workers train, what each is given, and where they go.

    Attributes:
        num_workers: The number of workers, up to 100,000. With `(least, most)` the run is elastic: it takes as many as
            fit.
        use_gpu: Whether each worker gets a GPU.
        resources_per_worker: What each worker reserves. The default is 1 `CPU`, plus 1 `GPU` with `use_gpu`. The other
            keys are `memory`, in bytes, and Ray's custom resources.
        placement_strategy: `PACK` uses as few hosts as possible, and `SPREAD` shares the workers out evenly.
            `STRICT_PACK` needs all workers on one host, and `STRICT_SPREAD` a host for each.
        accelerator_type: The kind of GPU, as Ray names it, such as `A100`.
        label_selector: The labels that a Ray node must have. A value is `a`, `!a`, `in(a,b)` or `!in(a,b)`. A list has
            one selector for each worker, in no particular order of ranks.
        trainer_resources: Resources that are reserved once, on any host, for no worker.
        elastic_resize_monitor_interval_s: How often, at most, an elastic run looks for room to grow.
        use_tpu: Not supported.
        topology: Not supported.
        exclude_head: Keeps workers off Ray's head node.
        workers_per_host: Puts exactly this many workers on each host that is used.
        placement_timeout_s: How long to wait for room. Unless it is set, a run waits 1800 s where room may come, and
            fails at once where the cluster is too small and shows no sign of growing.
        exclude_hosts: Hosts that get no workers, by name or address, as in `"gpu3"` or `"gpu[3-4],10.0.0.9"`.
    """

    num_workers: int | tuple[int, int] = 1
    use_gpu: bool = False
    resources_per_worker: dict[str, float] | None = None
    placement_strategy: str = "PACK"
    accelerator_type: str | None = None
    label_selector: dict[str, str] | list[dict[str, str]] | None = None
    trainer_resources: dict[str, float] | None = None
    elastic_resize_monitor_interval_s: float = 2.0
    use_tpu: bool = False
    topology: str | None = None
    exclude_head: bool = False
    workers_per_host: int | None = None
    placement_timeout_s: float | None = None
    exclude_hosts: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        refuse_if(self.use_tpu or self.topology, "ScalingConfig(use_tpu, topology)", "it does not run on TPUs.")
        self._check_size()
        for name in ("use_gpu", "exclude_head"):
            if getattr(self, name) not in (True, False):
                raise TypeError(f"ScalingConfig({name}={getattr(self, name)!r}): it must be True or False.")
        check_choice("ScalingConfig(placement_strategy={!r})", self.placement_strategy, STRATEGIES)
        check_type("ScalingConfig(accelerator_type)", self.accelerator_type, str)
        self._check_resources()
        self._check_selectors()
        parse_excluded(self.exclude_hosts, spell("exclude_hosts", owner="ScalingConfig"))
        if self.workers_per_host is not None:
            self._check_workers_per_host()
        if self.elastic_resize_monitor_interval_s != 0:
            check_seconds(
                "ScalingConfig(elastic_resize_monitor_interval_s={!r})", self.elastic_resize_monitor_interval_s
            )
        if self.placement_timeout_s is not None:
            check_seconds("ScalingConfig(placement_timeout_s={!r})", self.placement_timeout_s)

    @property
    def elasticity_enabled(self) -> bool:
        """Whether `num_workers` is a range."""
        return isinstance(self.num_workers, tuple)

    @property
    def min_workers(self) -> int:
        """The fewest workers that the run starts with."""
        return self.num_workers[0] if isinstance(self.num_workers, tuple) else self.num_workers

    @property
    def max_workers(self) -> int:
        """The most workers that the run uses."""
        return self.num_workers[1] if isinstance(self.num_workers, tuple) else self.num_workers

    @property
    def num_cpus_per_worker(self) -> float:
        """The CPUs that each worker reserves."""
        return resources_of(self).get("CPU", 0)

    @property
    def num_gpus_per_worker(self) -> float:
        """The GPUs that each worker reserves."""
        return resources_of(self).get("GPU", 0)

    @property
    def additional_resources_per_worker(self) -> dict[str, float]:
        """What each worker reserves beside CPUs and GPUs."""
        return {name: amount for name, amount in resources_of(self).items() if name not in ("CPU", "GPU")}

    @property
    def total_resources(self) -> dict[str, float]:
        """What the run reserves at its largest, with `trainer_resources`."""
        total = {name: amount * self.max_workers for name, amount in resources_of(self).items()}
        return total | {
            name: total.get(name, 0) + more for name, more in (self.trainer_resources or {}).items() if more
        }

    def _check_size(self) -> None:
        argument = f"ScalingConfig(num_workers={self.num_workers!r})"
        given: Any = self.num_workers
        is_range = isinstance(given, tuple | list) and len(given) == 2
        template = argument.replace("{", "{{").replace("}", "}}")
        least, most = (check_count(template, bound, 1) for bound in (given if is_range else (given, given)))
        if not least <= most <= MAX_WORKERS:
            raise ValueError(f"{argument}: it must be N or (least, most), and at most {MAX_WORKERS:,}.")
        self.num_workers = (least, most) if is_range else least

    def _check_resources(self) -> None:
        for field in ("resources_per_worker", "trainer_resources"):
            check_type(f"ScalingConfig({field})", getattr(self, field), Mapping)
            for name, amount in (getattr(self, field) or {}).items():
                _check_resource(f"ScalingConfig({field}={{{name!r}: {amount!r}}})", name, amount)
        gpus = (self.resources_per_worker or {}).get("GPU", self.use_gpu)
        if bool(gpus) != bool(self.use_gpu):
            raise ValueError(
                f"ScalingConfig(resources_per_worker={{'GPU': {gpus!r}}}) contradicts use_gpu={self.use_gpu}."
            )
        if not resources_of(self):
            raise ValueError("ScalingConfig(resources_per_worker): a worker must ask for something, such as CPU.")

    def _check_selectors(self) -> None:
        given = self.label_selector
        if isinstance(given, list) and len(given) != self.max_workers:
            raise ValueError(f"ScalingConfig(label_selector): a list needs {self.max_workers} entries, one a worker.")
        for selector in given if isinstance(given, list) else [given]:
            check_type("ScalingConfig(label_selector)", selector, Mapping)
            for key, condition in (selector or {}).items():
                if not (isinstance(key, str) and isinstance(condition, str) and _CONDITION.fullmatch(condition)):
                    raise ValueError(
                        f"ScalingConfig(label_selector={{{key!r}: {condition!r}}}): "
                        "write 'a', '!a', 'in(a,b)' or '!in(a,b)'."
                    )

    def _check_workers_per_host(self) -> None:
        each = self.workers_per_host = check_count("ScalingConfig(workers_per_host={!r})", self.workers_per_host, 1)
        argument = spell("workers_per_host", each, "ScalingConfig")
        if self.min_workers % each or self.max_workers % each:
            raise ValueError(f"{argument} does not divide {spell('num_workers', self.num_workers)}.")
        if each != {"STRICT_SPREAD": 1, "STRICT_PACK": self.max_workers}.get(self.placement_strategy, each):
            raise ValueError(f"{argument} contradicts {spell('placement_strategy', self.placement_strategy)}.")
        if isinstance(self.label_selector, list):
            raise ValueError(f"{argument} needs one label_selector for all workers, not a list.")


def _check_resource(argument: str, name: str, amount: float) -> None:
    if not isinstance(name, str) or not isinstance(amount, numbers.Real) or not 0 <= amount < math.inf:
        raise ValueError(f"{argument}: it must map a name to a number that is not negative.")
    if 0 < amount < SMALLEST_AMOUNT:
        raise ValueError(f"{argument}: the smallest amount is {SMALLEST_AMOUNT}.")
    for known in ("CPU", "GPU", "memory"):
        if name != known and name.lower() == known.lower():
            raise ValueError(f"{argument}: write {known!r}.")
    if name == "GPU" and amount > 1 and amount != int(amount):
        raise ValueError(f"{argument}: more than one GPU must be a whole number.")


def resources_of(scaling: ScalingConfig) -> dict[str, float]:
    """What one worker reserves."""
    resources = {"CPU": 1, "GPU": int(scaling.use_gpu), **(scaling.resources_per_worker or {})}
    if scaling.accelerator_type:
        resources.setdefault(f"accelerator_type:{scaling.accelerator_type}", 0.001)  # Ray's own convention
    return {name: float(amount) for name, amount in resources.items() if amount}
