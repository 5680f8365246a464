"""ddp_job.py LAUNCH_TIME: times a 784-512-512-10 network, as a script for torchrun.

STEPS sizes it. With HOLD it stays until that file appears.
"""

import os
import sys
import time


def train(launched: float, steps: int) -> None:
    import torch
    from torch import nn

    layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    finished = []
    while len(finished) < steps:
        loss = nn.functional.cross_entropy(model(torch.randn(64, 784)), torch.randint(10, (64,)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        finished.append(time.time())
    if torch.distributed.get_rank() == 0:
        print("FIGURES", finished[0] - launched, (len(finished) - 1) / (finished[-1] - finished[0]), flush=True)


if __name__ == "__main__":
    import torch.distributed as dist

    dist.init_process_group("gloo")
    train(float(sys.argv[1]), int(os.getenv("STEPS", "200")))
    while "HOLD" in os.environ and not os.path.exists(os.environ["HOLD"]):
        time.sleep(0.1)
    dist.destroy_process_group()
