"""The Ray engine, on hosts where every guess of an address is wrong."""

import json
import re
import signal

import psutil
import pytest

from tests.lab import Lab, networks, unavailable
from tests.support import JOBS, ROOT, apply_printed_fixes, eventually, require, write

PRELUDE = """
import json, os, pathlib, socket, sys, tempfile, time
import trainwire
from trainwire.torch import TorchTrainer

def fit(function, storage="runs", **scaling):
    scaling = trainwire.ScalingConfig(**{"num_workers": 2, "placement_strategy": "STRICT_SPREAD", **scaling})
    return TorchTrainer(function, scaling_config=scaling, run_config=trainwire.RunConfig("run", storage)).fit()

def gathered(value):
    import torch.distributed as dist
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=dist.new_group(backend="gloo"))
    return values
"""
SUM = 'print("hosts:", fit(lambda: gathered(socket.gethostname()), num_workers=int(os.environ["N"])).return_value)'


@pytest.fixture(scope="module")
def cluster():
    require(not unavailable(), unavailable())
    with Lab() as lab:
        for host in networks.hostile(lab):
            host.env |= dict.fromkeys(["http_proxy", "https_proxy"], "http://10.77.0.1:3128")
        lab.start_ray(cpus=2, gpus=2)
        yield lab


def start(lab, body, **env):
    """The script lies in /mnt, which only the head sees, and has no __main__ guard."""
    head = lab.hosts[0]
    head.sh("mkdir -p /mnt/project")
    script = write(head.path("/mnt/project/main.py"), body)
    script.write_text(PRELUDE + script.read_text())
    return head.start("cd /mnt/project; rm -rf runs; exec python main.py", **env)


def succeed(lab, body, **env):
    result = start(lab, body, **env).wait()
    assert result.code == 0, result.output
    return result.output


def workers_alive(lab):
    return any(host.run("grep -qs 'fork_[s]erver' /proc/[0-9]*/cmdline").code == 0 for host in lab.hosts)


def reservations(lab):
    query = "import ray; ray.init(); print([g['state'] for g in ray.util.placement_group_table().values()])"
    return set(re.findall(r"'([A-Z]+)'", lab.hosts[0].sh(["python", "-c", query]).splitlines()[-1])) - {"REMOVED"}


def test_trains_on_hosts_that_share_no_files(cluster):
    cluster.hosts[0].sh("mkdir -p /mnt/project; echo 'WORD = \"beside\"' >/mnt/project/helper.py")
    body = """
        def train():
            import helper, torch
            rank, resumed = trainwire.get_context().get_world_rank(), trainwire.get_checkpoint()
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, f"shard{rank}").write_bytes(bytes(3_000_000 + rank))
                trainwire.report({}, trainwire.Checkpoint.from_directory(folder))
            sizes = resumed and sorted(path.stat().st_size for path in pathlib.Path(resumed.path).iterdir())
            return gathered([socket.gethostname(), helper.WORD, torch.get_num_threads(), sizes])

        fit(train)
        print(json.dumps(fit(train, resources_per_worker={"CPU": 2}).return_value))
    """
    lines = succeed(cluster, body).splitlines()
    assert lines[0].startswith("trainwire: Ray engine (RAY_ADDRESS is set)")
    assert "trainwire: 2 workers on 2 hosts, over ens1 and ens2 (10.77.0.0/24, MTU 1500)" in lines
    assert json.loads(lines[-1]) == [[name, "beside", 2, [3_000_000, 3_000_001]] for name in ("node1", "node2")]
    assert not workers_alive(cluster)


def test_ray_works_inside_the_training_function(cluster):
    body = """
        import ray
        ray.init(runtime_env={"env_vars": {"FLAVOUR": "mint"}})
        del os.environ["RAY_ADDRESS"]
        stored = ray.put(20)

        @ray.remote(num_cpus=0)
        def taste(number):
            return f"{os.environ['FLAVOUR']} {number + 1}"

        print(fit(lambda: gathered([os.environ["FLAVOUR"], ray.get(taste.remote(ray.get(stored)))])).return_value)
    """
    output = succeed(cluster, body)
    assert "Ray engine (ray.init() was called)" in output
    assert str([["mint", "mint 21"]] * 2) in output


@pytest.mark.slow
def test_a_failure_names_the_remote_host(cluster):
    output = start(cluster, 'fit(lambda: gathered(1 / (os.environ["RANK"] == "0")))').wait().output
    assert "WorkerGroupError: Rank 1 on node2 raised ZeroDivisionError" in output


