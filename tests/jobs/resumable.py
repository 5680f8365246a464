"""resumable.py SETTINGS: a deterministic DDP job that checkpoints every step, until `steps` or a file named stop."""

import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

settings = {"package": "trainwire", "steps": None, "padding": 0, "scaling": {}, "failures": -1} | json.loads(
    sys.argv[1]
)
package, stop = settings["package"], Path("stop").resolve()


def train():
    import torch
    import torch.distributed as dist

    api = importlib.import_module(package)
    torch.manual_seed(0)
    model, first = torch.nn.Linear(16, 16), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    if checkpoint := api.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, momenta, first = torch.load(Path(folder, f"state{dist.get_rank() % 2}.pt"))
        model.load_state_dict(weights)
        optimizer.load_state_dict(momenta)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(first, settings["steps"] or sys.maxsize):
        stops = torch.tensor(float(stop.exists()))
        dist.all_reduce(stops)
        if stops:
            break
        inputs = torch.randn(8, 16, generator=torch.Generator().manual_seed(1000 * step + dist.get_rank()))
        optimizer.zero_grad()
        (parallel(inputs) - inputs.sin()).square().mean().backward()
        optimizer.step()
        print(f"STEP {step} from {first} rank {dist.get_rank()} pid {os.getpid()} at {time.time()}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            torch.save((model.state_dict(), optimizer.state_dict(), step + 1), f"{folder}/state{dist.get_rank()}.pt")
            Path(folder, f"padding{dist.get_rank()}").write_bytes(bytes(settings["padding"]))
            api.report({"done": step + 1, "first": first}, api.Checkpoint.from_directory(folder))
        if not settings["steps"]:
            time.sleep(0.1)
    return model.weight.detach().numpy().tobytes().hex()[:256]


api = importlib.import_module(package)
patience = {"outage_timeout_s": settings["outage_s"]} if "outage_s" in settings else {}
result = (
    importlib.import_module(f"{package}.torch")
    .TorchTrainer(
        train,
        scaling_config=api.ScalingConfig(**{"num_workers": 2, **settings["scaling"]}),
        run_config=api.RunConfig(
            settings.get("name", "run"),
            settings.get("storage", "/mnt/runs"),
            failure_config=api.FailureConfig(settings["failures"], **patience),
            checkpoint_config=api.CheckpointConfig(2),
        ),
    )
    .fit()
)
print(json.dumps({"done": result.metrics["done"], "weights": result.return_value}))
