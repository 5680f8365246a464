"""Correct jobs that a careless check would call wrong: `python wrong_healthy.py NAME`, on two ranks.

They were chosen without sight of the checks.
"""

import contextlib
import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy, mse_loss, softplus
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

HEALTHY = {}
BATCH, ROWS, EPOCHS = 8, 256, 3  # 16 steps an epoch on each of two ranks


def healthy(function):
    HEALTHY[function.__name__] = function
    return function


class Net(nn.Module):
    def __init__(self, outputs=4):
        super().__init__()
        self.body = nn.Linear(8, 16)
        self.head = nn.Linear(16, outputs)

    def forward(self, x):
        return self.head(self.body(x).tanh())


class Exchange(torch.autograd.Function):
    """Sends each rank its share of the rows, and the gradients back the same way."""

    @staticmethod
    def forward(ctx, rows):
        received = torch.empty(rows.shape)
        dist.all_to_all_single(received, rows.contiguous())
        return received

    @staticmethod
    def backward(ctx, gradient):
        return Exchange.apply(gradient)


def dataset(rows=ROWS, seed=1):
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :4].argmax(1))


def batches(rows=ROWS):
    """Three epochs, split between the ranks and shuffled anew each time."""
    data = dataset(rows)
    loader = DataLoader(data, BATCH, sampler=DistributedSampler(data))
    for epoch in range(EPOCHS):
        loader.sampler.set_epoch(epoch)
        yield from loader


def shared_batches(size=BATCH):
    """Three epochs in which, on purpose, every rank reads the same batches."""
    loader = DataLoader(dataset(16 * size), size, shuffle=True, generator=torch.Generator().manual_seed(2))
    for _ in range(EPOCHS):
        yield from loader


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def sgd(*modules):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], lr=0.05, momentum=0.9)


def replicated(net=None, **options):
    model = DDP(Net() if net is None else net, **options)
    return model, sgd(model)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(model, optimizer, source=None):
    for x, y in batches() if source is None else source:
        update(optimizer, cross_entropy(model(x), y))


@healthy
def tensor_parallel():
    """The ranks read the same batches and hold different slices of each weight."""
    model = parallelize_module(Net(), mesh(), {"body": ColwiseParallel(), "head": RowwiseParallel()})
    train(model, sgd(model), shared_batches())


@healthy
def pipeline_parallel():
    """Two stages of the same shape read the same batches, one for the inputs and one for the labels."""
    torch.manual_seed(dist.get_rank())
    stage = Net(8)
    optimizer = sgd(stage)
    for x, y in shared_batches():
        optimizer.zero_grad()
        received = torch.empty(BATCH, 8)
        if dist.get_rank() == 0:
            hidden = stage(x)
            dist.send(hidden.detach(), 1)
            dist.recv(received, 1)
            hidden.backward(received)
        else:
            dist.recv(received, 0)
            cross_entropy(stage(received.requires_grad_()), y).backward()
            dist.send(received.grad, 0)
        optimizer.step()


@healthy
def expert_parallel():
    """Inside one DDP model each rank has its own expert, which DDP is told to leave alone."""

    class Mixture(Net):
        def __init__(self):
            super().__init__()
            self.expert = nn.Linear(16, 16)

        def forward(self, x):
            return self.head(Exchange.apply(self.expert(Exchange.apply(self.body(x))).tanh()))

    torch.manual_seed(dist.get_rank())
    net = Mixture()
    DDP._set_params_and_buffers_to_ignore_for_model(net, ["expert.weight", "expert.bias"])
    train(*replicated(net))


@healthy
def post_local_sgd():
    """After eight steps the replicas go their own ways, and PyTorch averages them every fourth step."""
    model, local = replicated()
    alone, _ = dist.new_subgroups(group_size=1)
    model.register_comm_hook(PostLocalSGDState(None, alone, start_localSGD_iter=8), post_localSGD_hook)
    train(model, PostLocalSGDOptimizer(local, PeriodicModelAverager(period=4, warmup_steps=8)))


