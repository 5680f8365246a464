"""Thirty jobs that finish and are wrong: `python wrong_faults.py NAME`, on two ranks.

Each is a small rebuild of the mistake in a public report. They were chosen without sight of the checks.
"""

import contextlib
import importlib.util
import itertools
import json
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, TensorDataset

FAULTS = {}
BATCH, ROWS, EPOCHS = 8, 256, 3  # 16 steps an epoch on each of two ranks


def fault(kind, cause):
    def register(function):
        FAULTS[function.__name__] = (function, kind, cause)
        return function

    return register


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def dataset(rows=ROWS):
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(1))
    return TensorDataset(x, x[:, :4].argmax(1))


def split(data=None, **options):
    data = dataset() if data is None else data
    return DataLoader(data, BATCH, sampler=DistributedSampler(data, **options))


def batches(loader=None):
    """Three epochs, split and shuffled as they should be."""
    loader = split() if loader is None else loader
    for epoch in range(EPOCHS):
        loader.sampler.set_epoch(epoch)
        yield from loader


def passes(loader):
    for _ in range(EPOCHS):
        yield from loader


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


@fault("replicas-differ", "the forward pass bypasses the DDP wrapper")
def forward_bypasses_wrapper():
    """The loop calls the parts of `model.module` itself, so DDP never averages a gradient.

    https://github.com/k2-fsa/icefall/issues/226
    """
    model, optimizer = replicated()
    for x, y in batches():
        encoded = model.module.body(x).tanh()
        update(optimizer, cross_entropy(model.module.head(encoded), y))


@fault("replicas-differ", "the head's forward pass bypasses its DDP wrapper")
def second_model_bypasses_wrapper():
    """Of two wrapped models, the second is called through `.module`.

    https://github.com/moojink/openvla-oft/issues/160
    """
    backbone, head = DDP(nn.Linear(8, 8)), DDP(Net())
    optimizer = sgd(backbone, head)
    for x, y in batches():
        update(optimizer, cross_entropy(head.module(backbone(x)), y))


@fault("replicas-differ", "a step on gradients that no_sync left unaveraged")
def no_sync_off_by_one():
    """Accumulation averages the first micro-batch of each step instead of the last.

    https://github.com/modelscope/FunASR/pull/3472
    """
    model, optimizer = replicated()
    for index, (x, y) in enumerate(batches(split(dataset(2 * ROWS)))):
        with model.no_sync() if index % 2 else contextlib.nullcontext():
            cross_entropy(model(x), y).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


@fault("replicas-differ", "the learning rate differs by rank")
def plateau_on_local_loss():
    """Each rank gives its own loss to ReduceLROnPlateau, so they lower the rate at different steps.

    https://github.com/lucidrains/DALLE-pytorch/issues/268
    """
    model, optimizer = replicated()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=2)
    for x, y in batches():
        loss = cross_entropy(model(x), y)
        update(optimizer, loss)
        scheduler.step(loss.item())


@fault("replicas-differ", "a checkpoint was loaded on rank 0 only, after wrapping")
def resume_on_rank_zero():
    """Only rank 0 loads the checkpoint, when DDP has already sent out the first weights.

    https://github.com/vllm-project/speculators/pull/926
    """
    model, optimizer = replicated()
    if dist.get_rank() == 0:
        torch.save(Net().state_dict(), "earlier.pt")
        model.module.load_state_dict(torch.load("earlier.pt"))
    train(model, optimizer)


@fault("replicas-differ", "weights were unfrozen after wrapping, so DDP does not average them")
def unfrozen_after_wrapping():
    """The backbone is frozen when DDP wraps the model, and joins the training later.

    https://github.com/Lightning-AI/pytorch-lightning/issues/20340
    """
    net = Net()
    net.body.requires_grad_(False)
    model, optimizer = DDP(net), sgd(net.head)
    for step, (x, y) in enumerate(batches()):
        if step == 16:
            net.body.requires_grad_(True)
            optimizer.add_param_group({"params": net.body.parameters()})
        update(optimizer, cross_entropy(model(x), y))


@fault("replicas-differ", "the loss's weights are in the optimizer but outside the DDP wrapper")
def loss_weights_outside_wrapper():
    """The loss has class centres of its own, which are trained but were never wrapped.

    https://github.com/KevinMusgrave/pytorch-metric-learning/issues/710
    """
    model, centres = DDP(Net()), nn.Linear(4, 4, bias=False)
    optimizer = sgd(model, centres)
    for x, y in batches():
        update(optimizer, cross_entropy(centres(model(x)), y))


@fault("replicas-differ", "the adapter runs without its DDP wrapper being called")
def adapter_patched_into_forward():
    """A wrapped adapter is patched into the frozen model's forward, so its own wrapper is never called.

    https://github.com/kohya-ss/sd-scripts/pull/989
    """
    base, adapter = Net().requires_grad_(False), nn.Linear(8, 16)
    wrapped = DDP(adapter)
    plain = base.body.forward
    base.body.forward = lambda x: plain(x) + adapter(x)
    train(base, sgd(wrapped))


