"""faster_job.py SIGNAL: a plain DDP script with no trainwire in it. It takes turns at these tasks:

time NETWORK STEPS      gives the steps per second
limit NETWORK STEPS     the same with a hook that sends nothing
learn SEED STEPS GOAL   trains on Fashion-MNIST until the test accuracy reaches GOAL; gives seconds, steps and accuracy
"""

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch._dynamo  # or the first DDP model imports it, on the clock
import torch.distributed as dist
import turns
from torch import nn

sys.path.append(str(Path(__file__).parent.parent / "examples"))

BATCH = 64
WARM_UP = 12  # DDP rebuilds its buckets after the first step, and PowerSGD begins after the tenth
TEST_EVERY = 20


def dense() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))


def convolutional() -> nn.Module:
    first = [nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*first, *second, nn.Linear(800, 256), nn.ReLU(), nn.Linear(256, 10))


def transformer() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Unflatten(1, (16, 49)), nn.Linear(49, 128), *layers, nn.Flatten(), nn.Linear(2048, 10))


NETWORKS = {"dense": (dense, BATCH), "convolutional": (convolutional, 16), "transformer": (transformer, 8)}


def send_nothing(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def train_on(model: nn.Module, optimizer: torch.optim.Optimizer, images: torch.Tensor, labels: torch.Tensor) -> None:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()


@functools.cache
def warm_step(network: str, is_limit: bool) -> Callable[[], None]:
    make, batch = NETWORKS[network]
    model = nn.parallel.DistributedDataParallel(make())
    if is_limit:
        model.register_comm_hook(None, send_nothing)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        train_on(model, optimizer, torch.randn(batch, 784), torch.randint(10, (batch,)))

    for _ in range(WARM_UP):
        step()
    return step


def rate_of(step: Callable[[], None], steps: int) -> float:
    dist.barrier()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    dist.barrier()
    return steps / (time.perf_counter() - started)


@functools.cache
def share_of_data() -> list[torch.Tensor]:
    import fashion_data

    own = [torch.tensor(array[dist.get_rank() :: dist.get_world_size()]) for array in fashion_data.load().values()]
    return [(one.flatten(1) - 72.9) / 90 if one.dim() > 1 else one.long() for one in own]


def learn(seed: int, most_steps: int, goal: float) -> list[float]:
    """The time includes wrapping the model, and testing it."""
    images, labels, test_images, test_labels = share_of_data()
    torch.manual_seed(seed)
    network = dense()
    dist.barrier()
    started = time.perf_counter()
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001, fused=True)
    batches: list[torch.Tensor] = []
    for step in range(1, most_steps + 1):
        batches = batches or list(torch.randperm(len(images)).split(BATCH)[:-1])
        chosen = batches.pop()
        train_on(model, optimizer, images[chosen], labels[chosen])
        if step == most_steps or (step % TEST_EVERY == 0 and goal < 1):
            with torch.no_grad():
                accuracy = (network(test_images).argmax(1) == test_labels).double().mean() / dist.get_world_size()
            dist.all_reduce(accuracy)
            if accuracy >= goal:
                break
    return [time.perf_counter() - started, step, accuracy.item()]


def take_turn(task: str) -> list[float]:
    kind, *words = task.split()
    if kind == "learn":
        return learn(int(words[0]), int(words[1]), float(words[2]))
    return [rate_of(warm_step(words[0], kind == "limit"), int(words[1]))]


dist.init_process_group("gloo")
turns.serve(sys.argv[1], take_turn)
dist.destroy_process_group()
