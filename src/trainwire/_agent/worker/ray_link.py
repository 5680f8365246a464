"""Lets a training function use Ray.

A worker is a forked process, not a Ray worker, so it joins the cluster as a driver. That costs about a
second, so it is done only for code that shows a need.
"""

from __future__ import annotations

import functools
import json
import logging
import os
import pickle
from typing import Any

NODE_IP_VARIABLE = "TRAINWIRE_RAY_NODE_IP"
_JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def variables_for_workers() -> dict[str, str]:
    """Call in a Ray actor. With these, a late `import ray` finds the cluster, namespace and runtime_env too."""
    import ray

    context = ray.get_runtime_context()
    return {
        "RAY_ADDRESS": context.gcs_address,
        "RAY_NAMESPACE": context.namespace,
        _JOB_CONFIG_VARIABLE: json.dumps({"runtime_env": dict(context.runtime_env)}),
        NODE_IP_VARIABLE: ray.util.get_node_ip_address(),
    }


def join_cluster() -> None:
    import ray

    if NODE_IP_VARIABLE in os.environ and not ray.is_initialized():
        try:
            ray.init(_node_ip_address=os.environ[NODE_IP_VARIABLE], logging_level=logging.WARNING)
        except (RuntimeError, TypeError) as error:
            if "_node_ip_address" not in str(error):
                raise
            ray.init(logging_level=logging.WARNING)  # that argument is private; without it, Ray guesses the node


def load_ray_object(data: bytes) -> Any:
    if NODE_IP_VARIABLE not in os.environ:
        raise RuntimeError("The training function holds a Ray object or actor, so it needs RunConfig(engine='ray').")
    join_cluster()
    return pickle.loads(data)


def load_shard(data: bytes) -> Any:
    """The driver's Ray Data settings come with it."""
    iterator, settings = load_ray_object(data)
    vars(type(settings).get_current()).update(vars(settings))
    return iterator


def default_to_device(shard: Any, device: str) -> None:
    """Ray Data's `device="auto"` means the worker's GPU only inside Ray Train."""
    real = shard.iter_torch_batches

    @functools.wraps(real)
    def iter_torch_batches(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device", "auto") == "auto":
            try:
                return real(*args, **kwargs | {"device": device})
            except ValueError:
                if kwargs.get("collate_fn") is None:  # older releases refuse a device beside one
                    raise
        return real(*args, **kwargs)

    shard.iter_torch_batches = iter_torch_batches