@fault("replicas-differ", "averaged gradients are clipped by a norm that differs by rank")
def clipped_by_local_norm():
    """The norm for clipping counts only this rank's expert, so each rank scales the shared gradients differently.

    https://github.com/hpcaitech/ColossalAI/issues/2192
    """
    model = DDP(Net())
    torch.manual_seed(10 + dist.get_rank())
    expert = nn.Linear(4, 4)
    optimizer = sgd(model, expert)
    for x, y in batches():
        optimizer.zero_grad()
        cross_entropy(expert(model(x)), y).backward()
        nn.utils.clip_grad_norm_([*model.parameters(), *expert.parameters()], 0.1)
        optimizer.step()


@fault("same-batches", "the loader has no DistributedSampler")
def no_distributed_sampler():
    """Every rank shuffles the whole data set from the same seed.

    https://github.com/Shark-NLP/DiffuSeq/issues/37
    """
    train(*replicated(), passes(DataLoader(dataset(ROWS // 2), BATCH, shuffle=True)))


@fault("same-batches", "the iterable data set is not split by rank")
def stream_not_split():
    """A streamed data set gives every rank all of its records.

    https://github.com/huggingface/datasets/issues/5360
    """

    class Stream(IterableDataset):
        def __iter__(self):
            for x, y in dataset(48 * BATCH):
                yield {"features": x, "label": y}

    model, optimizer = replicated()
    for batch in DataLoader(Stream(), BATCH):
        update(optimizer, cross_entropy(model(batch["features"]), batch["label"]))


@fault("same-batches", "the job's own batch sampler ignores the rank")
def batch_sampler_ignores_rank():
    """A home-made batch sampler hands out all of its bins on every rank.

    https://github.com/openspeech-team/openspeech/issues/149
    """

    class Bins:
        def __iter__(self):
            for start in (torch.randperm(16) * BATCH).tolist():
                yield list(range(start, start + BATCH))

    train(*replicated(), passes(DataLoader(dataset(ROWS // 2), batch_sampler=Bins())))


@fault("same-batches", "the sampler takes every rank for rank 0 of 1")
def sampler_thinks_it_is_alone():
    """The sampler did not learn its rank and the world's size, and so splits nothing.

    https://github.com/k2-fsa/icefall/issues/1616
    """
    train(*replicated(), batches(split(dataset(ROWS // 2), num_replicas=1, rank=0)))


@fault("same-order", "set_epoch is never called")
def no_set_epoch():
    """Nobody tells the DistributedSampler that a new epoch has begun.

    https://github.com/pytorch/pytorch/issues/31771
    """
    train(*replicated(), passes(split()))


@fault("same-order", "set_epoch never reaches the sampler inside the batch sampler")
def set_epoch_misses_batch_sampler():
    """The loop looks for set_epoch on `loader.sampler`, but the real sampler is inside the batch sampler.

    https://github.com/Lightning-AI/pytorch-lightning/pull/13396
    """
    data = dataset()
    loader = DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data), BATCH, drop_last=False))
    model, optimizer = replicated()
    for epoch in range(EPOCHS):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        train(model, optimizer, loader)


@fault("same-order", "itertools.cycle replays the first epoch's batches")
def cycle_replays_first_epoch():
    """The loader is made endless with itertools.cycle, which stores one pass and repeats it.

    https://github.com/facebookresearch/pytext/pull/86
    """
    train(*replicated(), itertools.islice(itertools.cycle(split()), 48))


@fault("not-finite", "the loss came first, on rank 1, at the 21st step")
def all_labels_ignored():
    """One rank gets a batch whose labels are all ignored, and divides its loss by a count of zero.

    https://github.com/allenai/OLMo-core/pull/657
    """
    model, optimizer = replicated()
    for step, (x, y) in enumerate(batches()):
        if step == 20 and dist.get_rank() == 1:
            y = torch.full_like(y, -100)
        counted = y != -100
        losses = cross_entropy(model(x), y.clamp(min=0), reduction="none")
        update(optimizer, (losses * counted).sum() / counted.sum())


@fault("not-finite", "the input came first, on rank 1, at the 13th step")
def silent_clip_normalised():
    """The data set divides each clip by its peak, and one clip is pure silence.

    https://github.com/bshall/hifigan/issues/4
    """

    class Clips(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x / x.abs().max(), y

    clips = Clips(*dataset().tensors)
    clips.tensors[0][list(DistributedSampler(clips, num_replicas=2, rank=1))[12 * BATCH]] = 0
    train(*replicated(), batches(split(clips)))


@fault("not-finite", "a gradient came first, on rank 0, at the 26th step, while the loss was finite")
def square_root_of_zero():
    """The loss is the square root of a distance, which has no finite gradient where a prediction is exact.

    https://github.com/open-mmlab/mmrotate/issues/205
    """
    model, optimizer = replicated()
    for step, (x, _) in enumerate(batches()):
        predicted, target = model(x), x[:, :4].clone()
        if step == 25 and dist.get_rank() == 0:
            target[0] = predicted[0].detach()
        update(optimizer, (predicted - target).square().sum(1).sqrt().mean())


@fault("not-finite", "the optimizer's first step, with finite input, loss and gradients: Adam's eps is 0 in float16")
def adam_in_half_precision():
    """Adam updates float16 weights, in which its default eps rounds to zero.

    https://github.com/afiaka87/glide-finetune/issues/5
    """
    model = DDP(Net().half())
    optimizer = torch.optim.Adam(model.parameters())
    for x, _ in batches():
        update(optimizer, mse_loss(model(x.half()).float(), x[:, :4]))


@fault("unchanging", "the head is in no optimizer")
def group_left_out_of_optimizer():
    """The head's parameter group is built, but never put in the list for the optimizer.

    https://github.com/zjunlp/HVPNeT/issues/5
    """
    model = DDP(Net())
    groups = {part: [p for name, p in model.named_parameters() if part in name] for part in ("body", "head")}
    train(model, torch.optim.AdamW([{"params": groups["body"], "lr": 0.01}]))


@fault("unchanging", "the optimizer holds the weights from before sharding")
def optimizer_made_before_sharding():
    """The optimizer is made first, and FSDP then replaces the weights that it holds.

    https://github.com/huggingface/accelerate/issues/3256
    """
    model = Net()
    optimizer = sgd(model)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    train(model, optimizer)


@fault("unchanging", "a weight was replaced after the optimizer was made, and is in no optimizer")
def weight_replaced_after_optimizer():
    """A late initialisation assigns a new Parameter, while the optimizer keeps the old one.

    https://github.com/openvinotoolkit/nncf/pull/327
    """
    net = Net()
    optimizer = sgd(net)
    net.body.weight = nn.Parameter(torch.randn(16, 8) / 4)
    train(DDP(net), optimizer)


@fault("unchanging", "the body gets no gradient through a reentrant checkpoint")
def checkpoint_cuts_gradient():
    """No input of a reentrant checkpoint needs a gradient, so the weights inside it get none.

    https://github.com/microsoft/LoRA/issues/120
    """

    class Checkpointed(Net):
        def forward(self, x):
            return self.head(checkpoint(self.body, x, use_reentrant=True).tanh())

    train(*replicated(Checkpointed(), find_unused_parameters=True))


@fault("one-file", "every rank saves best.pt")
def every_rank_saves_checkpoint():
    """All ranks call torch.save on one path after each epoch.

    https://github.com/kakaobrain/scrl/issues/5
    """
    model, optimizer = replicated()
    for step, (x, y) in enumerate(batches(), 1):
        update(optimizer, cross_entropy(model(x), y))
        if step % 16 == 0:
            torch.save(model.module.state_dict(), "best.pt")


@fault("one-file", "every rank appends to scalars.json")
def every_rank_appends_scalars():
    """All ranks add their own loss to one file of scalars, with nothing to tell them apart.

    https://github.com/open-mmlab/mmengine/pull/124
    """
    model, optimizer = replicated()
    for step, (x, y) in enumerate(batches()):
        loss = cross_entropy(model(x), y)
        update(optimizer, loss)
        with open("scalars.json", "a") as file:
            print(json.dumps({"step": step, "loss": loss.item()}), file=file)


@fault("one-file", "every rank writes results.json")
def every_rank_writes_results():
    """When training ends, each rank writes its own results over those of the others.

    https://github.com/facebookresearch/d2go/pull/309
    """
    model, optimizer = replicated()
    train(model, optimizer)
    with torch.no_grad():
        losses = [cross_entropy(model(x), y).item() for x, y in split(shuffle=False)]
    Path("results.json").write_text(json.dumps(losses))


@fault("unlike-start", "the DistributedSampler's seed differs by rank")
def sampler_seed_differs():
    """Each rank seeds its sampler differently, so their shares overlap and some samples are never seen.

    https://github.com/NVlabs/LongLive/issues/71
    """
    train(*replicated(), batches(split(seed=1234 * dist.get_rank())))


@fault("unlike-start", "the data set's order differs by rank")
def data_set_shuffled_per_rank():
    """Each rank shuffles the records in its own way before the sampler splits them by index.

    https://github.com/QwenLM/Qwen3-VL/pull/1971
    """
    records = list(dataset())
    random.Random(dist.get_rank()).shuffle(records)  # stands for no seed, and repeats from run to run
    train(*replicated(), batches(split(records)))


@fault("unlike-start", "the ranks run different versions of recipe.py")
def code_edited_during_start():
    """A source file is edited between two ranks' imports of it (the reporter's job crashed, this one does not).

    https://github.com/pytorch/pytorch/issues/19559
    """
    path = Path("recipe.py").resolve()
    for reader, scale in enumerate(("1.0", "0.125")):
        if dist.get_rank() == 0:
            path.write_text(f"def prepare(x):\n    return x * {scale}\n")
        dist.barrier()
        if dist.get_rank() == reader:
            spec = importlib.util.spec_from_file_location("recipe", path)
            recipe = sys.modules["recipe"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(recipe)
        dist.barrier()
    train(*replicated(), ((recipe.prepare(x), y) for x, y in batches()))


def main():
    function, _, _ = FAULTS[sys.argv[1]]
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    function()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
