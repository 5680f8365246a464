"""The same command on each host of a lab. Only /mnt is a host's own, so a run stored there is not shared."""

import importlib
import json
import os
import re

import pytest
import yaml

from tests.lab import networks
from tests.lab.joined import SECRET, Pods
from tests.lab.schedulers import start_slurm
from tests.support import FLAGS, JOBS, ROOT, assert_all_print, events_of, eventually, write
from trainwire._hosts.remote.session import LIBRARIES

SAYS_RANK = "import os, sys; print('RANK', os.environ['RANK'], 'of', os.environ['WORLD_SIZE'], *sys.argv[1:])"


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "train.py", SAYS_RANK)


def await_checkpoint(storage, is_wanted=lambda metrics: True):
    def latest():
        stored = [event for log in storage.glob("*/events.jsonl") for event in events_of(log.parent, "checkpoint")]
        return next((event["metrics"] for event in stored[-1:] if is_wanted(event["metrics"])), None)

    return eventually(latest)


@pytest.mark.slow
def test_takes_the_place_of_torchrun_where_host_names_mislead(lab):
    networks.hostile(lab)
    first, second = lab.run_each(f"trainwire run {FLAGS} --master_port=23456 --nproc_per_node=2 {JOBS}/torch_sum.py")
    assert_all_print([first, second], "SUM 10 of 4")
    assert ("[rank 0]" in second.output, "[rank 3]" in second.output) == (False, True)


@pytest.mark.parametrize("secret", [SECRET, ""], ids=["secret, no shared disk", "no secret, shared disk"])
def test_a_host_that_comes_back_rejoins_the_first_one_included(lab, tmp_path, secret):
    first, _ = networks.lan(lab)
    storage = first.path("/mnt/runs") if secret else tmp_path / "runs"
    words = ["--max-restarts=1", f"--storage-path={'/mnt/runs' if secret else storage}", JOBS / "obedient.py", tmp_path]
    pods = Pods(lab, secret)
    pods.start(words)
    for rank in (1, 0):
        step = await_checkpoint(storage)["step"]
        pods.signal(rank, "KILL")
        pods.commands[rank].wait()
        if rank == 0:
            eventually(lambda: "to come back" in pods.commands[1].output)
            assert lab.hosts[1].pids("fork_[s]erver") == []
        pods.start(words)
        await_checkpoint(storage, lambda metrics, step=step: metrics["first"] > step)
    (tmp_path / "finish").touch()
    assert_all_print(pods.wait(), "finished")
    assert len(list(storage.iterdir())) == 1


def test_a_first_host_that_comes_back_without_its_storage_says_so(lab, tmp_path):
    first, _ = networks.lan(lab)
    pods, words = Pods(lab), ["--storage-path=/mnt/runs", JOBS / "obedient.py", tmp_path]
    pods.start(words)
    await_checkpoint(first.path("/mnt/runs"))
    pods.signal(0, "KILL")
    pods.commands[0].wait()
    first.sh("mv /mnt/runs /mnt/lost")
    (tmp_path / "finish").touch()
    assert_all_print([pods.start(words).wait()], "its directory was lost with host 0")


def test_a_connection_that_is_reset_loses_no_line_and_restarts_nothing(lab, tmp_path):
    counter = "import os, sys, time\nn = 0\nwhile not os.path.exists(sys.argv[1]): print(n := n + 1); time.sleep(0.005)"
    first, second = networks.lan(lab)
    pods = Pods(lab)
    leader = pods.start([write(tmp_path / "count.py", counter), tmp_path / "finish"])

    def lines():
        return [int(line[9:]) for line in leader.output.split("\n")[:-1] if line.startswith("[rank 1] ")]

    def port():
        return second.sh("ss -Htn state established dport = 29500").split()[2:3]

    eventually(lines)
    (before,) = port()
    first.firewall(f"tcp sport {before.rpartition(':')[2]} reject with tcp reset")
    eventually(lambda: port() not in ([], [before]))
    seen = len(lines())
    eventually(lambda: len(lines()) > seen + 20)
    (tmp_path / "finish").touch()
    assert_all_print(pods.wait(), "finished")
    assert lines() == list(range(1, len(lines()) + 1))


def test_sigterm_to_a_later_host_is_a_preemption_and_a_spare_takes_over(lab, tmp_path):
    storage = networks.lan(lab, 3)[0].path("/mnt/runs")
    pods = Pods(lab)
    pods.start(["--workers=2", "--name=run", "--storage-path=/mnt/runs", JOBS / "obedient.py", tmp_path])
    await_checkpoint(storage)
    pods.signal(1, "TERM")
    first = await_checkpoint(storage, lambda metrics: metrics["first"])["first"]
    warned = [
        event["metrics"]["step"] for event in events_of(storage / "run", "checkpoint") if event["metrics"]["warned"]
    ]
    assert (warned, events_of(storage / "run", "worker_started")[-1]["host"] != "node2") == ([first - 1], True)
    pods.signal(0, "INT")
    assert [result.code for result in pods.wait()][::2] == [130, 130]


