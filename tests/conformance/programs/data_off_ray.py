"""Ray Data runs beside the driver, and the workers are on other hosts, with no Ray."""

import json
import random
import sys

import numpy as np
import ray

from trainwire import train
from trainwire._supervisor.trainer import Trainer
from trainwire.collective import barrier


def loop(config):
    split, whole = train.get_dataset_shard("split"), train.get_dataset_shard("whole")
    next(iter(split.iter_batches(batch_size=1)))  # a look at the data must not spoil the passes that follow
    barrier()
    batches = split.iter_batches(batch_size=4)
    passes = [list(batches), list(batches)]
    seen = {
        "ids": [sorted(int(one) for batch in batches for one in batch["id"]) for batches in passes],
        "noise": [sum(batch["noise"].sum() for batch in batches) for batches in passes],
        "shapes": [batch["image"].shape for batch in passes[0]],
        "whole": whole.materialize().to_pandas()["id"].tolist(),
        "has_ray": "ray" in sys.modules,
    }
    if config["frameworks"]:
        import torch

        tensors = next(iter(split.iter_torch_batches(batch_size=4, dtypes={"image": torch.float16})))
        images, ids = next(iter(split.to_tf("image", "id", batch_size=4)))
        seen["frameworks"] = [str(tensors["image"].dtype), str(tensors["id"].dtype), [*images.shape], ids.dtype.name]
    print("SEEN", json.dumps(seen))


ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100_000_000)
rows = ray.data.from_items([{"id": number} for number in range(20)], override_num_blocks=2)
Trainer(
    loop,
    train_loop_config={"frameworks": "--frameworks" in sys.argv},
    scaling_config=train.ScalingConfig(num_workers=2),
    run_config=train.RunConfig(storage_path="/mnt/runs"),
    datasets={
        "split": rows.map(lambda row: row | {"noise": random.random(), "image": np.ones((3, 2))}),
        "whole": ray.data.from_items([{"id": number} for number in range(3)], override_num_blocks=1),
    },
    dataset_config=train.DataConfig(datasets_to_split=["split"]),
).fit()