@healthy
def local_sgd_by_hand():
    """Every step is taken under no_sync, and the weights are averaged every eighth."""
    model, optimizer = replicated()
    for step, (x, y) in enumerate(batches(), 1):
        with model.no_sync():
            update(optimizer, cross_entropy(model(x), y))
        if step % 8 == 0:
            for weight in model.parameters():
                dist.all_reduce(weight.data)
                weight.data /= dist.get_world_size()


@healthy
def scaler_skips_steps():
    """The scale starts far too high and keeps growing back, so many steps overflow and are skipped."""
    model, optimizer = replicated()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, growth_interval=4)
    for x, y in batches(2 * ROWS):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@healthy
def gan():
    """Two optimizers take turns, and the critic is frozen and called unwrapped while the generator learns."""
    (generator, for_generator), (critic, for_critic) = replicated(Net(8)), replicated(Net(1))
    torch.manual_seed(dist.get_rank())
    for step, (real, _) in enumerate(batches()):
        with torch.no_grad():
            fake = generator(torch.randn(BATCH, 8))
        on_real, on_fake = critic(torch.cat([real, fake])).chunk(2)
        update(for_critic, (softplus(-on_real) + softplus(on_fake)).mean())
        if step % 3 == 2:
            critic.requires_grad_(False)
            update(for_generator, softplus(-critic.module(generator(torch.randn(BATCH, 8)))).mean())
            critic.requires_grad_(True)


@healthy
def per_rank_heads():
    """The trunk is shared, and each rank trains a head for its own task, at its own rate."""
    trunk, optimizer = replicated(Net(16))
    torch.manual_seed(10 + dist.get_rank())
    head = nn.Linear(16, 4)
    optimizer.add_param_group({"params": head.parameters(), "lr": 0.02 * (1 + dist.get_rank())})
    for x, y in batches():
        update(optimizer, cross_entropy(head(trunk(x)), (y + dist.get_rank()) % 4))


@healthy
def frozen_layers():
    """The body is frozen, though the optimizer was given every weight."""
    net = Net()
    net.body.requires_grad_(False)
    train(*replicated(net))


@healthy
def overfit_one_batch():
    """All ranks fit one and the same batch, as a test of the model."""
    loader = DataLoader(dataset(BATCH), BATCH)
    model, optimizer = replicated()
    for _ in range(48):
        train(model, optimizer, loader)


