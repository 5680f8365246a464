"""Starts two workers: on a GPU each, or else on one together."""

from pathlib import Path

import torch

JOB = Path(__file__).with_name("job.py")
BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


def best_device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def device_options(device):
    gpus = [f"--gpus={1 if torch.cuda.device_count() > 1 else 0.5}"] if device == "cuda" else []
    return [f"--backend={BACKENDS[device]}", *gpus]


def trainwire_run(folder, device, *options):
    return [
        "trainwire",
        "run",
        "--workers=2",
        "--name=run",
        f"--storage-path={folder}",
        *device_options(device),
        *options,
    ]
