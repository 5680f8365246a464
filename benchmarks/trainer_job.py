"""trainer_job.py PACKAGE LAUNCH_TIME: 60 steps of a 784-512-512-10 network on two hosts."""

import importlib
import sys
import tempfile
import time

package, launched = sys.argv[1], float(sys.argv[2])


def train() -> None:
    import torch
    from torch import nn

    layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    finished = []
    while len(finished) < 60:
        loss = nn.functional.cross_entropy(model(torch.randn(64, 784)), torch.randint(10, (64,)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        finished.append(time.time())
    if torch.distributed.get_rank() == 0:
        print("FIGURES", finished[0] - launched, 59 / (finished[-1] - finished[0]), flush=True)


api = importlib.import_module(package)
with tempfile.TemporaryDirectory() as storage:
    importlib.import_module(f"{package}.torch").TorchTrainer(
        train,
        scaling_config=api.ScalingConfig(num_workers=2, placement_strategy="SPREAD"),
        run_config=api.RunConfig(storage_path=storage),
    ).fit()
