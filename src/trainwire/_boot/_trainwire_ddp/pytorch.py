"""Everything here that leans on PyTorch's private names. It is imported while PyTorch itself may still be loading."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

LEADERS_GROUP = "trainwire-hosts"
_CONNECT_TIMEOUT = timedelta(seconds=60)

_hooks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by reducer

wait_for_future: Callable[[Any], Any] = torch._C.Future.wait


def intercept_new_models(module: Any, announce: Callable[..., Any], attach: Callable[..., None]) -> None:
    """Has DDP's constructor call `announce(model, group, parameters)` before its first collective, and after it,
    `attach(model, announced, dense_parameters, build_reducer)`. That must call `build_reducer(bucket_bytes)`.

    A copy or an unpickled model makes no collective, and may exist on one rank alone, so it is left as it is.
    """
    ddp = module.DistributedDataParallel
    real_verify, real_build = module._verify_param_shape_across_processes, ddp._ddp_init_helper
    real_list = ddp._build_params_for_reducer
    real_register, real_register_builtin = dist._register_comm_hook, dist._register_builtin_comm_hook
    real_set_work = dist.Reducer._set_forward_pass_work_handle
    _ = (dist.distributed_c10d._get_process_group_store, dist.ProcessGroup._get_backend)

    class Parameters(list):  # type: ignore[type-arg]
        """It goes from each of these three steps to the next."""

        model: Any = None
        announced: Any = None

    def list_parameters(model: Any) -> Any:
        listed, *rest = real_list(model)
        parameters = Parameters(listed)
        parameters.model = weakref.ref(model)
        return parameters, *rest

    def verify(group: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(parameters, Parameters):
            parameters.announced = announce(parameters.model(), group, parameters)
        return real_verify(group, parameters, *args, **kwargs)

    def build(model: Any, parameters: Any, expect_sparse_gradient: Any, *args: Any, **kwargs: Any) -> None:
        def build_reducer(bucket_bytes: int = 0) -> None:
            own = _bucket_sizes(model, bucket_bytes)
            before = {name: getattr(model, name) for name in own}
            vars(model).update(own)
            real_build(model, parameters, expect_sparse_gradient, *args, **kwargs)
            vars(model).update(before)  # torch.compile splits its graphs by them

        if announced := getattr(parameters, "announced", None):
            dense = [one for index, one in enumerate(parameters) if not expect_sparse_gradient[index]]
            attach(model, announced, dense, build_reducer)
        else:
            build_reducer()

    def register(reducer: Any, state: Any, comm_hook: Any) -> None:
        if (ours := _hooks.get(reducer)) and not ours.users_hook:
            ours.give_way(functools.partial(comm_hook, state))
        else:
            real_register(reducer, state, comm_hook)

    def register_builtin(reducer: Any, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        alike = {"ALLREDUCE": default_hooks.allreduce_hook, "FP16_COMPRESS": default_hooks.fp16_compress_hook}
        if reducer in _hooks and comm_hook_type.name in alike:
            register(reducer, None, alike[comm_hook_type.name])
        else:
            real_register_builtin(reducer, comm_hook_type)

    def set_work(reducer: Any, work: Any, divides_by_initial_size: bool) -> None:
        if ours := _hooks.get(reducer):
            ours.count_active_ranks = None if divides_by_initial_size else lambda: int(work.get_future().wait()[0])
        real_set_work(reducer, work, divides_by_initial_size)

    ddp._build_params_for_reducer, ddp._ddp_init_helper = list_parameters, build
    module._verify_param_shape_across_processes = verify
    dist._register_comm_hook, dist._register_builtin_comm_hook = register, register_builtin
    dist.Reducer._set_forward_pass_work_handle = set_work  # type: ignore[assignment]


def _bucket_sizes(model: Any, size: int) -> dict[str, Any]:
    """The attributes that give DDP buckets of that size. Empty if the user chose one."""
    if (
        not size
        or not getattr(model, "bucket_bytes_cap_default", False)
        or getattr(model, "bucket_bytes_cap_list", False)
    ):
        return {}
    sizes: dict[str, Any] = {"bucket_bytes_cap": size, "bucket_bytes_cap_default": False}
    if config := getattr(model, "_bucket_config", None):
        sizes["_bucket_config"] = dataclasses.replace(config, bucket_bytes_cap=size, first_bucket_bytes_cap=size)
    return sizes


def register_hook(model: Any, hook: Any) -> None:
    """Not with `register_comm_hook`, which would put it into the model's pickles."""
    # Or a backward pass within a compiled function would have Dynamo trace the hook.
    dist._register_comm_hook(model.reducer, hook, torch.compiler.disable(type(hook).reduce))
    _hooks[model.reducer] = hook


def why_no_hook(model: Any, compress: str) -> str:
    if compress == "powersgd" and model.device_type != "cuda" and torch.cuda.is_available():
        return "PyTorch's PowerSGD fails on the CPU while a GPU is visible. Set CUDA_VISIBLE_DEVICES to nothing"
    if model.mixed_precision is not None:
        return "DDP's mixed precision has a communication hook of its own"
    if getattr(model, "_use_python_reducer", False):
        return "DDP's reducer is compiled"
    if getattr(model, "skip_all_reduce_unused_params", False):
        return "skip_all_reduce_unused_params is set"
    return ""


def why_not_gloo(group: Any, parameters: Sequence[torch.Tensor]) -> str:
    backend = dist.get_backend(group)
    if parameters[0].device.type != "cpu":
        return "the back end is NCCL, which does that itself" if "nccl" in backend else "the model is not on the CPU"
    if "gloo" not in backend and backend != dist.Backend.UNDEFINED:
        return f"the back end is {backend}"
    if not isinstance(_cpu_backend(group), dist.ProcessGroupGloo):
        return "the group is not plain Gloo, as under TORCH_DISTRIBUTED_DEBUG=DETAIL"
    return ""


def is_in_join(model: Any) -> bool:
    return bool(model._join_config.enable)


def call_after_backward(function: Callable[[], None]) -> None:
    """From a hook. DDP queues the callback that sets the gradients later, so this one queues another behind that."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(functools.partial(queue, torch.compiler.disable(function)))


def store_of(group: Any) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def collective_counter(group: Any) -> Callable[[], int]:
    held = weakref.proxy(group)
    return lambda: held._get_sequence_number_for_group()


def timeout_reader(group: Any) -> Callable[[], timedelta]:
    options = _cpu_backend(group).options
    return lambda: options._timeout


def set_timeout(private_group: Any, timeout: timedelta) -> None:
    private_group._set_default_timeout(timeout)


def make_private_group(group: Any, ranks: list[int], name: str) -> Any:
    """A Gloo group on the same addresses and ports. `new_group` would count it, and so rename the user's next one."""
    given, options = _cpu_backend(group).options, dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._threads, options._timeout = given._devices, given._threads, _CONNECT_TIMEOUT
    if hasattr(options, "group_name"):  # for the flight recorder, where it covers Gloo
        options.group_name, options.global_ranks_in_group = LEADERS_GROUP, ranks
    store = dist.PrefixStore(f"{LEADERS_GROUP}/{name}", store_of(group))
    return dist.ProcessGroupGloo(store, ranks.index(group.rank()), len(ranks), options)


def _cpu_backend(group: Any) -> Any:
    return group._get_backend(torch.device("cpu"))
