"""Trains a model with dropout and BatchNorm under Adam on shuffled Fashion-MNIST, and prints a digest of the result.

Its one argument is JSON. `faults` says, for each attempt, which ranks are killed, in which step and where in it.
"""

import gzip
import hashlib
import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import trainwire.torch

DATA = Path("/usr/share/datasets/fashion-mnist")
DEFAULTS = {
    "epochs": 3,
    "samples": 384,
    "accumulate": 1,
    "faults": [],
    "progress": {"save_every": None},
    "sharded": False,
    "logs": True,  # a collective follows the update
    "counts": True,  # an object that differs by rank
    "loader": {},
}


class Fashion(Dataset):
    def __init__(self, size, at):
        with gzip.open(DATA / "train-images-idx3-ubyte.gz") as file:
            self.images = torch.frombuffer(bytearray(file.read(16 + 784 * size)[16:]), dtype=torch.uint8).view(-1, 784)
        with gzip.open(DATA / "train-labels-idx1-ubyte.gz") as file:
            self.labels = list(file.read(8 + size)[8:])
        self.at = at

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        self.at("load")
        noise = torch.randn(784) * random.random() * np.random.rand() / 20
        return self.images[index] / 255 + noise, self.labels[index]


class Steps:
    """Which steps this rank has made."""

    def __init__(self):
        self.count, self.labels = 0, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Killer:
    def __init__(self, faults):
        attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        self.fault = faults[attempt] if attempt < len(faults) else {}
        self.is_mine = dist.get_rank() in self.fault.get("ranks", ())
        self.pid = os.getpid()
        self.steps = 0  # of this attempt

    def at(self, place):
        if self.is_mine and place == self.fault["at"] and self.steps >= self.fault.get("after", 0):
            self.is_mine = False
            if "seconds" in self.fault:
                threading.Timer(self.fault["seconds"], self.kill).start()
            else:
                self.kill()

    def kill(self):
        if self.fault.get("host"):  # the test sees this line, and ends the host
            print("HOST", self.fault["host"], os.uname().nodename, flush=True)
        elif self.fault.get("raises"):
            raise ValueError("a bad batch")
        else:
            os.kill(self.pid if os.getpid() == self.pid else os.getppid(), signal.SIGKILL)


class Interruptible(torch.optim.Adam):
    """A fault can come when half of the weights are updated."""

    def step(self, closure=None):
        groups = self.param_groups
        for self.param_groups in (groups[:1], groups[1:]):
            super().step()
            self.param_groups = groups
            self.at("update")


def digest(*states):
    found = hashlib.sha256()
    for state in states:
        for tensor in state.values():
            found.update((tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).numpy().tobytes())
    return found.hexdigest()[:16]


def train(given):
    settings = DEFAULTS | given
    killer = Killer(settings["faults"])
    torch.set_num_threads(1)  # the hosts of a lab share their cores
    torch.manual_seed(0)
    hidden = [nn.Linear(784, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Dropout(0.2), nn.Linear(48, 47), nn.ReLU()]
    plain = nn.Sequential(*hidden, nn.Linear(47, 10))
    plain[4].register_full_backward_hook(lambda *_: killer.at("backward"))
    average = None if settings["sharded"] else AveragedModel(plain, use_buffers=False)
    if settings["sharded"]:
        from torch.distributed.fsdp import fully_shard

        fully_shard(plain[0])
        model = fully_shard(plain)
    else:
        model = nn.parallel.DistributedDataParallel(plain)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(100 + dist.get_rank())
    weights = list(model.parameters())
    optimizer = Interruptible([{"params": weights[:3]}, {"params": weights[3:]}], lr=1e-3)
    optimizer.at = killer.at
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    scaler = torch.amp.GradScaler("cpu", growth_interval=7, growth_factor=1.001, enabled=not settings["sharded"])
    data = Fashion(settings["samples"], killer.at)
    loader = DataLoader(data, 16, sampler=DistributedSampler(data), **settings["loader"])
    steps, every = Steps(), settings["accumulate"]

    killer.at("start")
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "average": average}
    progress = trainwire.torch.Progress(**objects, steps=steps if settings["counts"] else None, **settings["progress"])
    for _ in progress.epochs(settings["epochs"]):
        for images, labels in progress.batches(loader):
            killer.at("any")
            loss = nn.functional.cross_entropy(model(images), labels)
            killer.at("forward")
            scaler.scale(loss).backward()
            if (progress.batch + 1) % every == 0:
                scaler.step(optimizer)
                killer.at("updated")
                if settings["logs"]:
                    dist.all_reduce(loss.detach())
                scaler.update()
                optimizer.zero_grad()
                scheduler.step()
                if average:
                    average.update_parameters(plain)
                killer.at("logged")
            steps.count, steps.labels = steps.count + 1, steps.labels + int(labels.sum())
            killer.steps += 1
            time.sleep(settings.get("sleep", 0))
        scheduler.step()
        killer.at("validation")
        dist.all_reduce(loss.detach())

    states = [plain.state_dict(), dict(average.named_parameters()) if average else {}]
    with torch.no_grad():
        result = [digest(*[{key: value.detach() for key, value in state.items()} for state in states])]
    result += [progress.step, scheduler.get_last_lr(), scaler.get_scale(), vars(steps) if settings["counts"] else None]
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, result)
    if dist.get_rank() == 0:
        print("RESULT", json.dumps(everyone), flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(json.loads(sys.argv[1]))
    dist.destroy_process_group()