def test_every_host_exits_with_the_runs_failure(lab, tmp_path):
    script = write(tmp_path / "train.py", "import os; assert os.environ['RANK'] == '0', 'bad batch'")
    networks.lan(lab)
    for result in lab.run_each(f"trainwire run {FLAGS} {script}"):
        assert (result.code, "Rank 1 on node2 raised AssertionError: bad batch" in result.output) == (1, True)


def test_with_a_secret_a_host_that_lacks_the_script_is_sent_it(lab):
    first, _ = networks.lan(lab)
    first.sh(f'mkdir /mnt/work; echo "{SAYS_RANK}" >/mnt/work/train.py')
    command = f"cd /mnt/work || cd /mnt; trainwire run {FLAGS} train.py"
    assert_all_print(lab.run_each(command, TRAINWIRE_SECRET=SECRET), "RANK 1 of 2")


@pytest.mark.parametrize("secret", [SECRET, ""])
def test_a_trainer_on_every_pod_forms_one_run(lab, tmp_path, secret):
    script = f"""
        import trainwire
        from trainwire._supervisor.trainer import Trainer

        def train():
            context = trainwire.get_context()
            trainwire.report({{"hosts": trainwire.collective.broadcast_from_rank_zero([context.get_world_size()])}})
            print("on node", context.get_node_rank())

        for _ in range(2):
            scaling, run = trainwire.ScalingConfig(num_workers=2), trainwire.RunConfig(storage_path="{tmp_path}/runs")
            print(Trainer(train, scaling_config=scaling, run_config=run).fit().metrics)
    """
    networks.lan(lab)
    command = f"PET_NODE_RANK=$NODE_RANK python {write(tmp_path / 'train.py', script)}"
    results = lab.run_each(command, PET_NNODES="2", PET_MASTER_ADDR="node1", TRAINWIRE_SECRET=secret)
    assert_all_print(results, "[rank 1] on node 1")
    assert [result.output.count("\n{'hosts': [2]}\n") for result in results] == [2, 2]
    assert len(list((tmp_path / "runs").iterdir())) == 2


def test_hosts_without_a_rank_are_led_by_the_one_at_the_endpoint(lab, script):
    networks.lan(lab, 3)
    results = lab.run_each(f"trainwire run --nnodes=3 --rdzv_backend=c10d --rdzv_endpoint=node2 --rdzv_id=7 {script}")
    assert_all_print(results, " of 3")
    assert ["RANK 0" in result.output for result in results] == [False, True, False]


def skypilot(lab):
    return {"SKYPILOT_NODE_IPS": "\n".join(host.address for host in lab.hosts), "SKYPILOT_TASK_ID": "sky-2026_a_1"}


def test_a_platforms_hosts_that_each_ask_for_one_worker_each_run_their_own(lab, script):
    networks.lan(lab)
    results = lab.run_each(f"SKYPILOT_NODE_RANK=$NODE_RANK trainwire run --workers 1 {script}", **skypilot(lab))
    assert_all_print(results, "RANK 0 of 1")


def test_a_platforms_hosts_that_run_different_commands_train_only_as_they_are_told(lab, script):
    networks.lan(lab)
    command = f"SKYPILOT_NODE_RANK=$NODE_RANK trainwire run --nproc-per-node 1 {script} lr=$NODE_RANK"
    for result in lab.run_each(command, **skypilot(lab)):
        assert (result.code, "run different commands" in result.output, "RANK" in result.output) == (2, True, False)
    assert_all_print(lab.run_each(command, TRAINWIRE_ENGINE="local", **skypilot(lab)), "RANK 0 of 1 lr=")
    command = f"PET_NODE_RANK=$NODE_RANK trainwire run {script} lr=$NODE_RANK"
    assert_all_print(lab.run_each(command, PET_NNODES="2", PET_MASTER_ADDR="node1"), "RANK 1 of 2 lr=1")


def test_a_platforms_host_waits_the_whole_time_for_the_others_and_never_trains_alone(lab, script):
    networks.lan(lab)

    def start(rank, options=""):
        return lab.hosts[rank].start(f"trainwire run {options} {script}", SKYPILOT_NODE_RANK=str(rank), **skypilot(lab))

    for rank in (0, 1):
        result = start(rank, "--placement-timeout 0.5").wait()
        assert (result.code, "TRAINWIRE_ENGINE=local" in result.output, "RANK" in result.output) == (1, True, False)
    early = start(0)
    assert int(eventually(lambda: re.search(r"waiting up to (\d+) s", early.output))[1]) > 500
    assert start(1).wait().code == 0
    assert_all_print([early.wait()], "RANK 1 of 2")


def test_sagemakers_job_gives_the_run_its_name(lab, script):
    networks.lan(lab)
    job = {"SM_HOSTS": json.dumps(["node2", "node1"]), "TRAINING_JOB_NAME": "tune-7"}
    results = lab.run_each(f"SM_CURRENT_HOST=$(hostname) trainwire run {script}", **job)
    assert_all_print(results, "RANK 1 of 2")
    assert "/tune-7-" in results[0].output


