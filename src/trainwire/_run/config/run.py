"""What users configure about a run: its storage, checkpoints, faults and network."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from trainwire._run.config.checks import (
    check_choice,
    check_count,
    check_folder_name,
    check_seconds,
    check_type,
    is_rays,
    own_config,
    spell,
)
from trainwire._run.config.hosts import parse_hosts

if TYPE_CHECKING:
    from trainwire._net.report import NetworkSettings

# Each with its host provider, which is imported only once it is chosen.
ENGINES = {
    "local": "trainwire._hosts.local:LocalProvider",
    "ray": "trainwire._hosts.ray.provider:RayProvider",
    "slurm": "trainwire._hosts.slurm:SlurmProvider",
    "ssh": "trainwire._hosts.ssh:SshProvider",
}
_LONGEST_SAVE_S = 3600.0  # far more than a platform allows by default, so its SIGKILL comes first
RENDEZVOUS_TIMEOUT_S = 1800.0  # torchrun waits 900 s, and a host that finds no store there tries once more


@dataclass
class CheckpointConfig:
    """Which checkpoints are kept. The latest is always among them.

    Attributes:
        num_to_keep: How many to keep: the newest or, given a score, the best. By default all are kept.
        checkpoint_score_attribute: The metric that ranks them. `val/loss` reaches into a nested dict. Until some
            checkpoint has this metric, all are kept.
        checkpoint_score_order: Whether the highest score is the best, or the lowest.
    """

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: Literal["max", "min"] = "max"

    def __post_init__(self) -> None:
        if self.num_to_keep is not None:
            self.num_to_keep = check_count("CheckpointConfig(num_to_keep={!r})", self.num_to_keep, 1)
        check_type("CheckpointConfig(checkpoint_score_attribute)", self.checkpoint_score_attribute, str)
        check_choice("CheckpointConfig(checkpoint_score_order={!r})", self.checkpoint_score_order, ("max", "min"))


@dataclass
class FailureConfig:
    """What a run does when something fails or hangs.

    Attributes:
        max_failures: How often the workers are restarted after a failure. -1 means no limit.
        max_preemption_failures: The same for pre-emptions, which are counted apart.
        preemption_grace_s: How long workers may run on past a pre-emption's deadline.
        hang_warning_s: How long a job may make no progress before that is reported.
        hang_timeout_s: How long it may make none before it counts as failed. Without this, a job is ended only when it
            provably cannot go on.
        outage_timeout_s: How long to wait for a host, network or run directory that has stopped answering, and that
            nothing can replace.
        shutdown_timeout_s: How long workers may take to save and end after a signal or a pre-emption. The default is an
            hour, so that only the platform cuts a save short. A script's workers also get this long after one has
            failed, and there the default is 30 s.
        signals_to_handle: The names of further signals that end the run as SIGTERM does, such as `["SIGUSR1"]`.
    """

    max_failures: int = 0
    _: KW_ONLY
    max_preemption_failures: int = -1
    preemption_grace_s: float = 0.0
    hang_warning_s: float = 30.0
    hang_timeout_s: float | None = None
    outage_timeout_s: float = 600.0
    shutdown_timeout_s: float | None = None
    signals_to_handle: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("max_failures", "max_preemption_failures"):
            setattr(self, name, check_count(f"FailureConfig({name}={{!r}})", getattr(self, name), -1))
        check_seconds("FailureConfig(hang_warning_s={!r})", self.hang_warning_s)
        check_seconds("FailureConfig(outage_timeout_s={!r})", self.outage_timeout_s)
        if self.preemption_grace_s != 0:
            check_seconds("FailureConfig(preemption_grace_s={!r})", self.preemption_grace_s)
        if self.hang_timeout_s is not None:
            check_seconds("FailureConfig(hang_timeout_s={!r})", self.hang_timeout_s)
        if self.shutdown_timeout_s not in (None, 0):
            check_seconds("FailureConfig(shutdown_timeout_s={!r})", self.shutdown_timeout_s)
        check_type("FailureConfig(signals_to_handle)", self.signals_to_handle, Sequence)
        names = self.signals_to_handle or ()
        self.signals_to_handle = tuple(names.replace(",", " ").split() if isinstance(names, str) else names)
        for name in self.signals_to_handle:
            if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
                setting = spell("signals_to_handle", owner="FailureConfig")
                raise ValueError(f"{setting}: {name!r} is not a signal that can be handled, such as SIGUSR1.")

    @property
    def _save_limit_s(self) -> float:
        return _LONGEST_SAVE_S if self.shutdown_timeout_s is None else self.shutdown_timeout_s


@dataclass
class RunConfig:
    """Where a run is stored, and on what it runs. Its run directory is `storage_path/name`.

    Attributes:
        name: The run's name. A run resumes from the checkpoints of an earlier one of the same name. The default is
            made from the time.
        storage_path: A folder, or a URI such as `s3://bucket/runs`. The default is `~/trainwire_results`. Only the
            process that calls `fit()` needs to reach it.
        storage_filesystem: A pyarrow file system in which `storage_path` lies.
        failure_config: Restarts and time limits.
        checkpoint_config: Which checkpoints are kept.
        callbacks: Instances of `UserCallback`.
        worker_runtime_env: Ray's `runtime_env` for the workers. Its `env_vars` apply on every engine. Over SSH,
            `py_executable` names the hosts' Python, and `uv` or `pip` their requirements, as a file or a list.
        engine: Where the hosts come from. The default is `ssh` if there are `hosts`, else a Ray cluster that
            `ray.init()` would find, else the Slurm allocation, else local processes.
        network: Limits on the interfaces and ports that the job uses.
        hosts: The hosts to log in to over SSH, as in `"gpu1,gpu2"` or `"gpu[1-8]"`.
        check_hosts: Tests every device and the all-reduce between the hosts before PyTorch workers start there. A host
            that fails or is slow is set aside, if the job can go on without it.
    """

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    storage_filesystem: Any = None
    failure_config: FailureConfig = None  # type: ignore[assignment]
    checkpoint_config: CheckpointConfig = None  # type: ignore[assignment]
    callbacks: Sequence[Any] = None  # type: ignore[assignment]
    worker_runtime_env: Mapping[str, Any] = None  # type: ignore[assignment]
    _: KW_ONLY
    engine: Literal["local", "ray", "slurm", "ssh"] | None = None
    network: NetworkConfig | None = None
    hosts: str | Sequence[str] | None = None
    check_hosts: bool = False

    def __post_init__(self) -> None:
        """Fills in what was left None, as Ray's does."""
        check_type("RunConfig(name)", self.name, str)
        if self.name:
            check_folder_name("RunConfig(name={!r})", self.name)
        if not isinstance(self.storage_path, os.PathLike):
            check_type("RunConfig(storage_path)", self.storage_path, str)
        if self.storage_filesystem is not None and not self.storage_path:
            raise ValueError("RunConfig(storage_filesystem) needs a storage_path in that file system.")
        self.failure_config = own_config("RunConfig(failure_config)", self.failure_config, FailureConfig)
        self.checkpoint_config = own_config("RunConfig(checkpoint_config)", self.checkpoint_config, CheckpointConfig)
        check_type("RunConfig(callbacks)", self.callbacks, Sequence)
        self.callbacks = list(self.callbacks or ())
        for callback in self.callbacks:
            # By name, so that Ray's class passes too.
            if "UserCallback" not in (base.__name__ for base in type(callback).__mro__):
                raise TypeError(f"RunConfig(callbacks): {callback!r} is not an instance of a UserCallback.")
        check_type("RunConfig(worker_runtime_env)", self.worker_runtime_env, Mapping)
        self.worker_runtime_env = dict(self.worker_runtime_env or {})
        variables = self.worker_runtime_env.get("env_vars") or {}
        if not isinstance(variables, Mapping) or not all(
            isinstance(t, str) for pair in variables.items() for t in pair
        ):
            raise TypeError("RunConfig(worker_runtime_env): env_vars must map strings to strings.")
        if self.engine is not None:
            check_choice("RunConfig(engine={!r})", self.engine, ENGINES)
        check_type("RunConfig(network)", self.network, NetworkConfig)
        check_type("RunConfig(check_hosts)", self.check_hosts, bool)
        if self.hosts is not None:
            parse_hosts(self.hosts, spell("hosts", owner="RunConfig"))


