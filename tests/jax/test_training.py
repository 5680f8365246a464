import sys

import pytest

from tests.lab import networks
from tests.loops import attempt
from tests.support import FLAGS, JOBS, assert_all_print, events_of, write
from trainwire import FailureConfig, RunConfig, ScalingConfig, report
from trainwire._cli.main import main
from trainwire.jax import JaxTrainer
from trainwire.jax._script import claim

SCRIPT = JOBS / "jax_sum.py"
PROXY = {"http_proxy": "http://10.77.0.1:3128", "https_proxy": "http://10.77.0.1:3128"}
TRAINER = """
    from trainwire import ScalingConfig
    from trainwire.jax import JaxTrainer

    def train():
        import jax
        from jax.experimental.multihost_utils import process_allgather
        return process_allgather(jax.process_index() + 1).sum().item()

    print("SUM", JaxTrainer(train, scaling_config=ScalingConfig(num_workers=2)).fit().return_value)
"""


def test_exec_on_one_host_and_connect_on_the_other_sum_where_every_guess_is_wrong(lab):
    networks.hostile(lab)
    either = f"[ $NODE_RANK = 1 ] || exec trainwire exec -- python {SCRIPT}; python {SCRIPT} --connect"
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "node1", **PROXY}
    results = lab.run_each(f"export RANK=$NODE_RANK; {either}", **job)
    assert_all_print(results, "SUM 3 of 2")
    assert "proxy" not in results[0].output


@pytest.mark.slow
def test_under_torchrun_with_two_ranks_a_host(lab):
    networks.hostile(lab)
    assert_all_print(lab.run_each(f"trainwire exec -- torchrun {FLAGS} --nproc-per-node 2 {SCRIPT}"), "SUM 10 of 4")


@pytest.mark.slow
def test_the_trainer_and_run_on_ray(lab):
    head, _ = networks.hostile(lab)
    lab.start_ray()
    assert "SUM 3" in head.sh(f"python {write(head.folder / 'job.py', TRAINER)}")
    assert head.sh(f"trainwire run --workers 2 {SCRIPT}").count("SUM 3 of 2") == 2


def test_run_starts_a_script_that_initializes_for_itself(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["run", "--workers", "2", "--storage-path", str(tmp_path), str(SCRIPT)]) == 0
    assert capsys.readouterr().out.count("SUM 3 of 2") == 2


def test_the_trainer_averages_gradients_and_restarts_after_blaming_the_rank_that_died(tmp_path):
    class MadeOnImport:
        def __reduce__(self):
            return eval, ("__import__('jax').numpy.ones(1)",)

    def train(config):
        import os
        import signal

        import jax

        gradient = jax.pmap(lambda x: jax.lax.pmean(jax.grad(lambda w: (w * x) ** 2)(1.0), "all"), "all")
        mine = config["one"] + jax.process_index()
        report({"gradient": gradient(mine).addressable_data(0)})
        if jax.process_index() == 1 and attempt() == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        gradient(mine).block_until_ready()

    config = RunConfig("run", tmp_path, failure_config=FailureConfig(1))
    scaling = ScalingConfig(num_workers=2)
    result = JaxTrainer(
        train, train_loop_config={"one": MadeOnImport()}, scaling_config=scaling, run_config=config
    ).fit()
    assert [(event["kind"], event["rank"]) for event in events_of(result.path, "failure")] == [("killed", 1)]
    assert [event["metrics"] for event in events_of(result.path, "report")] == [{"gradient": [5.0]}] * 4


@pytest.mark.parametrize(
    ("source", "is_jax"),
    [
        ("import jax.numpy as jnp\nimport tensorflow as tf", True),
        ("from jax import grad\nfrom torch.utils.data import DataLoader", True),
        ("import jax, torch\ntorch.distributed.init_process_group()", False),
        ("import jaxtyping", False),
    ],
)
def test_a_script_that_only_loads_data_with_another_framework_is_jaxs(source, is_jax):
    assert bool(claim(source, None)) == is_jax
