"""Trains in short blocks, with the checks for wrong training on and off in turns: `... SECONDS MODEL`."""

import gc
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

BLOCK_STEPS = 4


class Stopwatch:
    """Takes the CPU time inside each of the checks' hooks."""

    def __init__(self) -> None:
        self.seconds = 0.0
        for hook in gc.get_objects():
            if type(hook) is type(train) and hook.__name__ == "look_safely" and hook.__closure__:
                cell = hook.__closure__[hook.__code__.co_freevars.index("look")]
                cell.cell_contents = self._timed(cell.cell_contents)

    def _timed(self, look: Callable[..., object]) -> Callable[..., None]:
        def timed(*arguments: Any, **options: Any) -> None:
            began = time.thread_time()
            look(*arguments, **options)
            self.seconds += time.thread_time() - began

        return timed


def train(steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(shape)).square().mean().backward()
        optimizer.step()
    return time.perf_counter() - started


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
if sys.argv[2] == "dense":
    layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    shape: tuple[int, ...] = (64, 784)
else:
    layers, shape = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)], (4, 64, 256)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
(observer,) = [one for one in gc.get_objects() if "looking.Observer" in str(type(one))]
step_s = torch.tensor(train(32) / 32)
dist.broadcast(step_s, 0)
steps = int(float(sys.argv[1]) / step_s)

blocks = []
for turn in range(steps // BLOCK_STEPS // 4 * 4):
    observer.is_on = turn % 4 in (0, 3)
    blocks.append(train(BLOCK_STEPS))
stopwatch = Stopwatch()
seconds = train(max(steps // 4, 32))
assert observer.is_on
if dist.get_rank() == 0:
    print(f"STEP_S {step_s:.6f}\nCPU_SHARE {stopwatch.seconds / seconds:.6f}")
    print(f"BLOCKS {' '.join(f'{block:.6f}' for block in blocks)}", flush=True)
dist.destroy_process_group()
