"""Unmodified jobs on clusters that pass nothing but the range."""

import pytest

from tests.lab import networks
from tests.support import FLAGS, JOBS, assert_all_print, write

PORTS = "20000-20999"
TORCH, TENSORFLOW = JOBS / "torch_sum.py", JOBS / "tensorflow_sum.py"
C10D = "--rdzv-backend c10d --rdzv-endpoint $HEAD_ADDR"
CLUSTERS = {
    "firewall": networks.few_ports_open,
    "nat": lambda lab: networks.behind_nat(lab, forwarded=PORTS),
    "lookalikes": lambda lab: networks.behind_nat(lab, same_inside=True, forwarded=PORTS),
}
COMMANDS = {
    "torchrun": f"trainwire exec -- torchrun {FLAGS} {TORCH}",
    "c10d": f"trainwire exec -- torchrun --nnodes 2 {C10D} {TORCH}",
    "elastic": f"trainwire exec -- torchrun --nnodes 1:2 {C10D} {TORCH}",
    "tensorflow": f"trainwire exec {FLAGS} -- python {TENSORFLOW}",
    "run": f"trainwire run {FLAGS} {TORCH}",
    "run-torchrun": f"trainwire run -- torchrun {FLAGS} {TORCH}",
    "connect": f"RANK=$NODE_RANK WORLD_SIZE=2 MASTER_ADDR=$HEAD_ADDR python {TORCH} --connect",
}
IN_CI = {("lookalikes", "c10d"), ("nat", "tensorflow"), ("nat", "run-torchrun")}
LISTENERS = """
import psutil, torch.distributed as dist
from trainwire import NetworkConfig, RunConfig, ScalingConfig
from trainwire.torch import TorchTrainer

def train():
    group = dist.new_group(backend="gloo")
    return [each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"]

config = RunConfig(network=NetworkConfig(ports="20000-20009"))
ports = TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=config).fit().return_value
assert len(ports) == 3 and all(20000 <= port <= 20009 for port in ports), ports
"""
RAY_TRAIN = f"""
import runpy, trainwire.ray
from ray.train import ScalingConfig
from ray.train.tensorflow import TensorflowTrainer
from ray.train.torch import TorchTrainer

def make_group():
    import torch.distributed as dist
    dist.barrier(dist.new_group(backend="gloo"))

def add_ranks():
    runpy.run_path("{TENSORFLOW}")

scaling = ScalingConfig(num_workers=2, placement_strategy="SPREAD")
TorchTrainer(make_group, torch_config=trainwire.ray.TorchConfig(), scaling_config=scaling).fit()
TensorflowTrainer(add_ranks, tensorflow_config=trainwire.ray.TensorflowConfig(), scaling_config=scaling).fit()
"""


@pytest.mark.parametrize(
    ("cluster", "command"),
    [
        pytest.param(cluster, command, marks=() if (cluster, command) in IN_CI else pytest.mark.slow)
        for cluster in CLUSTERS
        for command in COMMANDS
    ],
)
def test_trains_with_the_range_and_nothing_else(lab, cluster, command):
    CLUSTERS[cluster](lab)
    started = lab.start_each(COMMANDS[command], TRAINWIRE_PORTS=PORTS)
    assert_all_print([process.wait(60) for process in started], "SUM 3 of 2")


def test_a_trainers_store_and_every_group_listen_in_the_range(lab):
    result = lab.host("node").run(["python", "-c", LISTENERS])
    assert result.code == 0, result.output


@pytest.mark.slow
@pytest.mark.parametrize("script", [TORCH, TENSORFLOW], ids=["torch", "tensorflow"])
def test_run_trains_on_ray_through_a_firewall(lab, script):
    head, _ = networks.few_ports_open(lab)
    lab.start_ray()
    assert_all_print([head.run(f"trainwire run --workers 2 --ports {PORTS} {script}")], "SUM 3 of 2")


@pytest.mark.slow
def test_ray_trains_own_trainers_train_through_a_firewall(lab):
    head, _ = networks.few_ports_open(lab)
    lab.start_ray()
    script = write(head.folder / "job.py", RAY_TRAIN)
    assert_all_print([head.start(["python", script], TRAINWIRE_PORTS=PORTS).wait(240)], "SUM 3 of 2")