def test_a_missing_host_is_named_and_another_secret_is_turned_away(lab, script):
    first, second, third = networks.lan(lab, 3)
    command = f"trainwire run --nnodes 3 --master-addr node1 --placement-timeout 60 {script}"
    leader = first.start(command, NODE_RANK="0", TRAINWIRE_SECRET=SECRET)
    member = second.start(command, NODE_RANK="1", TRAINWIRE_SECRET=SECRET)
    stranger = third.run(command, NODE_RANK="2", TRAINWIRE_SECRET="another")
    assert (stranger.code, "has another TRAINWIRE_SECRET" in stranger.output) == (1, True)
    eventually(lambda: "s more for host 2 to start" in leader.output)
    assert "10.77.0.3 has another TRAINWIRE_SECRET" in leader.output
    late = third.run(command, NODE_RANK="2", TRAINWIRE_SECRET=SECRET)
    assert_all_print([leader.wait(), member.wait(), late], " of 3")


def test_sruns_tasks_join_only_if_there_is_one_on_each_node(lab, script):
    head = networks.lan(lab)[0]
    start_slurm(lab)
    output = head.sh(f"srun -N2 --mpi=pmi2 trainwire run {script}")
    assert (output.count("RANK 0 of 2"), output.count("RANK 1 of 2"), "/slurm-1.0-" in output) == (1, 1, True)
    refused = head.run(f"srun -N1 -n2 trainwire run {script}")
    assert (refused.code, "one of 2 tasks, each of which would train alone" in refused.output) == (2, True)
    assert head.sh(f"srun -N1 -n2 trainwire run --standalone {script}").count("RANK 0 of 1") == 2


def test_an_elastic_run_starts_with_too_few_hosts_and_grows(lab, tmp_path):
    first, second = networks.lan(lab)
    storage = tmp_path / "runs"
    script = """
        import os, tempfile, time, trainwire
        while os.environ["WORLD_SIZE"] == "2":
            trainwire.report({"step": 0}, trainwire.Checkpoint(tempfile.mkdtemp()))
            time.sleep(0.1)
        print("grown to", os.environ["WORLD_SIZE"])
    """
    flags = f"--nnodes 1:2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint node1 --storage-path {storage}"
    command = f"trainwire run {flags} {write(tmp_path / 'train.py', script)}"
    leader = first.start(command)
    await_checkpoint(storage)
    assert_all_print([second.run(command), leader.wait()], "grown to 4")


def test_the_kubernetes_example_forms_one_run_with_only_the_workers_libraries(lab, tmp_path):
    service, _, job = yaml.safe_load_all((ROOT / "examples" / "kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    assert pod["subdomain"] == service["metadata"]["name"]
    (container,) = pod["containers"]
    words = [word.replace("=/runs", "=/mnt/runs") for word in container["args"]]
    for name in ("trainwire", *LIBRARIES):
        module = importlib.import_module(name)
        (place,) = getattr(module, "__path__", [module.__file__])
        (tmp_path / os.path.basename(place)).symlink_to(place)
    pods = []
    for index, host in enumerate(networks.lan(lab, job["spec"]["completions"])):
        host.etc("hosts", f"{lab.hosts[0].address} {job['metadata']['name']}-0.{pod['subdomain']}")
        write(host.folder / "train.py", SAYS_RANK)
        variables = {container["env"][0]["name"]: SECRET, "JOB_COMPLETION_INDEX": str(index)}
        pods.append(host.start(["python", "-S", "-m", *container["command"], *words], PYTHONPATH=tmp_path, **variables))
    assert_all_print([pod.wait() for pod in pods], "RANK 1 of 2")


@pytest.mark.parametrize(("flags", "secret", "seen"), [("", SECRET, "3 of 4"), ("--nproc-per-node 1", "", "1 of 2")])
def test_there_is_a_worker_for_each_gpu_and_torchruns_workers_see_them_all(lab, tmp_path, flags, secret, seen):
    """Ids in the variable stand in for GPUs."""
    script = write(tmp_path / "train.py", SAYS_RANK.replace("*sys.argv[1:]", "os.environ['CUDA_VISIBLE_DEVICES']"))
    networks.lan(lab)
    command = f"CUDA_VISIBLE_DEVICES=$NODE_RANK,5 trainwire run {FLAGS} {flags} {script}"
    assert_all_print(lab.run_each(command, TRAINWIRE_SECRET=secret), f"RANK {seen} 1,5")


@pytest.mark.parametrize("start", ["run {flags} {script}", "exec {flags} -- python {script}"])
def test_hosts_meet_through_a_network_that_loses_large_packets_and_say_so(lab, script, start):
    for number in (1, 2):
        lab.plug(host := lab.host(f"node{number}"), "eth0", "lan", f"10.77.0.{number}/24", mtu=9000, switch_mtu=1500)
        host.address = f"10.77.0.{number}"
    command = "trainwire " + start.format(flags=FLAGS, script=script)
    for result in lab.run_each(command, TRAINWIRE_SECRET=SECRET):
        assert (result.code, "MTU" in result.output) == (1, True), result.output
