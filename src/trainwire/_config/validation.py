"""How checkpoints are validated beside the training."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from trainwire._config.checks import check_seconds, check_type, is_rays, own_config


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
