"""ddp_job.py LAUNCH_TIME [PACKAGE]: times a 784-512-512-10 network, under torchrun or under PACKAGE's trainer.

STEPS and WORKERS size it. With REPORTS it also times report(); with HOLD it stays until that file appears.
"""

import importlib
import os
import sys
import tempfile
import time

launched, package = float(sys.argv[1]), sys.argv[2:] and sys.argv[2]
steps, reports, hold = int(os.getenv("STEPS", "200")), int(os.getenv("REPORTS", "0")), os.getenv("HOLD")


def train() -> None:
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
    if reports:
        time_reports()
    while hold and not os.path.exists(hold):
        time.sleep(0.1)


def time_reports() -> None:
    api = importlib.import_module(package)
    api.report({"step": -1})
    started = time.perf_counter()
    for step in range(reports):
        api.report({"step": step, "loss": 0.5, "accuracy": 0.9})
    print("REPORT", 1e6 * (time.perf_counter() - started) / reports, flush=True)


if not package:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()
else:
    api = importlib.import_module(package)
    with tempfile.TemporaryDirectory() as storage:
        importlib.import_module(f"{package}.torch").TorchTrainer(
            train,
            scaling_config=api.ScalingConfig(num_workers=int(os.getenv("WORKERS", "2")), placement_strategy="SPREAD"),
            run_config=api.RunConfig(storage_path=storage),
        ).fit()
