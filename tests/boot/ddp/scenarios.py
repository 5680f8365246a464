"""What the ranks do. Each function runs on all ranks of a fresh default group, and asserts for itself."""

import copy
import gc
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from trainwire._boot._trainwire_activity import waits_in
from trainwire._boot._trainwire_hooks import ddp_installer
from trainwire.torch._trainer import Torch

CPU = torch.device("cpu")


def wrap(module, fast="1", compress="", every="", **options):
    variables = {"TRAINWIRE_FAST_DDP": fast, "TRAINWIRE_COMPRESS": compress, "TRAINWIRE_SYNC_EVERY": str(every)}
    with ddp_installer().on_by_default(variables):
        return DistributedDataParallel(copy.deepcopy(module), **options)


def begun():
    return sys.modules["_trainwire_ddp"].begun


def network(width=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def loss_of(model, step, width=64):
    inputs = torch.randn(8, width, generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))
    return (model(inputs) - inputs).square().mean()


def train(model, steps, first=0, rate=0.5):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for step in range(first, first + steps):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
    return weights_of(model)


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def gathered(tensor):
    own = tensor.reshape(-1).contiguous().view(torch.uint8)
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, own)
    return [one.view(tensor.dtype) for one in everyone]


def is_same_on_all_ranks(tensor):
    return all(torch.equal(one, tensor.reshape(-1)) for one in gathered(tensor))


class Branches(nn.Module):
    """Side by side, so that a branch's gradient has one rounding error to its name and not a chain of them."""

    def __init__(self, branches, is_sparse):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape, dtype=getattr(torch, dtype)) for shape, dtype in branches)
        self.table = nn.Embedding(20, 3, sparse=True) if is_sparse else None

    def forward(self, seed, unused):
        generator = torch.Generator().manual_seed(seed)
        terms = [
            (weight * torch.randn(weight.shape, generator=generator, dtype=weight.dtype)).real.double().sum()
            for index, weight in enumerate(self.weights)
            if index not in unused
        ]
        if self.table:
            terms.append(self.table(torch.randint(20, (4,), generator=generator)).square().sum())
        return sum(terms)


def gradients_match(branches, is_sparse, options, accumulates, sets_to_none, is_shared):
    if torch.__version__ < "2.13":  # Gloo in 2.4 cannot broadcast complex weights
        branches = [(shape, dtype.replace("complex", "float")) for shape, dtype in branches]
    module, rank, size = Branches(branches, is_sparse), dist.get_rank(), dist.get_world_size()

    def gradients(fast):
        model, seen = wrap(module, fast, **options), []
        for step in range(3):
            skips = options["find_unused_parameters"] and len(branches) > 1
            unused = {0, (rank + step) % len(branches)} - {1} if skips else set()
            model.zero_grad(sets_to_none)
            if accumulates:
                with model.no_sync():
                    model(1000 + 10 * step + rank, unused).backward()
            model(10 * step + rank, unused).backward()
            seen += [None if one.grad is None else one.grad.to_dense().clone() for one in model.parameters()]
        return seen

    plain = gradients("0")
    assert begun() == 0
    ours, again = gradients("1"), gradients("1")
    assert (begun() > 0) == is_shared
    for expected, gradient, repeated in zip(plain, ours, again, strict=True):
        assert (gradient is None) == (expected is None)
        if gradient is not None:
            # Each addition rounds a partial sum, which the inputs keep below about 8.
            tolerance = 8 * size * torch.finfo(gradient.dtype).eps if size > 2 else 0
            torch.testing.assert_close(gradient, expected, rtol=0, atol=tolerance)
            assert torch.equal(gradient, repeated)
            assert is_same_on_all_ranks(gradient)


def buckets_do_not_matter():
    unbroken = train(wrap(network()), 4)
    restarted = wrap(network())
    train(restarted, 2)
    assert torch.equal(train(wrap(restarted.module, bucket_cap_mb=0.001), 2, first=2), unbroken)


def uneven_inputs():
    for divides in (True, False):
        results = []
        for model in (wrap(network(), "0"), wrap(network(), bucket_cap_mb=0.001)):
            with model.join(divide_by_initial_world_size=divides):
                train(model, 2 + dist.get_rank())
            results.append(weights_of(model))
        torch.testing.assert_close(*results)
    assert begun()


