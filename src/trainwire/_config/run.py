"""Where a run is stored, what it keeps, and what it does about faults."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from trainwire._config.checks import (
    check_choice,
    check_count,
    check_folder_name,
    check_seconds,
    check_type,
    own_config,
)
from trainwire._config.flags import spell
from trainwire._config.hosts import parse_hosts
from trainwire._config.network import NetworkConfig

ENGINES = ("local", "ray", "slurm", "ssh")
_LONGEST_SAVE_S = 3600.0  # far more than a platform allows by default, so its SIGKILL comes first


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
