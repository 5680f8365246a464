"""`--shard-within-host`: gives FSDP2 a mesh that shards within each host, and replicates across hosts."""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from ._trainwire_ddp.settings import from_environment
from ._trainwire_hooks import when_imported
from ._trainwire_memory import capacity_of, living, optimizer_bytes
from ._trainwire_torch import default_store

FLAG = "--shard-within-host"
_FSDP = "torch.distributed.fsdp._fully_shard._fully_shard"
_MESH_MAKERS = ("_init_default_mesh", "_init_default_fully_shard_mesh")  # the second is older
_OTHER_SHARDINGS = {
    "torch.distributed.fsdp.fully_sharded_data_parallel": ("FullyShardedDataParallel", "use HYBRID_SHARD"),
    "deepspeed.runtime.engine": ("DeepSpeedEngine", "set zero_hpz_partition_size"),
}
_GIB = 1 << 30


def follow_fsdp() -> None:
    """It may be called more than once in a process."""
    settings, sharding = from_environment(os.environ), HybridSharding()
    hooks: dict[str, Callable[[Any], None]] = {}
    if settings.flag:
        line = f"{settings.flag} is not applied to a sharded model, since it works through DDP's communication hook"
        hooks[_FSDP] = functools.partial(_say_when_used, owner="FSDPState", method="_lazy_init", line=line)
    elif settings.shards_within_host:
        hooks = {_FSDP: sharding.follow_pytorch, "transformers.distributed.mixin": sharding.follow_transformers}
        for name, (owner, instead) in _OTHER_SHARDINGS.items():
            line = f"{FLAG} is only for FSDP2. With {owner}, {instead}"
            hooks[name] = functools.partial(_say_when_used, owner=owner, method="forward", line=line)
    for name, hook in hooks.items():
        when_imported(name, functools.partial(_hook_once, hook))


def _hook_once(hook: Callable[[Any], None], module: Any) -> None:
    if not hasattr(module, "_trainwire_shards"):
        module._trainwire_shards = True
        hook(module)


def _say_when_used(module: Any, owner: str, method: str, line: str) -> None:
    _before(getattr(module, owner, None), method, lambda *_: _say(line))


