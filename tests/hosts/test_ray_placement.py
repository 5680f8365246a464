import json
import re

import pytest

from tests.lab import Lab, networks, unavailable
from tests.support import eventually, json_in, require, write

PRELUDE = """
import json, os, socket, threading, time, ray, trainwire
from trainwire._supervisor.trainer import Trainer
ray.init()

def hosts(**scaling):
    with trainwire.WorkerGroup(**scaling) as group:
        assert group.execute(socket.gethostname) == [worker.metadata.hostname for worker in group.workers]
        return " ".join(worker.metadata.hostname for worker in group.workers)
"""


@pytest.fixture(scope="module")
def cluster():
    require(not unavailable(), unavailable())
    with Lab() as lab:
        networks.lan(lab, 3)[2].ray_options = ["--labels=zone=b", '--resources={"disk": 1}']
        lab.start_ray(cpus=4)
        yield lab


def start(lab, body):
    script = write(lab.hosts[0].path("/mnt/main.py"), body)
    script.write_text(PRELUDE + script.read_text())
    return lab.hosts[0].start(["python", "/mnt/main.py"])


def succeed(lab, body):
    result = start(lab, body).wait()
    assert result.code == 0, result.output
    return result.output


def test_workers_land_where_plan_said(cluster):
    head = cluster.hosts[0]
    plans = [json_in(head.sh(f"trainwire plan --workers 3 --strategy {how} --json")) for how in ("PACK", "SPREAD")]
    output = succeed(
        cluster,
        """
        picky = {"label_selector": [{}, {"zone": "b"}], "exclude_head": True}
        print(json.dumps({"hosts": [
            hosts(num_workers=3), hosts(num_workers=3, placement_strategy="SPREAD"),
            hosts(num_workers=2, placement_strategy="SPREAD", **picky),
        ]}))
        """,
    )
    planned = [" ".join(host["name"] for host in plan["hosts"] for _ in host["ranks"]) for plan in plans]
    assert json_in(output)["hosts"] == [*planned, "node2 node3"]
    assert planned == ["node1 node1 node1", "node1 node2 node3"]
    assert output.count("all workers share one host, though there is room on node2 and node3") == 1
    refused = head.run("trainwire plan --workers 2 --resource disk=1")
    assert refused.code == 1
    assert re.search(r"node3 +10.77.0.3 +4 of 4 +1 of 1", refused.output)
    assert "need 2 disk; the cluster has 1 disk. --workers 1 fits." in refused.output


def test_what_can_never_fit_is_refused_and_what_is_only_busy_is_waited_for(cluster):
    body = """
        try:
            hosts(num_workers=50, placement_strategy="STRICT_SPREAD", resources_per_worker={"CPU": 0.1})
        except trainwire.ControllerError as error:
            print(error)
        other = ray.util.placement_group([{"disk": 1}])
        other.wait()
        time.sleep(0.3)
        try:
            hosts(resources_per_worker={"disk": 1}, placement_timeout_s=1)
        except trainwire.ControllerError as error:
            print(error)
        threading.Timer(4, ray.util.remove_placement_group, [other]).start()
        print("at last", hosts(resources_per_worker={"disk": 1}))
    """
    output = succeed(cluster, body)
    assert "STRICT_SPREAD needs 50 hosts with 0.1 CPU; the cluster has 3. SPREAD fits." in output
    assert "Still no room after 1 s (placement_timeout_s)." in output
    assert re.search(r"waiting up to 179\d s for room .* has 0 disk free. The rest is in use", output)
    assert "at last node3" in output


@pytest.mark.slow
def test_a_checkpoint_that_a_host_cannot_see_is_fetched_when_it_is_opened(cluster):
    body = """
        import pathlib, tempfile
        def train():
            for size in (10, 9_000_000):
                with tempfile.TemporaryDirectory() as folder:
                    pathlib.Path(folder, os.environ["NAME"]).write_bytes(bytes(size))
                    trainwire.report({}, trainwire.Checkpoint.from_directory(folder))
            copies = [one.checkpoint.to_directory() for one in trainwire.get_all_reported_checkpoints()]
            return [os.path.getsize(f"{copy}/weights") for copy in copies]

        run = trainwire.RunConfig(None, "/mnt/runs", worker_runtime_env={"env_vars": {"NAME": "weights"}})
        result = Trainer(train, scaling_config=trainwire.ScalingConfig(exclude_head=True), run_config=run).fit()
        print(json.dumps({"sizes": result.return_value}))
    """
    assert json_in(succeed(cluster, body)) == {"sizes": [10, 9_000_000]}


@pytest.mark.slow
def test_sigterm_to_a_driver_on_ray_reaches_workers_that_use_ray(cluster):
    body = """
        driver = os.getpid()
        def train():
            assert ray.is_initialized() and not trainwire.get_preemption_info()
            trainwire.collective.barrier()  # so that the driver knows that the workers are running
            os.kill(os.getpid(), 15)  # Ray's own handler would exit
            os.kill(driver, 15)
            while not trainwire.get_preemption_info():
                time.sleep(0.05)
            print("warned")

        Trainer(train).fit()
        print("went on")
    """
    result = start(cluster, body).wait()
    assert (result.code, "warned" in result.output, "went on" in result.output) == (15, True, False), result.output


def test_rays_private_names_are_where_we_look_and_a_run_goes_on_without_them(cluster):
    body = """
        import types, ray.data
        from trainwire._hosts.ray import cluster as view

        assert view.is_jobs_own_driver() and view.free_resources()
        assert ray._private.state.state.get_draining_nodes() == {}
        assert ray.data.range(1).streaming_split(1)[0]._coord_actor

        def join_without_the_private_argument():
            import importlib
            from trainwire._agent.worker.ray_link import join_cluster

            def init(**given):
                if "_node_ip_address" in given:
                    raise RuntimeError("Unknown keyword argument(s): _node_ip_address")
                return real(**given)

            module = importlib.import_module("ray")
            real, module.init = module.init, init
            join_cluster()
            return module.is_initialized()

        public = ("get_runtime_context", "nodes", "util")
        view.ray = types.SimpleNamespace(**{name: getattr(ray, name) for name in public})
        with trainwire.WorkerGroup(1) as group:
            print("joined:", group.execute(join_without_the_private_argument))
    """
    assert "joined: [True]" in succeed(cluster, body)


@pytest.mark.slow
def test_a_cluster_with_an_autoscaler_is_shown_the_demand_and_waited_for(cluster):
    def add_host(number, *options):
        cluster.plug(host := cluster.host(f"node{number}"), "eth0", "lan", f"10.77.0.{number}/24")
        host.env["RAY_NODE_TYPE_NAME"] = "workers"  # as the autoscaler and KubeRay start their nodes
        host.ray_options = list(options)
        cluster.join_ray(host)

    add_host(4)
    body = """
        def show_demand():
            groups = ray.util.placement_group_table
            while not (pending := [g["bundles"] for g in groups().values() if g["state"] == "PENDING"]):
                time.sleep(0.1)
            print("demand", json.dumps(pending), flush=True)

        threading.Thread(target=show_demand, daemon=True).start()
        print("at last", hosts(resources_per_worker={"rare": 1}))
    """
    driver = start(cluster, body)
    eventually(lambda: "for the autoscaler" in driver.output and "demand" in driver.output)
    assert json.loads(re.search("demand (.*)", driver.output)[1]) == [{"0": {"CPU": 1, "rare": 1}}]
    add_host(5, '--resources={"rare": 1}')
    assert "at last node5" in driver.wait().output
