"""Jobs of four ranks that get stuck, and healthy ones that pause: `stuck.py CASE`.

A comment `# CAUSE RANKS` after a line says what the verdict on that case must be, and that it must name that line.
"""

import ctypes
import datetime
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

rank = int(os.environ["RANK"])
PAUSE_S = 45


def warm_up():
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
    print(f"FAULT at {time.time()}", flush=True)


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.ones(64, 64) @ torch.ones(64, 64)
        time.sleep(0.02)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 8)
        self.extra = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8))

    def forward(self, x, uses_extra=True):
        x = self.body(x)
        return self.extra(x) if uses_extra else x


class Rows(Dataset):
    def __init__(self, size, slow_row=None, seconds=3600):
        self.size, self.slow_row, self.seconds = size, slow_row, seconds

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.slow_row:
            time.sleep(self.seconds)
        return torch.ones(8)


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = Net(), init_device_mesh("cpu", (4,))
    for part in (model.extra, model):
        fully_shard(part, mesh=mesh)
    return model


def pairs():
    """This rank's groups in a mesh of two by two."""
    rows = [dist.new_group(ranks, group_desc="tp") for ranks in ([0, 1], [2, 3])]
    columns = [dist.new_group(ranks, group_desc="dp") for ranks in ([0, 2], [1, 3])]
    return rows[rank // 2], columns[rank % 2]


def train(model, loader):
    for batch in loader:
        model(batch).sum().backward()


# Stuck


def asleep():
    warm_up()
    if rank == 3:
        time.sleep(3600)  # never-arrived 3
    dist.all_reduce(torch.ones(4096, 512))


def holds_gil():
    warm_up()
    if rank == 1:
        ctypes.PyDLL(None).sleep(3600)  # never-arrived 1
    dist.barrier()


def asleep_in_subgroup():
    tp, dp = pairs()
    warm_up()
    if rank == 2:
        threading.Event().wait()  # never-arrived 2
    dist.all_reduce(torch.ones(4), group=tp)
    dist.all_reduce(torch.ones(4), group=dp)
    dist.barrier()


def asleep_before_a_group():
    warm_up()
    if rank == 0:
        time.sleep(3600)  # never-arrived 0
    dist.new_group()


def other_collective():
    warm_up()
    for step in range(5):
        dist.all_reduce(torch.ones(4096, 512))
        if rank == 3 and step == 2:
            dist.all_gather([torch.ones(1) for _ in range(4)], torch.ones(1))  # different-collective 3


def barrier_on_rank_0():
    model = DistributedDataParallel(Net())
    warm_up()
    for _ in range(2):
        train(model, DataLoader(Rows(3)))
        if rank == 0:
            dist.barrier()  # different-collective 0


def other_shape():
    warm_up()
    dist.all_reduce(torch.ones(40 if rank == 2 else 64, 16))  # different-shape 2


def other_dtype():
    warm_up()
    dist.all_reduce(torch.ones(64, dtype=torch.float64 if rank == 1 else torch.float32))  # different-dtype 1


def fewer_batches():
    model = DistributedDataParallel(Net())
    warm_up()
    for _ in range(2):
        train(model, DataLoader(Rows(4 if rank == 3 else 5)))
        dist.barrier()  # uneven-batches 3


def fewer_batches_then_exit():
    model = DistributedDataParallel(Net())
    warm_up()
    for batch in DataLoader(Rows(4 if rank == 1 else 5)):
        model(batch).sum().backward()  # uneven-batches 1


def unused_parameters():
    model = DistributedDataParallel(Net())
    warm_up()
    for step in range(5):
        loss = model(torch.ones(8), uses_extra=(rank, step) != (2, 3)).sum()  # unused-parameters 2
        loss.backward()


def unused_parameters_then_barrier():
    model = DistributedDataParallel(Net())
    warm_up()
    for step in range(5):
        model(torch.ones(8), uses_extra=(rank, step) != (1, 3)).sum().backward()
        dist.barrier()  # unused-parameters 1


def fsdp_fewer_batches():
    model = sharded()
    warm_up()
    train(model, DataLoader(Rows(4 if rank == 2 else 5)))
    dist.barrier()  # uneven-batches 2


def fsdp_unused_module():
    model = sharded()
    warm_up()
    for step in range(5):
        model(torch.ones(8), uses_extra=(rank, step) != (3, 3)).sum().backward()  # unused-parameters 3


def groups_out_of_order():
    first, second = dist.new_group(group_desc="tp"), dist.new_group(group_desc="dp")
    warm_up()
    if rank == 3:
        dist.all_reduce(torch.ones(8), group=second)  # group-deadlock 3
    dist.all_reduce(torch.ones(4), group=first)
    if rank != 3:
        dist.all_reduce(torch.ones(8), group=second)


def both_send():
    warm_up()
    if rank >= 2:
        dist.send(torch.ones(4), 5 - rank)  # send-receive-deadlock 2,3
        dist.recv(torch.ones(4), 5 - rank)
    dist.barrier()


def ring_of_handles():
    warm_up()
    dist.irecv(torch.ones(4), (rank - 1) % 4).wait()  # send-receive-deadlock 0,1,2,3
    dist.isend(torch.ones(4), (rank + 1) % 4).wait()


def message_too_large():
    warm_up()
    if rank == 0:
        dist.send(torch.ones(64), 2)
    elif rank == 2:
        dist.recv(torch.ones(4), 0)  # different-shape 2
    dist.barrier()


def stuck_loader():
    warm_up()
    for batch in DataLoader(Rows(9, slow_row=4 if rank == 2 else None), num_workers=1):  # data-loader 2
        dist.all_reduce(batch)


def stopped():
    warm_up()
    if rank == 3:
        time.sleep(2) or os.kill(os.getpid(), signal.SIGSTOP)  # stopped 3
    dist.barrier()


def killed():
    warm_up()
    if rank == 2:
        time.sleep(2) or os.kill(os.getpid(), signal.SIGKILL)  # dead 2
    dist.barrier()


def times_out():
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    warm_up()
    if rank == 1:
        time.sleep(3600)  # never-arrived 1
    dist.all_reduce(torch.ones(4), group=group)


def broken_link():
    """Whoever runs it cuts the link."""
    warm_up()
    while True:
        time.sleep(0.5) or dist.all_reduce(torch.ones(4))  # broken-link


# Healthy


def long_evaluation():
    model = DistributedDataParallel(Net())
    train(model, DataLoader(Rows(5)))
    if rank == 0:
        compute(PAUSE_S)
    dist.barrier()


def compiled():
    def slow_compiler(graph, _inputs):
        compute(PAUSE_S if rank == 1 else 0)
        return graph.forward

    train(torch.compile(DistributedDataParallel(Net()), backend=slow_compiler), DataLoader(Rows(5)))


def accumulation():
    model = DistributedDataParallel(Net())
    for step in range(2):
        for _ in range(8 if rank == 2 else 2):
            with model.no_sync():
                model(torch.ones(8)).sum().backward()
            compute(PAUSE_S / 8 if (rank, step) == (2, 1) else 0)
        model(torch.ones(8)).sum().backward()


def pipeline():
    """The stages wait for each other in both directions."""
    activation = torch.ones(4)
    if rank > 0:
        dist.recv(activation, rank - 1)
    compute(PAUSE_S if rank == 2 else 0)
    if rank < 3:
        dist.send(activation, rank + 1)
        dist.recv(activation, rank + 1)
    if rank > 0:
        dist.send(activation, rank - 1)


def joined_inputs():
    model = DistributedDataParallel(Net())
    with model.join():
        train(model, DataLoader(Rows(5, slow_row=4, seconds=PAUSE_S) if rank == 0 else Rows(2)))


def handles_in_either_order():
    first, second = dist.new_group(), dist.new_group()
    early, late = (first, second) if rank % 2 else (second, first)
    handle = dist.all_reduce(torch.ones(4), group=early, async_op=True)
    compute(PAUSE_S if rank == 3 else 0)
    dist.barrier()
    dist.all_reduce(torch.ones(4), group=late)
    handle.wait()


def uneven_parts():
    """Each of these is sound, though the ranks pass different shapes."""
    sizes = [rank + 1] * 4
    handles = [
        dist.all_to_all_single(torch.ones(10), torch.ones(sum(sizes)), [1, 2, 3, 4], sizes, async_op=True)
        for _ in range(rank != 3)
    ]
    if rank == 3:
        compute(PAUSE_S)
        dist.all_to_all_single(torch.ones(10), torch.ones(sum(sizes)), [1, 2, 3, 4], sizes)
    for handle in handles:
        handle.wait()
    dist.all_reduce(torch.ones(2, 2) if rank else torch.ones(4))


def one_subgroup_works():
    tp, _ = pairs()
    for _ in range(int(2 * PAUSE_S) if rank < 2 else 0):
        time.sleep(0.5)
        dist.all_reduce(torch.ones(4), group=tp)
    dist.barrier()


def thread_makes_the_call():
    """All four main threads wait for each other, until another thread ends that."""

    def later():
        time.sleep(PAUSE_S)
        dist.send(torch.ones(4), 1)

    if rank == 0:
        threading.Thread(target=later).start()
    elif rank == 1:
        dist.recv(torch.ones(4), 0)
    dist.barrier()


def fsdp_slow_checkpoint():
    model = sharded()
    train(model, DataLoader(Rows(3)))
    if rank == 0:
        time.sleep(PAUSE_S)
    train(model, DataLoader(Rows(3)))


def others_finish_first():
    dist.barrier()
    if rank == 0:
        time.sleep(PAUSE_S)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
    print("FINISHED", flush=True)
