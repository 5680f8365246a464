"""Helpers for the training function."""

from __future__ import annotations

import contextlib
import os
import random
from typing import TYPE_CHECKING, Any

from trainwire._config import check_choice
from trainwire._worker.context import current_spec

if TYPE_CHECKING:
    import torch
    from torch.utils.data import DataLoader


def get_devices() -> list[torch.device]:
    """This worker's GPUs, or the CPU."""
    import torch

    return [torch.device("cuda", index) for index in current_spec("get_devices").gpus] or [torch.device("cpu")]


def get_device() -> torch.device:
    """Returns this worker's first GPU, or the CPU."""
    current_spec("get_device")
    return get_devices()[0]


def prepare_model(
    model: torch.nn.Module,
    move_to_device: bool | torch.device = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: dict[str, Any] | None = None,
) -> torch.nn.Module:
    """Moves the model to this worker's device and, with more than one worker, wraps it in DDP or FSDP."""
    import torch

    spec = current_spec("prepare_model")
    if parallel_strategy:
        check_choice("prepare_model(parallel_strategy={!r})", parallel_strategy, ("ddp", "fsdp"))
    device = move_to_device if isinstance(move_to_device, torch.device) else get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if move_to_device:
        model = model.to(device)
    if not parallel_strategy or spec.world_size == 1:
        return model

    options = parallel_strategy_kwargs or {}
    if parallel_strategy == "ddp":
        on_gpu = {"device_ids": [device], "output_device": device} if device.type == "cuda" else {}
        return torch.nn.parallel.DistributedDataParallel(model, **{**on_gpu, **options})
    if device.type != "cuda":
        raise RuntimeError("prepare_model(parallel_strategy='fsdp') needs GPUs: set ScalingConfig(use_gpu=True).")
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, **options)


def prepare_data_loader(
    data_loader: DataLoader[Any], add_dist_sampler: bool = True, move_to_device: bool = True, auto_transfer: bool = True
) -> DataLoader[Any]:
    """Gives each worker its share of the data, and moves batches to its device.

    The loader's own sampler or batch sampler decides what is read. A loader that shuffles has a new order in each
    pass; `loader.sampler.set_epoch(epoch)` names the next one, as a run that resumes should.
    `auto_transfer` copies the next batch to the GPU while the current one is in use.
    """
    from trainwire.torch._loader import DeviceLoader
    from trainwire.torch._sharding import shard

    spec = current_spec("prepare_data_loader")
    if add_dist_sampler and spec.world_size > 1:
        data_loader = shard(data_loader, spec.rank, spec.world_size)
    device = get_device()
    return DeviceLoader(data_loader, device, auto_transfer) if move_to_device and device.type != "cpu" else data_loader


def enable_reproducibility(seed: int = 0) -> None:
    """Seeds Python, NumPy and PyTorch, and has PyTorch use only deterministic algorithms."""
    import torch

    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS is not deterministic without it
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    random.seed(seed)
    torch.manual_seed(seed)
    with contextlib.suppress(ImportError):
        import numpy

        numpy.random.seed(seed)