def own_hooks():
    expected = wrap(network(), "0")
    expected.register_comm_hook(None, default_hooks.fp16_compress_hook)
    python, builtin, late = wrap(network()), wrap(network()), wrap(network())
    python.register_comm_hook(None, default_hooks.fp16_compress_hook)
    builtin._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    weights = train(expected, 2)
    assert torch.equal(train(python, 2), weights)
    assert torch.equal(train(builtin, 2), weights)
    assert begun() == 0
    with pytest.raises(RuntimeError, match="only be called once"):
        python.register_comm_hook(None, default_hooks.allreduce_hook)

    train(late, 2, rate=0)
    late.register_comm_hook(None, default_hooks.fp16_compress_hook)
    assert torch.equal(train(late, 2), weights)


def copies_and_several_models():
    def gradients(fast):
        first, second = wrap(network(), fast), wrap(network(), fast)
        for step in range(3):
            loss_of(nn.Sequential(first, second), step).backward()
        return [one.grad for one in (*first.parameters(), *second.parameters())]

    torch.testing.assert_close(gradients("1"), gradients("0"))
    model = wrap(network())
    if dist.get_rank() == 0:  # as for a moving average
        copy.deepcopy(model)
    pickled = pickle.dumps(model)
    assert b"trainwire" not in pickled
    torch.testing.assert_close(train(pickle.loads(pickled), 2), train(model, 2))

    dist.barrier()
    assert shutil.disk_usage("/dev/shm").used
    dist.barrier()
    del model
    sys.modules["_trainwire_ddp.reduction"].background.come_to_rest()
    gc.collect()
    dist.barrier()
    assert not shutil.disk_usage("/dev/shm").used


def compiled():
    expected = train(wrap(network(), "0"), 3)
    torch.testing.assert_close(train(torch.compile(wrap(network()), backend="aot_eager"), 3), expected)
    model = wrap(network())
    backward = torch.compile(lambda loss: loss.backward(), backend="eager")
    backward(loss_of(model, 0))
    assert is_same_on_all_ranks(model.module[0].weight.grad)
    assert begun() == 4


def new_group_and_world():
    model, folder = wrap(network()), [os.environ["TMPDIR"] + f"/store{os.getpid()}"]
    train(model, 2)
    model._update_process_group(dist.new_group())
    before = begun()
    assert is_same_on_all_ranks(train(model, 2))
    assert begun() == before

    rank = dist.get_rank()
    dist.broadcast_object_list(folder)
    dist.barrier()
    dist.destroy_process_group()
    if rank:
        dist.init_process_group("gloo", f"file://{folder[0]}", rank=rank - 1, world_size=3)
        torch.testing.assert_close(train(wrap(network()), 2), train(wrap(network(), "0"), 2))
        assert begun() > before


def steps_aside(subgroup=False, width=64):
    group = dist.new_group() if subgroup else None
    for _ in range(2):
        model = DistributedDataParallel(network(width), process_group=group)
        loss_of(model, 0, width).backward()
        assert is_same_on_all_ranks(model.module[0].weight.grad)
    assert "_trainwire_ddp" not in sys.modules or begun() == 0


def a_rank_dies(victim):
    model = wrap(network())
    train(model, 2)
    dist.barrier()
    if dist.get_rank() == victim:
        reader, writer = os.pipe()
        if not os.fork():  # as a DataLoader's worker, which inherits the sockets
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    started = time.monotonic()
    with pytest.raises(RuntimeError) as caught:
        train(model, 1)
    assert Torch().blames_peer(caught.value), caught.value
    assert time.monotonic() - started < 30  # half the group's timeout


def a_rank_never_arrives(bucket_cap_mb):
    model, others = wrap(network(), bucket_cap_mb=bucket_cap_mb), dist.new_group()
    train(model, 2)
    dist.group.WORLD._get_backend(CPU)._set_default_timeout(timedelta(seconds=1))
    if dist.get_rank() == 0:
        seen, main = [], threading.get_ident()
        threading.Timer(0.5, lambda: seen.append(waits_in(sys._current_frames()[main]))).start()
        started = time.process_time()
        with pytest.raises(RuntimeError, match="Timed out waiting 1000ms for recv of gradients from rank 1"):
            train(model, 1)
        assert time.process_time() - started < 0.5
        assert seen == ["backward"]
        assert not sys.modules["_trainwire_ddp"].recent[-1].is_done
    dist.barrier(others)


