"""A script with Ray Data in which `ray` became `trainwire`, on two hosts."""

import json
import socket
from pathlib import Path

import trainwire
from trainwire import train
from trainwire.train.torch import TorchTrainer


def loop():
    import torch

    seen = {"host": socket.gethostname()}
    for name in ("split", "whole"):
        batches = train.get_dataset_shard(name).iter_torch_batches(batch_size=4)
        seen[name] = [sorted(number for batch in batches for number in batch["id"].tolist()) for _ in range(2)]
    ranks = [None] * 2
    torch.distributed.all_gather_object(ranks, seen)
    return ranks


def rows(count, blocks):
    return trainwire.data.from_items([{"id": number} for number in range(count)], override_num_blocks=blocks)


trainwire.init()
result = TorchTrainer(
    loop,
    scaling_config=train.ScalingConfig(
        num_workers=2, resources_per_worker={"CPU": 0.25}, placement_strategy="STRICT_SPREAD"
    ),
    run_config=train.RunConfig(storage_path="runs"),
    datasets={"split": rows(20, blocks=2), "whole": rows(3, blocks=1)},
    dataset_config=train.DataConfig(datasets_to_split=["split"]),
).fit()
connected = [trainwire.is_initialized()]
trainwire.shutdown()
connected.append(trainwire.is_initialized())
Path("result.json").write_text(json.dumps({"ranks": result.return_value, "connected": connected}))
