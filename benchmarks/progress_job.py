"""progress_job.py cost TURNS | hand-over: what `Progress` costs with no fault, and how fast it moves a large state."""

import os
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trainwire.torch

STEPS = 10  # in a turn


class Training:
    def __init__(self, has_batch_norm: bool) -> None:
        def block(inputs: int) -> list[nn.Module]:
            return [nn.Linear(inputs, 512), nn.BatchNorm1d(512) if has_batch_norm else nn.Identity(), nn.ReLU()]

        self.model = nn.parallel.DistributedDataParallel(nn.Sequential(*block(784), *block(512), nn.Linear(512, 10)))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)

    def seconds_for_turn(self, batches: Iterable[list[torch.Tensor]]) -> float:
        began = time.perf_counter()
        for _, (images, labels) in zip(range(STEPS), batches, strict=False):
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(images), labels).backward()
            self.optimizer.step()
            self.scheduler.step()
        return time.perf_counter() - began


def held_bytes() -> int:
    files = list(Path("/proc/self/fd").iterdir())
    return sum(file.stat().st_size for file in files if os.path.realpath(file).startswith("/memfd:trainwire "))


def cost(turns: int) -> None:
    """Two models take turns, one under `Progress`. Half way they change places, since one may lie better in memory."""
    size = 128 * dist.get_world_size() * STEPS * (turns // 2 + 1)
    data = TensorDataset(torch.randn(1, 784).expand(size, 784), torch.randint(10, (size,)))
    loader = DataLoader(data, 128, sampler=DistributedSampler(data))
    for has_batch_norm in (False, True):
        pair = [Training(has_batch_norm), Training(has_batch_norm)]
        for kept, other in (pair, pair[::-1]):
            progress = trainwire.torch.Progress(model=kept.model, optimizer=kept.optimizer, scheduler=kept.scheduler)
            ways = [("WITH", kept, progress.batches(loader)), ("WITHOUT", other, iter(loader))]
            for turn in range(turns // 2 + 1):
                for name, training, batches in ways[:: -1 if turn % 2 else 1]:
                    seconds = training.seconds_for_turn(batches)
                    if turn and dist.get_rank() == 0:
                        print(f"{name}-{has_batch_norm} {1000 * seconds / STEPS}")
        if dist.get_rank() == 0:
            print(f"HELD-{has_batch_norm} {held_bytes() / 1000}")


def hand_over() -> None:
    """The weights and Adam's two moments come to 1 GB."""
    is_restart = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(20))))
    optimizer = torch.optim.Adam(model.parameters())
    dist.barrier()
    began = time.perf_counter()
    progress = trainwire.torch.Progress(model=model, optimizer=optimizer, save_every=None)
    if is_restart and dist.get_rank() == 1:
        print("MBIT", 3 * 8 * sum(weight.nbytes for weight in model.parameters()) / 1e6 / (time.perf_counter() - began))
    for step in progress.steps(2):
        if is_restart:
            return
        if step == 1 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.randn(1, 2048)).sum().backward()
        optimizer.step()


dist.init_process_group("gloo")
if sys.argv[1] == "cost":
    cost(int(sys.argv[2]))
else:
    hand_over()
dist.destroy_process_group()
