import os
import random
import sys
from datetime import timedelta

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainwire
from trainwire._agent.resources import usable_cpus, visible_gpus
from trainwire._net.probe.sockets import reserve_ports
from trainwire.torch import get_device, get_devices, prepare_data_loader, prepare_model


def problem():
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(128, 8), torch.randn(128, 1))
    return data, nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


def descend(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def train_in_parallel():
    data, model = problem()
    weights = descend(prepare_model(model), prepare_data_loader(DataLoader(data, batch_size=8, num_workers=2)))
    if get_device().type == "cpu" and dist.get_world_size() > 1:
        assert sys.modules["_trainwire_ddp"].begun == 24  # each step's gradients went through shared memory
    return weights


def alone(batch_size):
    data, model = problem()
    return descend(model, DataLoader(data, batch_size=batch_size))


def test_two_workers_end_with_the_weights_of_one_process_on_the_doubled_batch(fit):
    weights = fit(train_in_parallel).return_value
    torch.testing.assert_close(weights, alone(16))
    assert not torch.allclose(weights, alone(8), atol=1e-3)


@pytest.mark.skipif(not (torch.cuda.is_available() and visible_gpus()), reason="needs a GPU")
@pytest.mark.parametrize(("workers", "share"), [(1, 1), (2, 0.5)], ids=["nccl", "shared with gloo"])
def test_training_on_a_gpu_matches_the_cpu(fit, workers, share):
    weights = fit(train_in_parallel, workers, use_gpu=True, resources_per_worker={"GPU": share}).return_value
    torch.testing.assert_close(weights, alone(8 * workers), atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """What each of three local workers sees."""
    reserved = reserve_ports(3)
    ports = [sock.getsockname()[1] for sock in reserved]

    def look_around():
        context, later = trainwire.get_context(), dist.new_group(backend="gloo")
        view = {
            "env": dict(os.environ),
            "ranks": (context.get_world_rank(), context.get_local_rank(), context.get_node_rank(), dist.get_rank()),
            "sizes": (context.get_world_size(), context.get_local_world_size(), dist.get_world_size()),
            "devices": (get_device(), get_devices()),
            "threads": torch.get_num_threads(),
            "random": (random.random(), np.random.rand(), torch.rand(1).item()),
            "listening": {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"},
            "is_gloo": isinstance(later._get_backend(torch.device("cpu")), dist.ProcessGroupGloo),
        }
        # A group of its own on another port, as for sending weights to an inference server.
        own = next(dist.rendezvous(f"tcp://127.0.0.1:{ports[dist.get_rank()]}", 0, 1, timeout=timedelta(seconds=20)))[0]
        view["own_port"] = own.port in ports
        dist.destroy_process_group()
        dist.init_process_group("gloo")  # as a script written for torchrun would
        views = [None] * 3
        dist.all_gather_object(views, view)
        return views

    scaling, run = trainwire.ScalingConfig(num_workers=3), trainwire.RunConfig("look", tmp_path_factory.mktemp("runs"))
    return trainwire.torch.TorchTrainer(look_around, scaling_config=scaling, run_config=run).fit().return_value


def test_workers_know_their_place_and_have_torchruns_variables(workers):
    for rank, view in enumerate(workers):
        assert (view["ranks"], view["sizes"]) == ((rank, rank, 0, rank), (3, 3, 3))
        assert view["devices"] == (torch.device("cpu"), [torch.device("cpu")])
        expected = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3, "GROUP_RANK": 0}
        assert {name: int(view["env"][name]) for name in expected} == expected
        assert view["env"]["MASTER_ADDR"] == "127.0.0.1"


def test_one_host_opens_no_outside_port(workers):
    assert [view["listening"] for view in workers] == [{"127.0.0.1"}] * 3


def test_threads_follow_the_share_of_the_cpus(workers):
    assert {view["threads"] for view in workers} == {max(1, int(usable_cpus() / 3))}


def test_forked_workers_do_not_share_random_numbers(workers):
    assert all(len(set(draws)) == 3 for draws in zip(*(view["random"] for view in workers), strict=True))


def test_pinned_groups_are_still_gloo_groups(workers):
    assert all(view["is_gloo"] for view in workers)


def test_a_function_may_start_a_store_of_its_own(workers):
    assert all(view["own_port"] for view in workers)