class HybridSharding:
    def __init__(self) -> None:
        self._shapes: dict[Any, tuple[int, int] | None] = {}  # by default group: hosts, and workers on each
        self._meshes: dict[Any, Any] = {}
        self._applied: tuple[int, int] | None = None

    def follow_pytorch(self, module: Any) -> None:
        for name in _MESH_MAKERS:
            if real := getattr(module, name, None):
                setattr(module, name, functools.partial(self._mesh, real))
        _before(module.FSDPState, "init", self._check_weights)
        _before(module.FSDPState, "_lazy_init", self._check_state)

    def follow_transformers(self, module: Any) -> None:
        _before(module, "initialize_distributed_mesh", self._configure)

    def _mesh(self, make_default: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        default = make_default(*arguments, **options)  # which makes the process group, if there is none
        if default.mesh_dim_names or not (shape := self._apply()):
            return default
        dist = sys.modules["torch.distributed"]
        if dist.group.WORLD not in self._meshes:  # each layer asks, and each new mesh would open its own groups
            names = ("dp_replicate", "dp_shard")
            self._meshes = {dist.group.WORLD: dist.init_device_mesh(default.device_type, shape, mesh_dim_names=names)}
        return self._meshes[dist.group.WORLD]

    def _configure(self, config: Any) -> None:
        """Transformers' own sharding makes its mesh from this."""
        others = [getattr(config, f"{name}_size", 0) for name in ("dp_replicate", "tp", "pp", "ep")]
        if others == [1, 1, 1, 1] and config.fsdp_size == int(os.environ.get("WORLD_SIZE", 0)):
            sys.modules["transformers.distributed.utils"]._ensure_torch_distributed()  # as it would next
            if shape := self._apply():
                config.dp_replicate_size, config.fsdp_size = shape

    def _apply(self) -> tuple[int, int] | None:
        world = sys.modules["torch.distributed"].group.WORLD
        if world not in self._shapes:
            self._shapes = {world: _shape_of(_hosts_by_rank(world))}
        self._applied = self._shapes[world]
        return self._applied

    def _check_weights(self, _state: Any, modules: Any, device: Any, *_: object) -> None:
        """Before they are moved to the device. It is not yet known whether they are to be kept on the CPU."""
        if self._applied:
            weights = [weight for module in modules for weight in module.parameters()]
            workers = self._applied[1]
            capacity = max(capacity_of(device.type, workers), capacity_of("cpu", workers))
            self._require_room({"weights": self._share(weights)}, capacity)

    def _check_state(self, state: Any) -> None:
        """At the first forward pass."""
        if state._is_root is not None:
            return
        if not self._applied:
            if not self._shapes:
                _say(f"{FLAG} is not applied, since the job has a mesh of its own")
            return
        weights = [weight for module in state._modules for weight in module.parameters()]
        own = set(map(id, weights))
        optimizers = [
            one
            for one in living(sys.modules["torch.optim"].Optimizer)
            if any(id(weight) in own for group in vars(one).get("param_groups", ()) for weight in group["params"])
        ]
        parts = {"weights": self._share(weights)}
        if optimizers:
            parts["gradients"] = self._share([weight for weight in weights if weight.requires_grad])
            parts["optimizer state"] = sum(map(optimizer_bytes, optimizers))
        device = "cuda" if any(weight.is_cuda for weight in weights) else "cpu"
        self._require_room(parts, capacity_of(device, self._applied[1]))

    def _share(self, weights: list[Any]) -> int:
        assert self._applied
        return int(sum(weight.numel() * weight.element_size() for weight in weights) // self._applied[1])

    def _require_room(self, parts: dict[str, int], capacity: int) -> None:
        assert self._applied
        if (needed := sum(parts.values())) > capacity:
            terms = " + ".join(f"{size / _GIB:.1f} GiB of {name}" for name, size in parts.items())
            hosts, workers = self._applied
            raise RuntimeError(
                f"{FLAG} cannot fit this model. Shared by a host's {workers} workers, it would take {terms} = "
                f"{needed / _GIB:.1f} GiB on each, which has {capacity / _GIB:.1f} GiB. Without the option, "
                f"{hosts * workers} workers would share it, at {needed / hosts / _GIB:.1f} GiB each."
            )


def _hosts_by_rank(world: Any) -> list[bytes]:
    """Through the store, since the job may not have chosen its GPU yet."""
    from ._trainwire_ddp.shared_memory import identify_host

    store, keys = default_store(), [f"trainwire-sharding/{rank}" for rank in range(world.size())]
    store.set(keys[world.rank()], identify_host())
    try:
        return [bytes(store.get(key)) for key in keys]
    except RuntimeError as error:
        raise RuntimeError(f"Not every rank has come to shard the model. Was {FLAG} given on every host?") from error


def _shape_of(hosts: list[bytes]) -> tuple[int, int] | None:
    names = list(dict.fromkeys(hosts))
    workers = math.ceil(len(hosts) / len(names))
    if len(names) == 1:
        _say(f"{FLAG} changes nothing, since all workers are on one host")
    elif hosts != [name for name in names for _ in range(workers)]:
        _say(f"{FLAG} is not applied, since it needs the same number of consecutive ranks on each host")
    else:
        _say(f"the model is sharded over {workers} of the workers, and each of the {len(names)} hosts has a copy")
        return len(names), workers
    return None


def _before(owner: Any, name: str, first: Callable[..., object]) -> None:
    """Unlike a check's hook, `first` may raise."""
    if real := getattr(owner, name, None):

        @functools.wraps(real)
        def both(*arguments: Any, **options: Any) -> Any:
            first(*arguments, *options.values())
            return real(*arguments, **options)

        setattr(owner, name, both)


@functools.lru_cache(maxsize=None)  # noqa: UP033 - Python 3.8 has no functools.cache
def _say(line: str) -> None:
    if sys.modules["torch.distributed"].get_rank() == 0:
        print(f"trainwire: {line}.", file=sys.stderr, flush=True)
