"""The tutorial's job: a digit classifier, written for torchrun."""

import os
import sys
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from trainwire.torch import Progress

dist.init_process_group("gloo")
torch.manual_seed(0)
# --slow gives you four minutes to kill a worker. After the restart, the job runs at full speed.
is_slow = "--slow" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
data = TensorDataset(images, labels)
loader = DataLoader(data, batch_size=32, sampler=DistributedSampler(data))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

progress = Progress(model=model, optimizer=optimizer)
for epoch in progress.epochs(4):
    for x, y in progress.batches(loader):
        if is_slow:
            print(f"process {os.getpid()} is at step {progress.step}")
            time.sleep(2)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {nn.functional.cross_entropy(model.module(images), labels).item():.6f}")
dist.destroy_process_group()