@dataclass(kw_only=True)
class NetworkConfig:
    """Limits on how the hosts reach each other. Without any, trainwire takes the fastest network that works.

    Attributes:
        use: Use only these interfaces, patterns such as `ib*`, addresses or subnets.
        avoid: Never use these.
        ports: A range in which all of the job's listeners lie, as `"20000-20999"`, a pair or a `range`. It lets the
            job through a firewall that opens those ports, or NAT that forwards them.
        outside_address: The addresses that lead to the hosts through NAT, where their peers cannot see them.
        tunnel: Lets hosts that are reached over SSH, and cannot connect directly, train through logins to each other.
    """

    use: Sequence[str] = ()
    avoid: Sequence[str] = ()
    ports: str | tuple[int, int] | range | None = None
    outside_address: Sequence[str] = ()
    tunnel: bool = False

    def __post_init__(self) -> None:
        from trainwire._net.settings import parse_outside, parse_ports, parse_rules

        if not isinstance(self.tunnel, bool):
            raise TypeError(f"NetworkConfig(tunnel) must be True or False, not {self.tunnel!r}.")
        self.use = parse_rules(self.use, "NetworkConfig(use)")
        self.avoid = parse_rules(self.avoid, "NetworkConfig(avoid)")
        self.ports = parse_ports(self.ports, "NetworkConfig(ports)")
        self.outside_address = parse_outside(self.outside_address, "NetworkConfig(outside_address)")

    def _check_tunnel(self, is_over_ssh: bool, instead: str = "another launcher") -> None:
        if self.tunnel and not is_over_ssh:
            raise ValueError(
                f"{spell('tunnel', True, 'NetworkConfig')} needs hosts that are reached over SSH, given with "
                f"{spell('hosts', owner='RunConfig')}. It cannot go with {instead}."
            )

    def _settings(self, is_over_ssh: bool = False) -> NetworkSettings:
        from trainwire._net.report import NetworkSettings
        from trainwire._net.settings import parse_ports

        self._check_tunnel(is_over_ssh)
        ports = parse_ports(self.ports, "NetworkConfig(ports)")
        return NetworkSettings(tuple(self.use), tuple(self.avoid), ports=ports, outside=tuple(self.outside_address))


