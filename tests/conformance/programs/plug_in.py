"""Ray Train's own trainer with trainwire.ray.TorchConfig, on a network where Ray Train alone does not start."""

import json
import os
import shutil
from pathlib import Path

import ray.train.torch
import torch

import trainwire.ray

SEEN = Path(os.environ["HOME"], "plug-in")


def loop():
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    (SEEN / os.environ["RANK"]).write_text(str(total.item()))


shutil.rmtree(SEEN, ignore_errors=True)  # an earlier test's, on the same cluster
SEEN.mkdir()
try:
    trainwire.ray.TorchConfig(network="eth0")
except TypeError as error:
    refusal = str(error)
ray.train.torch.TorchTrainer(
    loop,
    torch_config=trainwire.ray.TorchConfig(),
    scaling_config=ray.train.ScalingConfig(
        num_workers=2, resources_per_worker={"CPU": 0.25}, placement_strategy="STRICT_SPREAD"
    ),
    run_config=ray.train.RunConfig(storage_path=os.environ["HOME"]),
).fit()
totals = [(SEEN / rank).read_text() for rank in "01"]
Path("result.json").write_text(json.dumps({"totals": totals, "refusal": refusal}))
