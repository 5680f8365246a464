"""A plain DDP script. It says how many sums went through shared memory, and how many bytes its host sent in a step."""

import sys

import torch
import torch.distributed as dist

STEPS, WIDTH = 4, 256


def bytes_sent():
    dist.barrier()
    with open("/proc/net/dev") as file:
        return sum(int(line.split()[9]) for line in file if "eth0:" in line)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(WIDTH, WIDTH, bias=False))
before = bytes_sent()
for _ in range(STEPS):
    model.zero_grad()
    model(torch.full([WIDTH], dist.get_rank() + 1.0)).sum().backward()
copies = (bytes_sent() - before) / (STEPS * 4 * WIDTH**2)
shared = getattr(sys.modules.get("_trainwire_ddp"), "begun", 0)
print(f"MEAN {model.module.weight.grad.mean():.2f} SHARED {shared} COPIES {copies:.2f}\n", end="", flush=True)
dist.destroy_process_group()