class ValidationFn(Protocol):
    """A function that takes a `Checkpoint` and the task's `fn_kwargs`, and returns a dict of metrics."""

    def __call__(self, checkpoint: Any, /, *args: Any, **kwargs: Any) -> Mapping[str, Any]:
        """Scores one checkpoint."""


@dataclass
class ValidationTaskConfig:
    """The settings of one validation, for `report(validation=...)`, or the defaults for all of them.

    Attributes:
        fn_kwargs: Further arguments for the function. In `report()` they must be plain JSON.
        timeout_s: After this many seconds the validation is ended, and the checkpoint stays without its metrics.
    """

    fn_kwargs: Mapping[str, Any] | None = None
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        check_type("ValidationTaskConfig(fn_kwargs)", self.fn_kwargs, Mapping)
        self.fn_kwargs = dict(self.fn_kwargs or {})
        if self.timeout_s is not None:
            check_seconds("ValidationTaskConfig(timeout_s={!r})", self.timeout_s)


@dataclass
class ValidationConfig:
    """A trainer's `validation_config`: how to score the checkpoints that are reported with `validation=True`.

    They are scored one at a time while the training goes on, each in a new process on the driver's machine.

    Attributes:
        fn: Takes the checkpoint, and returns metrics, which are added to those that were reported with it.
        task_config: The defaults for each validation.
        ray_remote_kwargs: Options for `ray.remote`, such as `{"num_gpus": 1}`. With any, a run on Ray validates in
            a Ray task instead.
    """

    fn: ValidationFn
    task_config: ValidationTaskConfig = None  # type: ignore[assignment]
    ray_remote_kwargs: Mapping[str, Any] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"ValidationConfig(fn) must be a function, not {type(self.fn).__name__}.")
        self.task_config = own_config("ValidationConfig(task_config)", self.task_config, ValidationTaskConfig)
        check_type("ValidationConfig(ray_remote_kwargs)", self.ray_remote_kwargs, Mapping)
        self.ray_remote_kwargs = dict(self.ray_remote_kwargs or {})


def own_validation_config(value: Any) -> ValidationConfig | None:
    """Takes Ray's class too."""
    if is_rays(value, "ValidationConfig"):
        return ValidationConfig(value.fn, value.task_config, value.ray_remote_kwargs)
    return None if value is None else own_config("validation_config", value, ValidationConfig)


def encode_task(validation: Any) -> str:
    """The argument of `report()` as JSON, which is how it travels and is stored. Empty: no validation."""
    if not validation:
        return ""
    task = own_config("report(validation)", None if validation is True else validation, ValidationTaskConfig)
    try:
        return json.dumps(vars(task))
    except (TypeError, ValueError) as error:
        raise TypeError(f"report(validation): fn_kwargs must be plain JSON: {error}.") from None


def decode_task(text: str, defaults: ValidationTaskConfig) -> ValidationTaskConfig:
    own = ValidationTaskConfig(**json.loads(text))
    return ValidationTaskConfig(
        {**(defaults.fn_kwargs or {}), **(own.fn_kwargs or {})}, own.timeout_s or defaults.timeout_s
    )
