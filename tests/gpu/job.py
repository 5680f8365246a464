"""job.py CASE DEVICE: trains a small model on `cpu` or `cuda`, and compares it with one process on the CPU."""

import os
import signal
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trainwire
import trainwire.torch

STEPS, BATCH = 8, 4
case, kind = sys.argv[1:]
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cpu")
if kind == "cuda":
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
if kind == "cuda" and torch.cuda.device_count() < size and case != "duplicate":
    # NCCL refuses two ranks on one GPU only if they are on one host.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_NET="Socket")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
dist.init_process_group("nccl" if kind == "cuda" else "gloo")

inputs = torch.randn(STEPS * BATCH * size, 16, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
data = TensorDataset(inputs, inputs.sin())
loader = DataLoader(data, BATCH, sampler=DistributedSampler(data, shuffle=False))


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).double()


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def update(model, optimizer, batch, where=device):
    given, wanted = (part.to(where) for part in batch)
    optimizer.zero_grad()
    (model(given) - wanted).square().mean().backward()
    optimizer.step()


def kill_once(step):
    if (rank, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 5, "0"):
        os.kill(os.getpid(), signal.SIGKILL)


def parallel():
    model = nn.parallel.DistributedDataParallel(new_model().to(device))
    return model, new_optimizer(model)


def ddp():
    model, optimizer = parallel()
    for batch in loader:
        update(model, optimizer, batch)
    return model


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model, mesh = new_model().to(device), dist.init_device_mesh(kind, (size,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    optimizer = new_optimizer(model)
    for batch in loader:
        update(model, optimizer, batch)
    return model


def restart():
    (model, optimizer), first = parallel(), 0
    if checkpoint := trainwire.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, momenta, first = torch.load(f"{folder}/state{rank}.pt", map_location=device)
        model.load_state_dict(weights)
        optimizer.load_state_dict(momenta)
        print(f"RESUMED at step {first}")
    for step, batch in list(enumerate(loader))[first:]:
        kill_once(step)
        update(model, optimizer, batch)
        with tempfile.TemporaryDirectory() as folder:
            torch.save((model.state_dict(), optimizer.state_dict(), step + 1), f"{folder}/state{rank}.pt")
            trainwire.report({"step": step}, trainwire.Checkpoint.from_directory(folder))
    return model


def progress():
    model, optimizer = parallel()
    position = trainwire.torch.Progress(model=model, optimizer=optimizer, save_every=None)
    for _ in position.epochs(1):
        for batch in position.batches(loader):
            kill_once(position.step)
            update(model, optimizer, batch)
    return model


def killed_in_all_reduce():
    """Rank 1 dies when its large all-reduce has begun, and rank 0's is queued or running."""
    model, optimizer = parallel()
    position = trainwire.torch.Progress(model=model, optimizer=optimizer, save_every=None)
    ballast = torch.ones(1 << 24, device=device)

    def reduce(_, bucket):
        if position.step == 5:
            begun = dist.all_reduce(ballast, async_op=True)
            kill_once(position.step)
            begun.wait()
        summed = dist.all_reduce(bucket.buffer().div_(size), async_op=True)
        return summed.get_future().then(lambda done: done.value()[0])

    model.register_comm_hook(None, reduce)
    for _ in position.epochs(1):
        for batch in position.batches(loader):
            update(model, optimizer, batch)
    return model


def duplicate():
    return ddp()


def wrong():
    model, optimizer = parallel()
    for batch in loader:
        update(model.module, optimizer, batch)
        time.sleep(0.01)
    sys.exit()


def slow():
    """Rank 1's forward pass has far more to do, so that it stands out even on a GPU that it shares."""
    (model, optimizer), batch = parallel(), next(iter(loader))
    matrix = torch.ones((4096, 4096) if kind == "cuda" else (512, 512), device=device)

    def more_work(*_):
        for _ in range(8 * rank):
            matrix @ matrix

    model.module.register_forward_hook(more_work)
    began, is_over = time.monotonic(), torch.zeros(1, device=device)
    while not is_over:
        update(model, optimizer, batch)
        dist.broadcast(is_over.fill_(time.monotonic() - began > 8), 0)
    sys.exit()


def timed(with_progress=False):
    width, steps = 2048 if kind == "cuda" else 256, 200
    model = nn.Sequential(*[nn.Linear(width, width) for _ in range(2)])
    model = nn.parallel.DistributedDataParallel(model.to(device))
    optimizer, times = torch.optim.AdamW(model.parameters()), []
    torch.manual_seed(rank)
    position = with_progress and trainwire.torch.Progress(model=model, optimizer=optimizer, save_every=None)
    for step in position.steps(steps) if position else range(steps):
        update(model, optimizer, torch.randn(2, width // 4, width, device=device))
        if step in (0, 19, steps - 1):
            next(model.parameters())[0, 0].item()  # waits for the device
            times.append(time.time())
    if rank == 0:
        print(f"TIMED {times[0]:.3f} {(times[2] - times[1]) / (steps - 20) * 1000:.3f}", flush=True)
    sys.exit()


def timed_progress():
    timed(with_progress=True)


def stuck():
    ddp()
    if rank == 1:
        time.sleep(3600)
    total = torch.ones(4, device=device)
    dist.all_reduce(total)
    print(total.cpu())  # with NCCL, this is where the rank waits


def out_of_memory():
    torch.empty(1 << 42, dtype=torch.uint8, device=device)


def fewer_bytes():
    """The arithmetic is another, so the ranks are only compared with each other."""
    own = torch.cat([weight.detach().flatten() for weight in ddp().parameters()])
    dist.broadcast(first := own.clone(), 0)
    assert torch.equal(own, first) and own.isfinite().all()
    print("AGREES")
    sys.exit()


trained = globals()[case]()
alone = new_model()
its_optimizer = new_optimizer(alone)
for whole_batch in DataLoader(data, BATCH * size):
    update(alone, its_optimizer, whole_batch, where="cpu")
for ours, expected in zip(trained.parameters(), alone.parameters(), strict=True):
    assert ours.device.type == kind
    torch.testing.assert_close((ours.full_tensor() if case == "fsdp2" else ours).cpu(), expected)
print(f"MATCHES with {dist.get_backend()}")
dist.destroy_process_group()