def exits_from_a_signal_handler():
    """Python runs a handler at its first chance, which during a backward pass is now the hook."""
    model = wrap(network())
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
    sys.setprofile(lambda frame, *_: frame.f_code.co_name == "reduce" and signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(SystemExit, match="7"):
        train(model, 1)


def bytes_on_loopback():
    dist.barrier()
    with open("/proc/net/dev") as file:
        return next(int(line.split()[1]) for line in file if "lo:" in line)


def fewer_bytes(fast, most, **setting):
    """Learns the identity, which takes most directions of each layer."""

    def run(model, steps):
        optimizer = torch.optim.Adam(model.parameters(), 0.003)
        random_state = torch.get_rng_state()
        for step in range(steps):
            if step == steps - 20:
                before = bytes_on_loopback()
            optimizer.zero_grad()
            (loss := loss_of(model, step, 128)).backward()
            optimizer.step()
        assert torch.equal(random_state, torch.get_rng_state())
        return bytes_on_loopback() - before, loss.item()

    exact_bytes, _ = run(wrap(network(128), fast), 22)
    model = wrap(network(128), fast, **setting)
    sent, loss = run(model, 60)
    assert sent < most * exact_bytes, sent / exact_bytes
    assert loss < 0.7 * loss_of(network(128), 59, 128).item()
    assert is_same_on_all_ranks(weights_of(model))


def compressed_means_are_close():
    """PowerSGD loses nothing of a gradient whose rank is low."""
    for compress in ("fp16", "powersgd"):
        models = wrap(network(), "0"), wrap(network(), compress=compress)
        inputs = torch.randn(1, 64, generator=torch.Generator().manual_seed(dist.get_rank()))
        for step in range(14):
            for model in models:
                model.zero_grad()
                overflows = step == 11 and dist.get_rank() == 1
                (model(inputs).square().sum() * (torch.inf if overflows else 1)).backward()
        torch.testing.assert_close(*([one.grad for one in model.parameters()] for model in models), atol=0.02, rtol=0)


def outer_steps(hosts):
    """With a gradient of rank + 1 and a rate of 1, every weight can be worked out by hand."""
    rank = dist.get_rank()
    neighbours = [other for other, host in enumerate(hosts) if host == hosts[rank]]
    pace, mean_pace = sum(neighbours) / len(neighbours) + 1, (len(hosts) + 1) / 2
    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)

    def step(model, optimizer, scale=1.0):
        model.zero_grad()
        (model(torch.tensor([rank + 1.0])) * scale).backward()
        if not optimizer:
            model.module.weight.data -= model.module.weight.grad
        elif model.module.weight.grad.isfinite().all():  # as a loss scaler does
            optimizer.step()
        dist.barrier()  # a host that waited for the others' outer step would hang here
        return -model.module.weight.item()

    model = wrap(module, every=2)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    outer = sys.modules["_trainwire_ddp.hook"]
    first, second = 2 * mean_pace, 2 * mean_pace * (1 + outer.OUTER_RATE * (1 + outer.OUTER_MOMENTUM))
    assert [step(model, optimizer) for _ in range(4)] == pytest.approx([pace, first, first + pace, second])
    step(model, optimizer)
    step(model, optimizer, torch.inf if rank == 0 else 1.0)
    assert not is_same_on_all_ranks(weights_of(model))
    step(model, optimizer)
    assert is_same_on_all_ranks(weights_of(model))

    by_hand = wrap(module, every=2)
    assert [step(by_hand, None) for _ in range(3)] == pytest.approx([pace, 2 * pace, first + pace])

    joined = wrap(network(), every=2)
    with joined.join():
        train(joined, 3 + rank)
    assert is_same_on_all_ranks(weights_of(joined))


def one_host_has_nothing_to_compress():
    assert torch.equal(train(wrap(network(), compress="fp16"), 2), train(wrap(network(), "0"), 2))
    assert begun()
