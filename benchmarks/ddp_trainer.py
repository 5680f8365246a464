"""ddp_trainer.py LAUNCH_TIME PACKAGE: ddp_job.py under that package's trainer. With REPORTS it also times report()."""

import importlib
import os
import sys
import tempfile
import time

from ddp_job import train

launched, package = float(sys.argv[1]), sys.argv[2]
steps, reports = int(os.getenv("STEPS", "200")), int(os.getenv("REPORTS", "0"))


def train_and_report() -> None:
    train(launched, steps)
    if reports:
        api = importlib.import_module(package)
        api.report({"step": -1})
        started = time.perf_counter()
        for step in range(reports):
            api.report({"step": step, "loss": 0.5, "accuracy": 0.9})
        print("REPORT", 1e6 * (time.perf_counter() - started) / reports, flush=True)


api = importlib.import_module(package)
with tempfile.TemporaryDirectory() as storage:
    importlib.import_module(f"{package}.torch").TorchTrainer(
        train_and_report,
        scaling_config=api.ScalingConfig(num_workers=int(os.getenv("WORKERS", "2")), placement_strategy="SPREAD"),
        run_config=api.RunConfig(storage_path=storage),
    ).fit()