def test_gpus_that_ray_reserved_lead_to_nccl_and_a_clear_word_on_what_it_cannot_use(cluster):
    assert "(nccl-second-address)" in start(cluster, "fit(print, use_gpu=True)").wait().output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_and_no_reservation_outlives_the_driver(cluster, number):
    driver = start(cluster, 'fit(lambda: (print("asleep"), time.sleep(600)))')
    eventually(lambda: driver.output.count("asleep") == 2)
    assert workers_alive(cluster)
    psutil.Process(driver.process.pid).children()[0].send_signal(number)
    assert driver.wait(30).code != 0
    eventually(lambda: not workers_alive(cluster) and not reservations(cluster), 30)


@pytest.mark.slow
def test_the_example_learns_fashion_mnist_across_hosts(cluster):
    require(cluster.hosts[0].path("/usr/share/datasets/fashion-mnist").is_dir(), "needs dataset-fashion-mnist")
    output = cluster.hosts[0].sh(f"python {ROOT}/examples/fashion_mnist.py --workers 3 --epochs 2")
    assert "3 workers on 2 hosts" in output and "Wrong" not in output
    assert float(output.rpartition("accuracy=")[2]) > 0.7


def test_a_ray_that_is_not_there_is_reported_at_once(lab):
    lab.host("node1")
    output = start(lab, "fit(print)", RAY_ADDRESS="127.0.0.1:6379").wait().output
    assert "Cannot connect to Ray at 127.0.0.1:6379: Connection refused" in output


@pytest.mark.slow
def test_workers_that_are_cut_off_are_explained_and_train_after_the_printed_fix(lab):
    networks.workers_cut_off(lab)
    lab.start_ray()
    output = start(lab, SUM, N="3").wait().output
    assert "NetworkError: Cannot train: node2 and node3 cannot reach each other." in output
    apply_printed_fixes(lab, output)
    assert "hosts: ['node1', 'node2', 'node3']" in succeed(lab, SUM, N="3")


@pytest.mark.slow
def test_the_keras_example_learns_across_hosts_behind_a_proxy(cluster):
    require(cluster.hosts[0].path("/usr/share/datasets/fashion-mnist").is_dir(), "needs dataset-fashion-mnist")
    output = cluster.hosts[0].sh(f"python {ROOT}/examples/keras_cnn.py")
    assert "2 workers on 2 hosts" in output
    assert float(output.rpartition("accuracy=")[2]) > 0.7


@pytest.mark.slow
def test_ray_trains_own_tensorflow_trainer_gets_them_too(cluster):
    body = f"""
        import ray.train.tensorflow, runpy, trainwire.ray
        ray.train.tensorflow.TensorflowTrainer(
            lambda: runpy.run_path("{JOBS / "tensorflow_sum.py"}")["strategy"].num_replicas_in_sync,
            scaling_config=ray.train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD"),
            tensorflow_config=trainwire.ray.TensorflowConfig(),
            run_config=ray.train.RunConfig(storage_path=os.environ["HOME"]),
        ).fit()
    """
    assert "SUM 3 of 2" in succeed(cluster, body)


@pytest.mark.slow
def test_a_one_way_firewall_that_gloo_cannot_cross_is_tried_and_then_explained(lab):
    _, second = networks.lan(lab)
    # Of two hosts, Gloo lets the higher address dial. Ray's own ports on the head stay open.
    head = lab.hosts[0]
    head.ray_options = ["--node-manager-port=6700", "--object-manager-port=6701", "--runtime-env-agent-port=6702"]
    head.ray_options += ["--min-worker-port=10002", "--max-worker-port=10999"]
    networks.only_ports(head, "6379, 6700-6702, 10002-10999")
    lab.start_ray()
    output = start(lab, SUM, N="2").wait().output
    assert "Warning, the job may not start" in output
    assert f"NetworkError: Cannot train: {second.name} cannot reach node1, though the reverse works." in output


@pytest.mark.slow
def test_ray_datas_batches_go_to_the_workers_device(cluster):
    body = """
        import ray.data
        from trainwire._agent.worker.ray_link import default_to_device
        default_to_device(shard := ray.data.from_items([{"x": 1}]).iterator(), "meta")
        print([next(iter(shard.iter_torch_batches(**given)))["x"].device.type for given in ({}, {"device": "cpu"})])
        assert list(shard.iter_torch_batches(collate_fn=len)) == [1]
    """
    assert "['meta', 'cpu']" in succeed(cluster, body)


@pytest.mark.slow
def test_ctrl_c_reaches_a_script_on_ray(cluster):
    head = cluster.hosts[0]
    script = "import time\ntry:\n    time.sleep(1); print('training'); time.sleep(600)\nfinally:\n    print('saved')"
    driver = head.start(["trainwire", "run", "--backend=grpc", write(head.folder / "saves.py", script)])
    eventually(lambda: "training" in driver.output)
    psutil.Process(driver.process.pid).children()[0].send_signal(signal.SIGINT)
    assert "[rank 0] saved" in driver.wait().output
