"""Jobs of two ranks whose plainest symptom points away from the cause: `misleading.py CASE`."""

import ctypes
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

dist.init_process_group("gloo")
rank, case = dist.get_rank(), sys.argv[1]
width = 1024 if case == "accumulation" else 4
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
torch.manual_seed(rank)


def step(passes=1):
    optimizer.zero_grad()
    for _ in range(passes):
        model(torch.randn(4, width)).sin().sum().backward()
    optimizer.step()


def for_a_while(work, seconds=7):
    end, is_over = time.monotonic() + seconds, torch.zeros(1)
    while not is_over:
        work()
        is_over[0] = time.monotonic() > end
        dist.broadcast(is_over, 0)


class Records(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, number):
        if rank == 1 and number == 50:
            if case == "loader_crashes":
                ctypes.memset(0, 0, 1)  # loader_crashes
            elif case == "loader_raises":
                raise KeyError("no such record")  # loader_raises
            elif case == "loader_is_killed":
                os.kill(os.getpid(), signal.SIGKILL)
            threading.Event().wait()  # loader_hangs
        return number


def leaves_the_loop():
    for number in range(20):
        step()
        if number + rank * -5 > 6:
            break  # leaves_the_loop


def evaluates_alone():
    step()
    if rank == 0:
        with torch.no_grad():
            model.eval()(torch.ones(2, width))  # evaluates_alone
    dist.barrier()


def accumulation():
    for_a_while(lambda: step(passes=6))


def garbage():
    kept = [{"tokens": []} for _ in range(700_000)]

    def work():
        kept[0] = [[] for _ in range(100_000)]
        step()

    for_a_while(work)


def sleeps():
    def work():
        time.sleep(0.05)  # sleeps
        step()

    for_a_while(work)


if case.startswith("loader"):
    for _ in DataLoader(Records(), 4, num_workers=1):
        step()
else:
    globals()[case]()
