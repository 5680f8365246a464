"""library_loops.py LIBRARY: Accelerate's or DeepSpeed's own loop in a TorchTrainer, with a kill and a resume."""

import json
import os
import sys
import tempfile

import torch

from trainwire import train
from trainwire.train.torch import TorchTrainer

STEPS = 4


def model_and_optimizer():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    return model, torch.optim.Adam(model.parameters(), lr=0.05)


def loss_at(model, step, rank=0, workers=1):
    rows = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))[rank::workers]
    return (model(rows) - rows.sum(1, keepdim=True)).square().mean()


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def run_steps(model, learn, save, load):
    first, rank = 0, train.get_context().get_world_rank()
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            load(folder)
        first = checkpoint.get_metadata()["step"] + 1
    for step in range(first, STEPS):
        if (step, rank, first) == (2, 1, 0):
            os._exit(1)
        learn(loss_at(model, step, rank, 2))
        with tempfile.TemporaryDirectory() as folder:
            save(folder)
            (checkpoint := train.Checkpoint(folder)).set_metadata({"step": step})
            train.report({}, checkpoint)
        train.get_all_reported_checkpoints()
    return first, weights(model)


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator()
    model, optimizer = accelerator.prepare(*model_and_optimizer())

    def learn(loss):
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    return run_steps(model, learn, accelerator.save_state, accelerator.load_state)


def with_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would take a minute to compile
    model, optimizer = model_and_optimizer()
    zero = {"stage": 2, "reduce_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def learn(loss):
        engine.backward(loss)
        engine.step()

    return run_steps(engine, learn, engine.save_checkpoint, engine.load_checkpoint)


result = TorchTrainer(
    {"accelerate": with_accelerate, "deepspeed": with_deepspeed}[sys.argv[1]],
    scaling_config=train.ScalingConfig(num_workers=2),
    run_config=train.RunConfig(storage_path="/mnt/runs", failure_config=train.FailureConfig(1)),
).fit()
alone, optimizer = model_and_optimizer()
for step in range(STEPS):
    optimizer.zero_grad()
    loss_at(alone, step).backward()
    optimizer.step()
first, together = result.return_value
print(json.dumps({"resumed_at": first, "distance": (together - weights(alone)).abs().max().item()}))
