"""Trains in short blocks, with the sampler and the step counter switched on and off in turns: `... SECONDS RUN_DIR`."""

import gc
import json
import sys
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn

BLOCK_STEPS = 8


class Switch:
    """For the sampler, time stands still while it is off, so that it works at its usual rate while it is on."""

    def __init__(self) -> None:
        (self._sampler,) = [one for one in gc.get_objects() if "_trainwire_sampler.Sampler" in str(type(one))]
        self._hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
        self._all_hooks = dict(self._hooks)
        self._is_on = threading.Event()
        self._is_on.set()
        self._off_at = 0.0
        self._sample, self._sampler.sample = self._sampler.sample, self._sample_when_on
        self.thread_id = 0

    def skip_first_verdict(self) -> None:
        """For its first 22 seconds, a job is sampled four times as often."""
        self._sampler._thin_from = 0.0

    def set(self, is_on: bool) -> None:
        if is_on and not self._is_on.is_set():
            pause = time.monotonic() - self._off_at
            self._sampler.due += pause
            self._sampler._sent_at += pause
            self._hooks.update(self._all_hooks)
            self._is_on.set()
        elif self._is_on.is_set() and not is_on:
            self._off_at = time.monotonic()
            self._hooks.clear()
            self._is_on.clear()

    def _sample_when_on(self, _now: float, *arguments: object, **options: object) -> object:
        self.thread_id = threading.get_native_id()
        while self._is_on.wait() and (early := self._sampler.due - time.monotonic()) > 0:
            time.sleep(early)
        return self._sample(time.monotonic(), *arguments, **options)


def train(steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return time.perf_counter() - started


def watching_cpu_s() -> float:
    """Of this worker's sampler, and its part of the watcher or supervisor."""
    with Path(sys.argv[2], "events.jsonl").open() as log:
        pid = next(record["pid"] for record in map(json.loads, log) if record["event"] == "run_started")
    tasks = [f"/proc/{pid}/task/{thread.id}" for thread in psutil.Process(pid).threads()]
    own, *shared = (
        int(Path(task, "schedstat").read_text().split()[0]) / 1e9
        for task in (f"/proc/self/task/{switch.thread_id}", *tasks)
    )
    return own + sum(shared) / dist.get_world_size()


dist.init_process_group("gloo")
layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
x, y = torch.randn(64, 784), torch.randint(10, (64,))
switch = Switch()
step_s = torch.tensor(train(300) / 300)
dist.broadcast(step_s, 0)
switch.skip_first_verdict()

cpu_s = watching_cpu_s()
seconds = train(int(8 / step_s))
cpu_share = (watching_cpu_s() - cpu_s) / seconds

blocks = []
for turn in range(int(float(sys.argv[1]) / step_s / BLOCK_STEPS) // 4 * 4):
    switch.set(turn % 4 in (0, 3))
    blocks.append(train(BLOCK_STEPS))
switch.set(True)
if dist.get_rank() == 0:
    print(f"CPU_SHARE {cpu_share:.6f}\nBLOCKS {' '.join(f'{block:.6f}' for block in blocks)}", flush=True)
dist.destroy_process_group()
