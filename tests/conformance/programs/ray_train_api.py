"""One Ray Train script, on the package that its argument names: ray.train or trainwire.train."""

import importlib
import json
import os
import socket
import sys
import tempfile
from pathlib import Path

import ray
import ray.data

PACKAGE = sys.argv[1]
EPOCHS = 4
SCORES = [0.2, 0.9, 0.5, 0.1]
SHARED = Path(os.environ["HOME"], PACKAGE)  # Ray Train needs storage that every host sees
train = importlib.import_module(PACKAGE)


def contents(checkpoint):
    with checkpoint.as_directory() as folder:
        return {path.name: path.read_text() for path in Path(folder).iterdir()}


def rows(count, blocks):
    """Already in memory: a read task's worker would take longer to start than the rest takes to run."""
    return ray.data.from_items([{"id": number} for number in range(count)], override_num_blocks=blocks)


def place(context):
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK")
    answers = ("world_rank", "world_size", "local_rank", "local_world_size", "node_rank")
    return {
        "host": socket.gethostname(),
        **{name: getattr(context, f"get_{name}")() for name in answers},
        "environment": [int(os.environ[name]) for name in names],
    }


def loop(config):
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    helpers = importlib.import_module(f"{PACKAGE}.torch")
    collective = importlib.import_module(f"{PACKAGE}.collective")
    context = train.get_context()
    rank = context.get_world_rank()
    seen = {
        "place": place(context),
        "settings": [config, context.get_experiment_name(), os.environ["FLAVOUR"], str(helpers.get_device())],
        "broadcast": collective.broadcast_from_rank_zero({"from": rank}),
        "broadcast_object": ray.get(collective.broadcast_from_rank_zero([ray.put(rank + 7)]), timeout=30),
        "first_checkpoint": train.get_checkpoint(),
    }
    collective.barrier()

    helpers.enable_reproducibility(7)
    inputs = torch.rand(20, 3)
    data = TensorDataset(torch.arange(20), inputs, inputs @ torch.tensor([[1.0], [-2.0], [3.0]]))
    shuffled = helpers.prepare_data_loader(DataLoader(data, batch_size=3, shuffle=True))
    in_order = helpers.prepare_data_loader(DataLoader(data, batch_size=3, drop_last=True))
    seen["in_order"] = [numbers.tolist() for numbers, *_ in in_order]
    seen["shuffled"] = []
    model = helpers.prepare_model(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.5)
    for epoch in range(EPOCHS):
        shuffled.sampler.set_epoch(epoch)
        for numbers, x, y in shuffled:
            loss = (model(x) - y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen["shuffled"].append(numbers.tolist())
        train.report({"rank": rank, "loss": loss.item()})
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, f"shard{rank}").write_text(f"epoch {epoch}")
            checkpoint = train.Checkpoint.from_directory(folder)
            if rank == 0:
                checkpoint.set_metadata({"epoch": epoch})
            metrics = {"rank": rank, "epoch": epoch, "score": SCORES[epoch]}
            train.report(metrics, checkpoint if rank != 1 else None, checkpoint_dir_name=f"epoch{epoch}")

    seen["weights"] = torch.cat([weights.flatten() for weights in model.parameters()]).tolist()
    seen["reported"] = [[kept.metrics, contents(kept.checkpoint)] for kept in train.get_all_reported_checkpoints()]
    seen["last_checkpoint"] = train.get_checkpoint() and contents(train.get_checkpoint())
    for name in ("split", "whole"):
        shard = train.get_dataset_shard(name)
        seen[name] = [sorted(row["id"] for row in shard.iter_rows()) for _ in range(2)]
    ranks = [None] * context.get_world_size()
    torch.distributed.all_gather_object(ranks, seen)
    return ranks


class Recorder(train.UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        record = [run_context.run_config.name, metrics, checkpoint and os.path.basename(checkpoint.path)]
        with open(SHARED / "callbacks.jsonl", "a") as file:  # Ray Train calls it in another process
            print(json.dumps(record), file=file)


SHARED.mkdir()
# Ray Train does not start on this network unless it is told the interface.
pin = {"GLOO_SOCKET_IFNAME": "eth0"} if PACKAGE == "ray.train" else {}
ray.init()
result = (
    importlib.import_module(f"{PACKAGE}.torch")
    .TorchTrainer(
        loop,
        train_loop_config={"lr": 0.1},
        scaling_config=train.ScalingConfig(num_workers=3, resources_per_worker={"CPU": 0.25, "seat": 1}),
        run_config=train.RunConfig(
            name="same",
            storage_path=str(SHARED),
            checkpoint_config=train.CheckpointConfig(num_to_keep=2, checkpoint_score_attribute="score"),
            callbacks=[Recorder()],
            worker_runtime_env={"env_vars": {"FLAVOUR": "mint", **pin}},
        ),
        datasets={
            "split": rows(31, blocks=4),
            "whole": rows(5, blocks=1),
        },
        dataset_config=train.DataConfig(datasets_to_split=["split"]),
    )
    .fit()
)


def described(result):
    return {
        "path": os.path.relpath(result.path, SHARED),
        "error": result.error,
        "metrics": result.metrics,
        "checkpoint": [os.path.relpath(result.checkpoint.path, SHARED), result.checkpoint.get_metadata()],
        "best_checkpoints": [[contents(checkpoint), metrics] for checkpoint, metrics in result.best_checkpoints],
        "best": [os.path.basename(result.get_best_checkpoint("score", mode).path) for mode in ("min", "max")],
        "table": result.metrics_dataframe.to_dict("records"),
    }


outcome = {
    "ranks": result.return_value,
    "result": described(result),
    "reopened": described(train.Result.from_path(result.path)),
    "stored": sorted(path.name for path in Path(result.path).glob("epoch*")),
    "callbacks": [json.loads(line) for line in (SHARED / "callbacks.jsonl").read_text().splitlines()],
}
Path("result.json").write_text(json.dumps(outcome))
