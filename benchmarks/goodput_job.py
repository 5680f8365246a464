"""goodput_job.py trainwire|checkpoints: trains until it is ended, and logs each step to a file."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

way, rank = sys.argv[1], int(os.environ["RANK"])
FOR_EVER, SAVE_EVERY = 10**9, 100
log = os.open(f"steps{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

torch.manual_seed(0)
plain = nn.Sequential(
    nn.Linear(784, 512), nn.ReLU(), nn.Dropout(0.2), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
)
optimizer = torch.optim.Adam(plain.parameters())
torch.manual_seed(rank)


def make_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.randn(128, 784)), torch.randint(10, (128,))).backward()
    optimizer.step()


def note(step: int, began: float) -> None:
    os.write(log, f"{os.getpid()} {step} {began} {time.time()}\n".encode())


def state() -> dict[str, object]:
    return {"model": plain.state_dict(), "optimizer": optimizer.state_dict()}


def load(saved: dict[str, dict[str, object]]) -> None:
    plain.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def with_progress() -> None:
    import trainwire.torch

    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(plain)
    for step in trainwire.torch.Progress(model=model, optimizer=optimizer).steps(FOR_EVER):
        began = time.time()
        make_step(model, optimizer)
        note(step, began)


def with_checkpoints() -> None:
    dist.init_process_group("gloo")
    model, file, first = nn.parallel.DistributedDataParallel(plain), Path("checkpoint.pt"), 0
    if file.exists():
        load(saved := torch.load(file))
        first = saved["step"]
    for step in range(first, FOR_EVER):
        began = time.time()
        make_step(model, optimizer)
        note(step, began)
        if (step + 1) % SAVE_EVERY == 0 and rank == 0:
            torch.save(state() | {"step": step + 1}, "draft.pt")
            os.replace("draft.pt", file)


{"trainwire": with_progress, "checkpoints": with_checkpoints}[way]()
