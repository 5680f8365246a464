"""An FSDP2 script with no mesh of its own: `sharding_job.py BATCHES SECONDS`. It accumulates that many for a step."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

WIDTH, COMPARED_AT = 768, 3
batches, seconds = int(sys.argv[1]), float(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(*[nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)])
for module in (*model, model):
    fully_shard(module)
optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
torch.manual_seed(dist.get_rank())

times: list[float] = []
is_over = torch.zeros(1)
while len(times) <= COMPARED_AT or not is_over:
    for batch in range(batches):
        model.set_requires_gradient_sync(batch == batches - 1)
        (model(x := torch.randn(16, WIDTH)) - x.sin()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    times.append(time.monotonic())
    if len(times) == COMPARED_AT and dist.get_rank() == 0:
        first_rows = [weight.to_local().flatten()[:64] for weight in model.parameters()]  # type: ignore[attr-defined]
        print("WEIGHTS", *(f"{value:.12f}" for value in torch.cat(first_rows).double().add(1).tolist()), flush=True)
    is_over[0] = times[-1] - times[0] > seconds
    dist.broadcast(is_over, 0)
if dist.get_rank() == 0:
    print(f"STEPS_PER_S {(len(times) - 1) / (times[-1] - times[0]):.6f}", flush=True)
dist.barrier()
os._exit(0)  # under torchrun, Gloo can abort as Python ends
