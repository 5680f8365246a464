"""Helpers for the training function: its device, model, data and checkpoints."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import random
from typing import TYPE_CHECKING, Any

from trainwire._agent.worker.context import current_spec
from trainwire._boot._trainwire_ddp.settings import COMPRESSIONS, DdpSettings, as_variables
from trainwire._boot._trainwire_hooks import ddp_installer
from trainwire._run.config import check_choice
from trainwire._run.config.checks import check_count
from trainwire._run.storage.checkpoint import ModelCheckpoint

if TYPE_CHECKING:
    import torch
    from torch.utils.data import DataLoader


def get_devices() -> list[torch.device]:
    """This worker's GPUs, or the CPU."""
    from trainwire.torch._process_group import devices_of

    return devices_of(current_spec("get_devices"))


def get_device() -> torch.device:
    """Returns this worker's first GPU, or the CPU."""
    current_spec("get_device")
    return get_devices()[0]


def prepare_model(
    model: torch.nn.Module,
    move_to_device: bool | torch.device = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: dict[str, Any] | None = None,
    *,
    compress: str | None = None,
    sync_every: int | None = None,
) -> torch.nn.Module:
    """Moves the model to this worker's device and, with more than one worker, wraps it in DDP or FSDP.

    On Gloo, DDP then adds gradients in shared memory within a host, and sends one copy between hosts.
    `TRAINWIRE_FAST_DDP=0` turns that off.

    Args:
        model: The model to wrap.
        move_to_device: Whether to move the model to this worker's device, or the device to move it to.
        parallel_strategy: `"ddp"`, `"fsdp"`, or `None` to leave the model unwrapped.
        parallel_strategy_kwargs: Further arguments for DDP or FSDP.
        compress: `"fp16"` or `"powersgd"` compresses DDP's gradients between hosts, for a slow link. It changes
            the results.
        sync_every: Each host trains alone for this many steps, and an outer optimizer then brings the hosts
            together. It is for a slow link, changes the results, and cannot be combined with `compress`.
    """
    import torch

    spec = current_spec("prepare_model")
    if parallel_strategy:
        check_choice("prepare_model(parallel_strategy={!r})", parallel_strategy, ("ddp", "fsdp"))
    if compress is not None:
        check_choice("prepare_model(compress={!r})", compress, COMPRESSIONS)
    if sync_every is not None:
        check_count("prepare_model(sync_every={!r})", sync_every, 1)
    if DdpSettings(compress=compress or "none", sync_every=sync_every or 1).flag and parallel_strategy != "ddp":
        raise ValueError("prepare_model: compress and sync_every need parallel_strategy='ddp'.")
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
        with ddp_installer().on_by_default(as_variables(None, compress, sync_every)):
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


class TorchCheckpoint(ModelCheckpoint):
    """A checkpoint that holds one PyTorch model, or its weights, as `model.pt`.

    To open one that a run has stored, write `TorchCheckpoint(checkpoint.path, checkpoint.filesystem)`.
    """

    MODEL_FILENAME = "model.pt"

    @classmethod
    def from_state_dict(cls, state_dict: dict[str, Any], *, preprocessor: Any = None) -> TorchCheckpoint:
        """Saves the weights in a new temporary folder, without the prefix that DDP gives their names."""
        import torch
        from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

        weights: Any = copy.copy(state_dict)
        if hasattr(weights, "_metadata"):  # the next call changes that too
            weights._metadata = copy.copy(weights._metadata)
        consume_prefix_in_state_dict_if_present(weights, "module.")
        return cls._saved(functools.partial(torch.save, weights), cls.MODEL_FILENAME, preprocessor)

    @classmethod
    def from_model(cls, model: torch.nn.Module, *, preprocessor: Any = None) -> TorchCheckpoint:
        """Pickles the whole model into a new temporary folder. Its class must be importable where it is loaded."""
        import torch

        return cls._saved(functools.partial(torch.save, model), cls.MODEL_FILENAME, preprocessor)

    def get_model(self, model: torch.nn.Module | None = None) -> torch.nn.Module:
        """Returns the stored model, or `model` with the stored weights. Open only checkpoints that you trust."""
        import torch

        with self.as_directory() as folder:
            stored = torch.load(os.path.join(folder, self.MODEL_FILENAME), map_location="cpu", weights_only=False)
        if isinstance(stored, torch.nn.Module):
            return stored
        if model is None:
            raise ValueError(f"{self} holds only weights, so get_model(model) needs the model to load them into.")
        model.load_state_dict(stored)
        return model
