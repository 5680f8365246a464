"""ddp_job.py LAUNCH_TIME [PACKAGE]: times a 784-512-512-10 network, under torchrun or under PACKAGE's trainer."""

import importlib
import sys
import tempfile
import time

launched = float(sys.argv[1])


def train(config: dict[str, int]) -> None:
    import torch
    from torch import nn

    layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    finished = []
    while len(finished) < config["steps"]:
        loss = nn.functional.cross_entropy(model(torch.randn(64, 784)), torch.randint(10, (64,)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        finished.append(time.time())
    if torch.distributed.get_rank() == 0:
        print("FIGURES", finished[0] - launched, (len(finished) - 1) / (finished[-1] - finished[0]), flush=True)


if len(sys.argv) == 2:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    train({"steps": 200})
    dist.destroy_process_group()
else:
    api = importlib.import_module(sys.argv[2])
    with tempfile.TemporaryDirectory() as storage:
        importlib.import_module(f"{sys.argv[2]}.torch").TorchTrainer(
            train,
            train_loop_config={"steps": 60},
            scaling_config=api.ScalingConfig(num_workers=2, placement_strategy="SPREAD"),
            run_config=api.RunConfig(storage_path=storage),
        ).fit()
