"""A DDP script that never calls trainwire, with one thing planted to slow it down: `slow_job.py FAULT SECONDS`."""

import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

FAULT, SECONDS = sys.argv[1], float(sys.argv[2])
BATCH = 256

dist.init_process_group("gloo")
rank, is_last = dist.get_rank(), dist.get_rank() == dist.get_world_size() - 1


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        batch = torch.randn(BATCH, 784), torch.randint(10, (BATCH,))
        while True:
            if FAULT == "loader" and is_last:
                time.sleep(0.2)  # the slow disk
            yield batch


if FAULT == "neighbour":
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[-1] if is_last else cpus[0]})
    if is_last:
        spin = f"import time\nend = time.time() + {SECONDS + 5}\nwhile time.time() < end: pass"
        for _ in range(6):
            subprocess.run(["sh", "-c", '"$@" >/dev/null 2>&1 &', "-", sys.executable, "-Ic", spin], check=True)
if FAULT == "threads":
    torch.set_num_threads(8 * len(os.sched_getaffinity(0)))

layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
ballast = torch.zeros(30_000_000 if FAULT == "checkpoints" and rank == 0 else 1)

is_over, times = torch.zeros(1), []
for step, (x, y) in enumerate(torch.utils.data.DataLoader(Samples(), batch_size=None)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    times.append(time.monotonic())
    if FAULT == "checkpoints" and rank == 0 and step % 3 == 0:
        torch.save({"model": model.state_dict(), "ballast": ballast}, "checkpoint.pt")  # the blocking save
    if step % 5 == 4:
        is_over[0] = times[-1] - times[0] > SECONDS
        dist.broadcast(is_over, 0)
        if is_over:
            break
if rank == 0:
    print(f"SAMPLES_PER_S {BATCH * dist.get_world_size() * (len(times) - 3) / (times[-1] - times[2]):.1f}", flush=True)
dist.destroy_process_group()
