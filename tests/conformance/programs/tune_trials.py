"""Two Tune trials at once, each with a trainer that would never end. Tune stops them."""

import itertools
import json
import os
import socket
import tempfile
import time
from pathlib import Path

import ray.tune
from ray.tune.integration.ray_train import TuneReportCallback

import trainwire
from trainwire.torch import TorchTrainer

SHARED = os.path.join(os.environ["HOME"], "tune")


def loop(config):
    import torch

    hosts = [None] * 2
    for step in itertools.count():
        torch.distributed.all_gather_object(hosts, socket.gethostname())
        metrics = {"step": step, "score": config["rate"] * step, "hosts": sorted(hosts)}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            trainwire.report(metrics, trainwire.Checkpoint.from_directory(folder))
        time.sleep(0.5)


def trial(config):
    name = ray.tune.get_context().get_trial_id()
    TorchTrainer(
        loop,
        train_loop_config=config,
        scaling_config=trainwire.ScalingConfig(
            num_workers=2, resources_per_worker={"CPU": 0.25}, placement_strategy="STRICT_SPREAD"
        ),
        run_config=trainwire.RunConfig(name=name, storage_path=SHARED, callbacks=[TuneReportCallback()]),
    ).fit()


def reservations():
    return [group["state"] for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


results = ray.tune.Tuner(
    ray.tune.with_resources(trial, {"CPU": 0.25}),
    param_space={"rate": ray.tune.grid_search([1, 2])},
    run_config=ray.tune.RunConfig(storage_path=SHARED, stop={"step": 3}),
).fit()
# While this driver lives: its end would free whatever its job had left.
deadline = time.monotonic() + 30
while reservations() and time.monotonic() < deadline:
    time.sleep(0.5)
trials = [
    {
        "error": result.error and str(result.error),
        **{key: result.metrics.get(key) for key in ("score", "hosts")},
        "saved": Path(result.metrics["checkpoint_path"], "step").read_text(),
    }
    for result in results
]
Path("result.json").write_text(json.dumps({"trials": trials, "reservations": reservations()}))
