"""What PyTorch's source says of NCCL, on Gloo: only the GPU and its library are stood in for."""

import os
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from tests.support import events_of, write
from trainwire import FailureConfig
from trainwire.torch import Progress
from trainwire.torch._progress import steps


class Nccl:
    """The watchdog notes an error, and aborts the collective, which leaves its buffer as it was and raises nothing."""

    def __init__(self):
        self.error, self.calls = ErrorType.SUCCESS, 0
        real = dist.ProcessGroup._get_backend
        dist.distributed_c10d._world.pg_backend_config[dist.group.WORLD] = "cpu:gloo,cuda:nccl"
        dist.ProcessGroup._get_backend = lambda group, device: self if device.type == "cuda" else real(group, device)

    def get_error(self):
        return self.error

    def _get_sequence_number_for_group(self):
        return self.calls

    def all_reduce(self, tensor, is_aborted):
        if self.error != ErrorType.SUCCESS:
            raise RuntimeError("NCCL communicator was aborted")
        self.calls += 1
        if is_aborted:
            self.error = ErrorType.COMM_ERROR
        else:
            dist.all_reduce(tensor)
        return tensor


class Total:
    value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def job(config):
    """In each attempt one collective fails on all ranks, and rank 1 dies once rank 0 has had time to go on."""
    attempt, rank, nccl = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), dist.get_rank(), Nccl()

    def fails(which):
        return config["faults"][attempt : attempt + 1] == [(progress.step, which)]

    def reduce(state, bucket):
        done = torch.futures.Future()
        done.set_result(nccl.all_reduce(bucket.buffer(), fails("gradients")))
        return done

    model = torch.nn.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False)
    if config["is_ddp"]:
        model = torch.nn.parallel.DistributedDataParallel(model)
        model.register_comm_hook(None, reduce)
    optimizer, total = torch.optim.SGD(model.parameters(), lr=1), Total()
    progress = Progress(model=model, optimizer=optimizer, total=total, **config["options"])
    try:
        for _ in progress.steps(8):
            (-(rank + 1) * model(torch.tensor(0))).backward()
            if not config["is_ddp"]:
                nccl.all_reduce(model.weight.grad, fails("gradients"))
            optimizer.step()
            optimizer.zero_grad()
            total.value += nccl.all_reduce(torch.ones(()), fails("loss")).item() if not nccl.error.value else 0
            time.sleep(0.03)
    finally:
        if nccl.error.value:
            time.sleep(0.3 if rank else 60)
            os.kill(os.getpid(), signal.SIGKILL)
    return next(model.parameters()).item(), total.value


@pytest.mark.parametrize(
    ("is_ddp", "options", "source"),
    [
        (True, {"save_every": None}, "memory"),
        (False, {"save_every": None, "snapshot_every": 1}, "snapshot"),
        (False, {"save_every": 1, "snapshot_every": 100}, "checkpoint"),
    ],
)
def test_nothing_that_follows_an_aborted_collective_is_kept(is_ddp, options, source, fit, tmp_path):
    faults = [(2, "gradients"), (5, "loss")]
    if source == "checkpoint":  # only a new run finds no snapshot
        for fault in faults:
            with pytest.raises(Exception, match="SIGKILL"):
                fit(job, config={"faults": [fault], "is_ddp": is_ddp, "options": options})
        faults = []
    config = {"faults": faults, "is_ddp": is_ddp, "options": options}
    assert fit(job, config=config, run={"failure_config": FailureConfig(2)}).return_value == (8 * 3, 8 * 2)
    assert [one["source"] for one in events_of(tmp_path / "run", "resumed")[1:]] == [source] * 2


WITH_A_GRAPH = """
    import threading, torch.distributed as dist

    dist.init_process_group("gloo")
    dist.ProcessGroup.shutdown = lambda group: threading.Event().wait()
"""


def test_a_script_whose_group_cannot_be_destroyed_ends_as_under_torchrun(tmp_path):
    """NCCL's `shutdown` waits until the CUDA graphs that use it are gone."""
    command = ["trainwire", "run", f"--storage-path={tmp_path}", write(tmp_path / "job.py", WITH_A_GRAPH)]
    assert subprocess.run(command, cwd=tmp_path, timeout=50).returncode == 0


def test_so_does_a_function(fit, tmp_path):
    def with_a_graph():
        dist.ProcessGroup.shutdown = lambda group: time.sleep(3600)
        return "trained"

    assert fit(with_a_graph, 1).return_value == "trained"
    assert "still ran" not in (tmp_path / "run" / "events.jsonl").read_text()


@pytest.mark.parametrize("save_every", [1, "10min"])
def test_no_checkpoint_follows_an_abort_that_pytorch_does_not_show(save_every, tmp_path, monkeypatch):
    """Before 2.7, only the next collective tells."""
    is_aborted = False

    def collective():
        if is_aborted:
            raise RuntimeError("NCCL communicator was aborted")

    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    monkeypatch.setattr(steps, "nccl_backends", lambda: [SimpleNamespace(_get_sequence_number_for_group=int)])
    monkeypatch.setattr(dist, "barrier", collective)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="aborted"):
        for step in Progress(model=model, optimizer=optimizer, save_every=save_every, directory=tmp_path).steps(9):
            collective()
            is_aborted = step == 2
            optimizer.step()
    Progress()  # which waits for the last write
    assert sorted(os.listdir(tmp_path)) == (["step-1", "step-2"] if save_every == 1 else [])