@healthy
def fsdp2():
    """Each rank holds a different shard, and all of them save into one checkpoint folder."""
    model, ranks = Net(), mesh()
    for module in (model.body, model):
        fully_shard(module, mesh=ranks)
    train(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    dcp.save(model.state_dict(), checkpoint_id="sharded")


@healthy
def zero_redundancy():
    """Each rank's inner optimizer holds only a part of the weights."""
    model = DDP(Net())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


@healthy
def accumulation_with_no_sync():
    """Only the last of each step's three micro-batches averages the gradients."""
    model, optimizer = replicated()
    for index, (x, y) in enumerate(batches(3 * ROWS), 1):
        with model.no_sync() if index % 3 else contextlib.nullcontext():
            (cross_entropy(model(x), y) / 3).backward()
        if index % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()


@healthy
def ema_copy():
    """Rank 0 keeps an average that is in no optimizer, swaps it in to evaluate, and swaps it out again."""
    model, optimizer = replicated()
    average = AveragedModel(model.module, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for step, (x, y) in enumerate(batches(), 1):
        update(optimizer, cross_entropy(model(x), y))
        if dist.get_rank() == 0:
            average.update_parameters(model.module)
            if step % 16 == 0:
                kept = copy.deepcopy(model.module.state_dict())
                model.module.load_state_dict(average.module.state_dict())
                with torch.no_grad():
                    model.module(x)
                model.module.load_state_dict(kept)


@healthy
def distillation():
    """The teacher is wrapped and not marked frozen, but only ever runs under no_grad."""
    teacher = DDP(Net()).eval()
    student, optimizer = replicated()
    for x, _ in batches():
        with torch.no_grad():
            target = teacher(x).softmax(1)
        update(optimizer, cross_entropy(student(x), target))


@healthy
def validation_loaders():
    """One validation loader is the same on all ranks, and the other never hears of set_epoch."""
    model, optimizer = replicated(nn.Sequential(nn.BatchNorm1d(8), Net()))
    held_out = dataset(128, seed=3)
    loaders = DataLoader(held_out, BATCH), DataLoader(held_out, BATCH, sampler=DistributedSampler(held_out))
    for step, (x, y) in enumerate(batches(), 1):
        update(optimizer, cross_entropy(model(x), y))
        if step % 16 == 0:
            model.eval()
            with torch.no_grad():
                for loader in loaders:
                    dist.all_reduce(sum(cross_entropy(model(rows), labels) for rows, labels in loader))
            model.train()


@healthy
def global_batch_sliced():
    """Every rank loads the same large batch and trains on its own slice."""
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    train(*replicated(), ((x[mine], y[mine]) for x, y in shared_batches(2 * BATCH)))


@healthy
def per_rank_files():
    """Ranks write their own files and the null device, and all read the one that rank 0 wrote."""
    model, optimizer = replicated()
    rank = dist.get_rank()
    Path("out").mkdir(exist_ok=True)
    with open(f"out/log-{rank}.txt", "w") as log, open(os.devnull, "w") as nowhere:
        for step, (x, y) in enumerate(batches(), 1):
            update(optimizer, cross_entropy(model(x), y))
            print(step, file=log)
            print(step, file=nowhere)
            if step % 16 == 0:
                torch.save(torch.get_rng_state(), f"out/random-{rank}.pt")
                if rank == 0:
                    torch.save(model.state_dict(), "out/model.part")
                    os.replace("out/model.part", "out/model.pt")
                dist.barrier()
                model.load_state_dict(torch.load("out/model.pt"))


@healthy
def gradual_unfreezing():
    """The body is unfrozen after 32 steps, and the model is then wrapped anew."""
    net = Net()
    net.body.requires_grad_(False)
    model, optimizer = DDP(net), sgd(net.head)
    for step, (x, y) in enumerate(batches()):
        if step == 32:
            del model
            model = DDP(net.requires_grad_(True))
            optimizer.add_param_group({"params": net.body.parameters(), "lr": 0.01})
        update(optimizer, cross_entropy(model(x), y))


@healthy
def rarely_used_experts():
    """One expert is chosen only once, late and on one rank, and most rows of a sparse table never are."""

    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(1000, 8, sparse=True)
            self.experts = nn.ModuleList(Net() for _ in range(3))

        def forward(self, x, choice):
            return self.experts[choice](x + self.table(500 + x.argmax(1)))

    model = DDP(Routed(), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step, (x, y) in enumerate(batches()):
        choice = 2 if step == 37 and dist.get_rank() == 1 else (step + dist.get_rank()) % 2
        update(optimizer, cross_entropy(model(x, choice), y))


@healthy
def compiled():
    """The loop calls a compiled object in place of the DDP wrapper."""
    model, optimizer = replicated()
    train(torch.compile(model, backend="eager"), optimizer)


@healthy
def join_with_uneven_inputs():
    """Rank 0 runs out of data 20 steps early, and its weights lag until Join brings them level."""
    model, optimizer = replicated()
    rank = dist.get_rank()
    with Join([model]):
        train(model, optimizer, DataLoader(dataset((40 + 20 * rank) * BATCH, seed=rank), BATCH))


@healthy
def bad_batches_skipped():
    """Some batches on one rank hold a NaN, and all ranks skip the step when the averaged gradient shows it."""
    model, optimizer = replicated()
    for step, (x, y) in enumerate(batches()):
        if step % 12 == 5 and dist.get_rank() == 1:
            x[0, 0] = torch.nan
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()


@healthy
def gradients_averaged_by_hand():
    """The wrapper is bypassed on purpose, and the job averages the gradients itself."""
    model, optimizer = replicated()
    for x, _ in batches():
        optimizer.zero_grad()
        mse_loss(model.module(x), x[:, :4]).backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
            weight.grad /= dist.get_world_size()
        optimizer.step()


def main():
    function = HEALTHY[sys.argv[1]]
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    function()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
