"""`trainwire exec` and `connect()`, under real launchers, on hosts where every guess is wrong."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.lab import networks, schedulers
from tests.support import FLAGS, JOBS, assert_all_print, eventually, json_in, require, write

TORCH, TENSORFLOW = JOBS / "torch_sum.py", JOBS / "tensorflow_sum.py"
PROXY = {"http_proxy": "http://10.77.0.1:3128", "https_proxy": "http://10.77.0.1:3128"}


def test_torchrun_with_two_ranks_a_host_asks_a_silent_dns_for_nothing_that_it_must_wait_for(lab):
    networks.hostile(lab)
    networks.silent_dns(lab)
    started = lab.start_each(f"trainwire exec -- torchrun {FLAGS} --nproc-per-node 2 {TORCH}")
    assert_all_print([process.wait(55) for process in started], "SUM 10 of 4")  # one look-up takes 60 s


def test_torchruns_c10d_rendezvous(lab):
    networks.hostile(lab)
    rendezvous = "--nnodes=2 --rdzv_backend=c10d --rdzv_endpoint=node1:29400 --rdzv_id=7"
    assert_all_print(lab.run_each(f"trainwire exec -- torchrun {rendezvous} {TORCH}"), "SUM 3 of 2")


def test_connect_in_a_script_under_plain_torchrun(lab):
    networks.hostile(lab)
    assert_all_print(lab.run_each(f"torchrun {FLAGS} {TORCH} --connect"), "SUM 3 of 2")


def test_accelerate_launch(lab):
    networks.hostile(lab)
    machines = "--num_machines 2 --num_processes 2 --machine_rank $NODE_RANK --main_process_ip node1"
    assert_all_print(lab.run_each(f"trainwire exec -- accelerate launch --cpu {machines} {TORCH}"), "SUM 3 of 2")


def test_the_flags_write_tf_config_and_keep_grpc_off_the_proxy_through_one_open_port(lab):
    for host in networks.hostile(lab):
        networks.only_ports(host, "29500")
    assert_all_print(lab.run_each(f"trainwire exec {FLAGS} -- python {TENSORFLOW}", **PROXY), "SUM 3 of 2")


def test_connect_repairs_a_tf_config_whose_first_name_is_wrong_on_the_other_host(lab):
    _, second = networks.hostile(lab)
    second.etc("hosts", "127.0.0.1 localhost\n127.0.1.1 node1 node2")
    assert_all_print(lab.run_each(f"python {TENSORFLOW} --connect"), "SUM 3 of 2")


def test_srun(lab):
    head, _ = networks.lan(lab)
    networks.publish_names(lab, own="127.0.1.1")
    schedulers.start_slurm(lab)
    output = head.sh(f"srun --nodes 2 --ntasks 3 trainwire exec -- python {TORCH}")
    assert output.count("SUM 6 of 3") == 3


def test_mpirun(lab):
    require(shutil.which("mpirun"), "needs Open MPI")
    head, _ = networks.lan(lab)
    networks.publish_names(lab, own="127.0.1.1")
    shell = f"--mca plm_rsh_agent {schedulers.remote_shell(lab)}"
    output = head.sh(f"mpirun --allow-run-as-root {shell} -H node1,node2 -x PATH trainwire exec -- python {TORCH}")
    assert output.count("SUM 3 of 2") == 2


def test_an_operators_variables_with_a_host_that_starts_late(lab):
    head, second = networks.hostile(lab)
    job = {"WORLD_SIZE": "3", "MASTER_ADDR": "node1", "MASTER_PORT": "23456"}
    show = "trainwire exec -- sh -c 'echo $RANK $LOCAL_RANK $NODE_RANK $MASTER_ADDR:$MASTER_PORT $GLOO_SOCKET_IFNAME'"
    early = [head.start(show, RANK="0", **job), second.start(show, RANK="1", **job)]
    eventually(lambda: all("s more for rank 2 to start" in process.output for process in early))
    results = [process.wait() for process in (*early, second.start(show, RANK="2", **job))]
    assert [result.output.splitlines()[-1] for result in results] == [
        "0 0 0 10.77.0.1:23456 ens1",
        "1 0 1 10.77.0.1:23456 ens2",
        "2 1 1 10.77.0.1:23456 ens2",
    ]


def test_when_workers_are_cut_off_every_host_says_the_same_and_the_command_never_starts(lab):
    networks.workers_cut_off(lab)
    results = lab.run_each(f"trainwire exec {FLAGS} -- touch started")
    assert {(result.code, result.output) for result in results} == {(1, results[0].output)}
    assert results[0].output.startswith("Cannot train: node2 and node3 cannot reach each other.")
    assert not any((host.folder / "started").exists() for host in lab.hosts)


@pytest.mark.parametrize(("closed", "trains"), [(0, False), (1, True)])
def test_a_one_way_firewall_is_tried_and_then_trains_or_is_explained(lab, closed, trains):
    networks.only_ports(networks.lan(lab)[closed], "29500")
    results = lab.run_each(f"trainwire exec {FLAGS} -- python {TORCH}")
    assert all("Warning, the job may not start" in result.output for result in results)
    assert all(("SUM 3 of 2" if trains else "Cannot train") in result.output for result in results), results


def tf_config(workers, index):
    return json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": index}})


@pytest.mark.parametrize(
    ("second_list", "second_index", "cause"),
    [
        (["node1:2222", "node2:2222"], 0, "both claim to be worker 0"),
        (["node1:2222", "node2:3333"], 1, "TF_CONFIG lists another cluster on node2 than on node1"),
        (["node1:2222", "node2:2222", "node3:2222"], 1, "node1 counts 2 members in the job"),
    ],
)
def test_tf_configs_that_disagree_are_refused_on_both_hosts(lab, second_list, second_index, cause):
    head, second = networks.lan(lab)
    started = [
        head.start("trainwire exec -- true", TF_CONFIG=tf_config(["node1:2222", "node2:2222"], 0)),
        second.start("trainwire exec -- true", TF_CONFIG=tf_config(second_list, second_index)),
    ]
    for result in [process.wait() for process in started]:
        assert result.code == 1
        assert cause in result.output


@pytest.mark.slow
def test_behind_nat_a_tf_config_of_forwarded_ports_is_left_to_work(lab):
    networks.behind_nat(lab)
    workers, command = ["10.77.0.1:29501", "10.77.0.2:29501"], f"trainwire exec -- python {TENSORFLOW}"
    started = [host.start(command, TF_CONFIG=tf_config(workers, index)) for index, host in enumerate(lab.hosts)]
    assert_all_print([process.wait() for process in started], "SUM 3 of 2")


def test_a_tf_config_with_no_task_gets_the_one_at_each_hosts_address(lab):
    networks.hostile(lab)
    cluster = json.dumps({"cluster": {"worker": ["10.77.0.2:2222", "10.77.0.1:2222"]}})
    results = lab.run_each("trainwire exec -- printenv TF_CONFIG", TF_CONFIG=cluster)
    assert [json_in(result.output)["task"]["index"] for result in results] == [1, 0]


def test_a_script_started_on_one_host_only_says_what_to_run_where(lab):
    head, _ = networks.lan(lab)
    result = head.run("trainwire exec --timeout 1 -- true", TF_CONFIG=tf_config(["node1:2222", "node2:2222"], 0))
    assert "worker 1 did not show up" in result.output
    assert 'On node2, run the same script with "task": {"type": "worker", "index": 1}' in result.output


def test_another_job_on_the_same_port_is_turned_away_and_harms_nothing(lab):
    head, second = networks.lan(lab)

    def task(host, job, rank):
        slurm = {"SLURM_JOB_ID": job, "SLURM_PROCID": rank, "SLURM_NTASKS": "2", "SLURM_JOB_NODELIST": "node[1-2]"}
        return host.start("trainwire exec -- true", MASTER_PORT="29500", **slurm)

    first = task(head, "7", "0")
    assert "another job (7, not 8) meets at node1:29500" in task(second, "8", "1").wait().output
    assert [task(second, "7", "1").wait().code, first.wait().code] == [0, 0]


def test_the_doctor_takes_the_same_sources(lab):
    networks.hostile(lab)
    under_torchrun = lab.run_each(f"trainwire doctor --json -- torchrun {FLAGS} train.py")
    assert len(json_in(under_torchrun[1].output)["choice"]) == 2
    workers = ["node1:2222", "node2:2222"]
    started = [host.start("trainwire doctor", TF_CONFIG=tf_config(workers, i)) for i, host in enumerate(lab.hosts)]
    assert_all_print([process.wait() for process in started], "node2   grpc   10.77.0.2")


def test_each_hosts_own_flag_holds_on_that_host(lab):
    networks.lan(lab)
    networks.second_network(lab)
    command = f"trainwire exec {FLAGS} --use $USE -- sh -c 'echo on $GLOO_SOCKET_IFNAME'"
    common = {"NNODES": "2", "HEAD_ADDR": "10.77.0.1"}
    uses = enumerate(["eth0", "data0"])
    started = [lab.hosts[rank].start(command, NODE_RANK=str(rank), USE=use, **common) for rank, use in uses]
    assert [process.wait().output.splitlines()[-1] for process in started] == ["on eth0", "on data0"]


def test_a_tensorflow_port_in_use_on_another_host_is_named(lab):
    _, second = networks.lan(lab)
    second.start(["python", "-m", "http.server", "29500"])
    eventually(lambda: "29500" in second.sh("ss -ltn"))
    results = lab.run_each(f"trainwire exec {FLAGS} -- python {TENSORFLOW}")
    assert all(result.code == 1 and "node2 cannot listen on port 29500" in result.output for result in results)


def test_a_late_host_joins_an_elastic_job_that_is_running(lab):
    hosts = networks.hostile(lab)
    script = write(hosts[0].folder / "a.sh", f"[ $WORLD_SIZE = 1 ] && echo alone && exec sleep 99; exec python {TORCH}")
    rendezvous = "--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint 10.77.0.1:29400 --max-restarts 1"
    command = f"trainwire exec --timeout 5 -- torchrun {rendezvous} --no-python sh {script}"
    first = hosts[0].start(command)
    eventually(lambda: "alone" in first.output)
    assert_all_print([hosts[1].run(command), first.wait()], "SUM 3 of 2")


def alone(*command, **options):
    flags = ["--nnodes", "1", "--node-rank", "0", "--master-addr", "127.0.0.1"]
    return subprocess.Popen([sys.executable, "-m", "trainwire", "exec", *flags, "--", *command], text=True, **options)


def test_it_becomes_the_command():
    script = "read line; echo $$ $line; grep SigIgn /proc/$$/status; exit 7"
    process = alone("sh", "-c", script, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    pid, line, _, ignored = process.communicate("typed\n", timeout=30)[0].split()
    assert (process.returncode, int(pid), line) == (7, process.pid, "typed")
    assert not int(ignored, 16) & 1 << (signal.SIGPIPE - 1)
    assert alone("no-such-command").wait(30) == 127


def test_a_script_that_sets_tf_config_itself_runs_and_is_told_of_connect(tmp_path):
    script = write(tmp_path / "a.py", "import os\nos.environ['TF_CONFIG'] = '{}'\nprint(os.environ.get('RANK'))")
    command = [sys.executable, "-m", "trainwire", "exec", "--", sys.executable, script]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "None\n")
    assert "unmeasured" in result.stderr
    assert "trainwire.connect()" in result.stderr


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    write(tmp_path / "sitecustomize.py", "print('theirs')")
    process = alone(
        sys.executable, "-c", "pass", stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert process.communicate(timeout=30)[0] == "theirs\n" * 2  # once for trainwire, once for the command
