"""Measured addresses for `ray.train.tensorflow.TensorflowTrainer`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import ray
from ray.train import tensorflow as ray_tensorflow

from trainwire._agent.worker.specs import inherited_variables
from trainwire._net.pin import Pin, tf_config
from trainwire._net.ports import obey_rules
from trainwire._net.report import endpoint
from trainwire._net.survey import REPLY_DEADLINE_S
from trainwire.ray._workers import MeasuredConfig, hold_port, measure


@dataclass
class TensorflowConfig(MeasuredConfig, ray_tensorflow.TensorflowConfig):
    """Ray's `TensorflowConfig`, with addresses that were measured. It also takes `network`."""

    @property
    def backend_cls(self) -> Any:
        return _TensorflowBackend


class _TensorflowBackend(ray_tensorflow.TensorflowConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: TensorflowConfig) -> None:
        pins, _ = measure(worker_group, "grpc", backend_config)
        super().on_start(worker_group, backend_config)  # for all that it sets beside TF_CONFIG
        held = [worker_group.execute_single_async(rank, hold_port, pin.ports) for rank, pin in enumerate(pins)]
        ports = ray.get(held, timeout=REPLY_DEADLINE_S)
        workers = [endpoint(pin.ips[0], port) for pin, port in zip(pins, ports, strict=True)]
        calls = [
            worker_group.execute_single_async(rank, _pin, pin, tf_config({"worker": workers}, "worker", rank))
            for rank, pin in enumerate(pins)
        ]
        ray.get(calls, timeout=REPLY_DEADLINE_S)


def _pin(pin: Pin, config: str) -> None:
    os.environ.update(inherited_variables(pin, config), TF_CONFIG=config)
    obey_rules()
