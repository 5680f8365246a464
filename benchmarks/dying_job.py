"""dying_job.py [PACKAGE]: a DDP job that stores two checkpoints, and sleeps until the file `die` or `end` appears.

At `die`, rank 1 kills itself. After the restart, it adds the time to its first step to the file `gaps`.
"""

import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

package = sys.argv[1:] and sys.argv[1]
shared = Path.cwd()


def train() -> None:
    import torch
    import torch.distributed as dist

    api = package and importlib.import_module(package)
    model, first = torch.nn.Linear(512, 512), 0
    checkpoint = api and api.get_checkpoint()
    if (state := Path(checkpoint.to_directory() if checkpoint else shared, "state.pt")).exists():
        weights, first = torch.load(state)
        model.load_state_dict(weights)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in (first, first + 1):
        parallel(torch.randn(64, 512)).square().mean().backward()
        optimizer.step()
        if dist.get_rank() == 1 and step == first and (shared / "died").exists():
            with (shared / "gaps").open("a") as gaps:
                print("GAP", time.time() - float((shared / "died").read_text()), file=gaps)
        with tempfile.TemporaryDirectory() as folder:
            if dist.get_rank() == 0:
                torch.save((model.state_dict(), step + 1), Path(folder if api else shared, "state.pt"))
            if api:
                api.report({}, api.Checkpoint.from_directory(folder) if dist.get_rank() == 0 else None)
        dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(0.5)
        (shared / "ready").touch()
        while not (shared / "end").exists():
            if (shared / "die").exists():
                (shared / "die").unlink()
                (shared / "died").write_text(str(time.time()))
                os.kill(os.getpid(), 9)
            time.sleep(0.05)
    dist.barrier()


if not package:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    train()
else:
    api = importlib.import_module(package)
    importlib.import_module(f"{package}.torch").TorchTrainer(
        train,
        scaling_config=api.ScalingConfig(num_workers=2, placement_strategy="SPREAD"),
        run_config=api.RunConfig(storage_path=str(shared), failure_config=api.FailureConfig(-1)),
    ).fit()
