"""Measured addresses for `ray.train.torch.TorchTrainer`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.train import torch as ray_torch

from trainwire._agent.worker.specs import inherited_variables
from trainwire._boot._trainwire_hooks import pin_frameworks
from trainwire._net.pin import Pin
from trainwire._net.ports import obey_rules
from trainwire._net.survey import REPLY_DEADLINE_S
from trainwire.ray._workers import MeasuredConfig, hold_port, measure


@dataclass
class TorchConfig(MeasuredConfig, ray_torch.TorchConfig):
    """Ray's `TorchConfig`, with addresses that were measured. It also takes `network`."""

    @property
    def backend_cls(self) -> Any:
        return _TorchBackend


class _TorchBackend(ray_torch.TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        has_gpus = worker_group.get_resources_per_worker().get("GPU", 0) > 0
        uses_nccl = "nccl" in backend_config.backend if backend_config.backend else has_gpus
        pins, verdict = measure(worker_group, "nccl" if uses_nccl else "gloo", backend_config)
        assert verdict.choice
        if verdict.choice.store.host != 0:
            raise verdict.error()  # Ray puts the store on rank 0, which not all can reach
        connect_error = verdict.connect_error()
        calls = [worker_group.execute_single_async(rank, _pin, pin, connect_error) for rank, pin in enumerate(pins)]
        ray.get(calls, timeout=REPLY_DEADLINE_S)
        super().on_start(_WithStoreAddress(worker_group, pins[0]), backend_config)


class _WithStoreAddress:
    """Ray's worker group, except that it answers Ray's question for rank 0's address with the measured one."""

    def __init__(self, group: Any, pin: Pin) -> None:
        self._group = group
        self._pin = pin

    def execute_single(self, rank: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__name__", "") == "get_address_and_port":
            return self._pin.ips[0], self._group.execute_single(rank, hold_port, self._pin.ports)
        return self._group.execute_single(rank, function, *args, **kwargs)

    def __len__(self) -> int:
        return len(self._group)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


def _pin(pin: Pin, connect_error: str) -> None:
    os.environ.update(inherited_variables(pin, os.environ.get("TF_CONFIG", ""), connect_error))
    obey_rules()
    pin_frameworks()
