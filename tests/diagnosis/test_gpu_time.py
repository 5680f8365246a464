"""Timing by CUDA events, and copies through pinned memory. Only the GPU is stood in for."""

from types import SimpleNamespace

import pytest
import torch

from trainwire._boot._trainwire_training.gpu_time import GpuTimer
from trainwire._boot._trainwire_training.watch import TrainingWatch
from trainwire.torch._progress.pinned_buffer import PinnedBuffer


class Cuda:
    """An event is done once the GPU has got to it. Nothing here can wait."""

    def __init__(self):
        self.queued_ms = self.done_ms = 0

    def is_initialized(self):
        return True

    def current_device(self):
        return 0

    def Event(self, enable_timing):
        event = SimpleNamespace(at=self.queued_ms, record=lambda: None)
        event.query = lambda: event.at <= self.done_ms
        event.elapsed_time = lambda later: later.at - event.at if later.query() else pytest.fail("it is not done")
        return event


def test_a_part_counts_only_once_the_gpu_has_got_past_it():
    timer = GpuTimer(cuda := Cuda())
    for part, ms in [("idle", 500), ("forward", 10), ("backward", 20), ("update", 5), ("idle", 15)]:
        timer.begin(part)
        cuda.queued_ms += ms
    assert timer.take() == {}
    cuda.done_ms = cuda.queued_ms
    timer.begin("forward")
    assert timer.take() == {"forward": 0.01, "backward": 0.02, "update": 0.005, "idle": 0.015}


def test_a_tensor_goes_through_the_one_buffer_in_pieces():
    tensor, pinned, buffer = torch.arange(25.0).view(5, 5), PinnedBuffer(), torch.empty(16, dtype=torch.uint8)
    pieces = [bytes(piece) for piece in pinned._through_buffer(tensor, buffer)]
    assert len(pieces) == 7 and b"".join(pieces) == tensor.numpy().tobytes()


def test_the_hooks_mark_each_part_of_a_real_ddp_step(fit):
    def job():
        torch.version.cuda, parts = "13", []
        GpuTimer.begin = lambda _, part: parts.append(part)
        watch = TrainingWatch(lambda _: None, has_peers=False)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters())
        for x in torch.utils.data.DataLoader(torch.ones(1, 1)):
            model(x).sum().backward()
            optimizer.step()
        watch.finish()
        return parts

    assert fit(job, 1).return_value == ["idle", "other", "forward", "backward", "update", "idle", "idle"]
