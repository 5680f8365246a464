"""steps_job.py torch|tensorflow WIDTH LAYERS STEPS SIGNAL: times a stack of square layers, when told to."""

import sys
import time
from collections.abc import Callable

import turns

framework, (width, layers, steps), signal = sys.argv[1], map(int, sys.argv[2:5]), sys.argv[5]
WARM_UP = 3  # DDP rebuilds its buckets after the first step, and TensorFlow traces
BUCKET_MB = 1


def torch_step() -> Callable[[], object]:
    import torch
    from torch import nn

    torch.distributed.init_process_group("gloo")
    stack = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    model = nn.parallel.DistributedDataParallel(stack, bucket_cap_mb=BUCKET_MB)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        model(torch.randn(16, width)).square().mean().backward()
        optimizer.step()

    return step


def tensorflow_step() -> Callable[[], object]:
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        weights = [tf.Variable(tf.eye(width), aggregation=tf.VariableAggregation.MEAN) for _ in range(layers)]

    def replica() -> object:
        with tf.GradientTape() as tape:
            values = tf.random.normal([16, width])
            for weight in weights:
                values = values @ weight
            loss = tf.reduce_mean(values**2)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.01 * gradient)
        return loss

    run = tf.function(lambda: strategy.run(replica))
    return lambda: float(run())


def seconds_for(count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        step()
    return time.perf_counter() - started


def take_turn(_: str) -> list[float]:
    seconds_for(1)  # brings the ranks into step
    return [steps / seconds_for(steps)]


step = torch_step() if framework == "torch" else tensorflow_step()
seconds_for(WARM_UP)
turns.serve(signal, take_turn)
if framework == "torch":
    sys.modules["torch"].distributed.destroy_process_group()
