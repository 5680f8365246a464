"""Sees a model that is sharded over all ranks, so that a verdict can say what another layout would gain."""

from __future__ import annotations

import resource
import sys
from typing import Any

from .._trainwire_memory import capacity_of, local_bytes, optimizer_bytes
from .looking import Observer


class ShardingWatch:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._facts: dict[str, Any] | None = None  # those of a `Sharding`
        self._has_looked = False
        self._reductions = 0  # since the last step

    def facts(self) -> dict[str, Any] | None:
        """Any thread may ask."""
        return dict(self._facts) if self._facts and "memory_used" in self._facts else None

    def hear_fsdp_forward(self, state: Any, module: Any, *_: object) -> None:
        if not (state._is_root and self._observer.torch.is_grad_enabled()):
            return
        groups = [group for one in state._state_ctx.all_states for group in _groups_of(one)]
        self._reductions += any(group.reduce_grads for group in groups)
        if self._has_looked:
            return
        self._has_looked, world = True, self._observer.torch.distributed.get_world_size()
        pairs = [(group, one.sharded_param) for group in groups for one in group.fsdp_params]
        if pairs and all(weight.device_mesh.shape == (world,) for _, weight in pairs):
            trained = [(group, weight) for group, weight in pairs if weight.requires_grad]
            self._facts = {
                "stack": _stack_of(module),
                "gradient_bytes": sum(weight.numel() * _sent_size(group, weight) for group, weight in trained),
                "state_bytes": local_bytes(weight for _, weight in [*pairs, *trained]),
            }

    def hear_deepspeed_forward(self, engine: Any, *_: object, **__: object) -> None:
        if not self._has_looked:
            self._has_looked = True
            if engine.zero_optimization_stage() == 3 and engine.zero_hpz_partition_size() <= 1:
                parts = [weight.ds_tensor for weight in engine.module.parameters()]
                self._facts = {"stack": "deepspeed", "state_bytes": local_bytes(parts)}

    def hear_step(self, optimizer: Any) -> None:
        facts, reductions, self._reductions = self._facts, self._reductions, 0
        if facts and self._observer.steps <= 2:  # by the second step, the optimizer's state lies beside activations
            cuda = self._observer.torch.cuda
            is_on_gpu = cuda.is_initialized()
            rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            facts["optimizer_bytes"] = 0 if facts["stack"] == "deepspeed" else optimizer_bytes(optimizer)
            facts["reductions"] = max(reductions, 1)
            facts["capacity"] = capacity_of("cuda" if is_on_gpu else "cpu", 1)
            facts["memory_used"] = cuda.max_memory_reserved() if is_on_gpu else rss


def _groups_of(state: Any) -> list[Any]:
    """Older releases have at most one."""
    groups = vars(state).get("_fsdp_param_groups", [vars(state).get("_fsdp_param_group")])
    return [group for group in groups if group]


def _sent_size(group: Any, weight: Any) -> int:
    policy = group.mp_policy
    return int((policy.reduce_dtype or policy.param_dtype or weight.dtype).itemsize)


def _stack_of(module: Any) -> str:
    if getattr(getattr(module, "config", None), "distributed_config", None):
        return "transformers"
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return "accelerate" if state and state._shared_state.get("fsdp_plugin") else "fsdp2"
