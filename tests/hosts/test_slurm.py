"""Runs in the batch jobs of a real Slurm."""

import json
import re
import shutil

import pytest

from tests.lab import networks
from tests.lab.schedulers import BatchJob, start_slurm
from tests.support import JOBS, ROOT, events_of, eventually, json_in, write

OBEDIENT = f"{JOBS / 'obedient.py'} ."
SHOW = """
    import os, socket
    names = "RANK SLURM_PROCID SLURM_LOCALID SLURM_NTASKS CUDA_VISIBLE_DEVICES OMP_NUM_THREADS SLURM_CPUS_PER_TASK"
    print("SEEN", socket.gethostname(), *(os.environ.get(name, "-") for name in names.split()))
"""
TRAINER = """
    import os, socket, sys, trainwire
    from trainwire._supervisor.trainer import Trainer

    def loop():
        print("SEEN", socket.gethostname(), os.environ["RANK"])
        return os.urandom(1 << 20) + bytes(range(256))

    scaling = trainwire.ScalingConfig(num_workers=int(sys.argv[1])) if sys.argv[1:] else None
    assert Trainer(loop, scaling_config=scaling).fit().return_value[1 << 20 :] == bytes(range(256))
"""
OWN_HANDLERS = """
    import signal, sys, time
    signal.signal(signal.SIGUSR1, lambda *_: print("SEEN warning"))
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), print("SEEN end"), sys.exit()))
    print("READY")
    while True:
        time.sleep(1)
"""
TASK = """
    import os, signal
    names = "JOB_NAME PROCID LOCALID NODEID NTASKS NNODES GTIDS TASKS_PER_NODE STEP_TASKS_PER_NODE JOB_NUM_NODES"
    values = [os.environ[f"SLURM_{name}"] for name in names.split()]
    print("SEEN", *values, os.environ["SLURM_TASK_PID"] == str(os.getpid()), signal.getsignal(signal.SIGUSR1))
"""
# What Slurm's plugin for Slingshot does by default: a network for each step of several nodes, and a service on each.
SLINGSHOT = """\
    #!/bin/sh
    [ $SLURM_STEP_NUM_NODES = 1 ] && exit
    echo export SLINGSHOT_VNIS=$((1000 + SLURM_STEP_ID))
    echo export SLINGSHOT_SVC_IDS=$SLURMD_NODENAME
"""


def cluster(lab, nodes=2, **slurm):
    head, *_ = networks.lan(lab, nodes)
    networks.publish_names(lab, own="127.0.1.1")
    start_slurm(lab, **slurm)
    write(head.folder / "show.py", SHOW)
    return head


def seen(output):
    return sorted(re.findall(r"SEEN (.*)", output))


def output_of(job):
    finished = job.wait()
    assert finished.code == 0, finished.output
    return finished.output


def events(head, kind):
    logs = sorted(head.folder.glob("trainwire_results/*/events.jsonl"))
    return [event for log in logs for event in events_of(log.parent, kind)]


def next_checkpoint(head, job):
    before = len(events(head, "checkpoint"))

    def later():
        assert job.poll() is None, job.output
        return events(head, "checkpoint")[before:]

    return eventually(later)[-1]["metrics"]


def assert_ended_at_a_warned_checkpoint(head, cause):
    end = events(head, "run_ended")[-1]
    assert "pre-empted" in end["error"] and cause in end["error"]
    assert events(head, "checkpoint")[-1]["metrics"]["warned"]


def test_a_script_takes_the_tasks_gpus_and_cpus_of_the_allocation(lab):
    cluster(lab, gpus=2)
    by_tasks = BatchJob(lab, "trainwire run show.py", options="--ntasks-per-node 2 --gpus-per-task 1 -c 1")
    assert seen(output_of(by_tasks)) == [
        "node1 0 0 0 4 0,1 1 1",
        "node1 1 1 1 4 0,1 1 1",
        "node2 2 2 0 4 0,1 1 1",
        "node2 3 3 1 4 0,1 1 1",
    ]
    assert "Slurm engine (job 1) on node1 and node2, 4 workers" in by_tasks.output
    assert "warning" not in by_tasks.output

    uneven = BatchJob(lab, "trainwire run show.py", options="--gpus 3 -c 2")
    assert seen(output_of(uneven)) == ["node1 0 0 0 3 0,1 1 2", "node1 1 1 1 3 0,1 1 2", "node2 2 2 0 3 0 1 2"]

    one_node = BatchJob(lab, "trainwire run show.py", nodes=1, options="--gpus 2")
    assert [line.split()[1::4] for line in seen(output_of(one_node))] == [["0", "0,1"], ["1", "0,1"]]
    assert "local engine (Slurm job 3 has one node)" in one_node.output


@pytest.mark.slow
def test_workers_are_bound_to_the_cpus_of_the_allocation(lab):
    head = cluster(lab, gpus=1, binds=True)
    script = write(head.folder / "cpus.py", "import os; print('SEEN', len(os.sched_getaffinity(0)))")
    for cpus in ("1", "2"):
        job = BatchJob(lab, ["trainwire", "run", script], options=f"--cpus-per-task {cpus}")
        assert seen(output_of(job)) == [cpus, cpus]


def test_pytorch_trains_across_the_nodes(lab):
    cluster(lab)
    assert "2 workers on 2 hosts" in output_of(BatchJob(lab, ["trainwire", "run", JOBS / "torch_sum.py"]))


def test_a_trainer_takes_the_allocation_unless_it_has_a_size(lab):
    head = cluster(lab)
    write(head.folder / "trainer.py", TRAINER)
    assert seen(output_of(BatchJob(lab, "python trainer.py"))) == ["node1 0", "node2 1"]
    assert seen(output_of(BatchJob(lab, "python trainer.py 3"))) == ["node1 0", "node1 1", "node2 2"]
    assert seen(output_of(BatchJob(lab, "TRAINWIRE_ENGINE=local python trainer.py 2"))) == ["node1 0", "node1 1"]


@pytest.mark.slow
def test_plan_and_doctor_see_the_allocation_and_leave_no_step_behind(lab):
    head = cluster(lab)
    script = """
        set -e
        trainwire plan --json >plan
        trainwire doctor --json >alone
        until [ -z "$(squeue --noheader --steps | grep trainwir)" ]; do sleep 0.1; done
        srun --output 0 trainwire doctor --json >under_srun
    """
    output_of(BatchJob(lab, ["sh", write(head.folder / "script", script)], options="--ntasks 2"))
    hosts = json.loads((head.folder / "plan").read_text())["hosts"]
    assert [(host["name"], host["ranks"]) for host in hosts] == [("node1", [0]), ("node2", [1])]
    for name in ("alone", "under_srun"):
        report = json.dumps(json_in((head.folder / name).read_text()))
        assert "10.77.0.1" in report and "10.77.0.2" in report


@pytest.mark.slow
def test_a_shell_of_salloc_runs_on_its_node_and_a_job_that_is_over_is_passed_by(lab):
    head = cluster(lab)
    assert seen(head.sh("salloc --nodelist node2 trainwire run show.py"))[0].startswith("node2 0 0 0 1 ")
    stale = head.run("trainwire run show.py", SLURM_JOB_ID="77", SLURM_JOB_NODELIST="node[1-2]")
    assert stale.code == 0 and "local engine (cannot use Slurm job 77" in stale.output
    outside = head.run("trainwire run --engine slurm show.py")
    assert outside.code == 2 and "needs an allocation" in outside.output


def test_a_worker_and_an_agent_restart_and_a_requeued_job_resumes(lab):
    head = cluster(lab)
    job = BatchJob(lab, f"trainwire run --max-restarts 2 {OBEDIENT}", options="--requeue")
    next_checkpoint(head, job)
    other = lab.hosts[1]
    (worker,) = (event["pid"] for event in events(head, "worker_started") if event["rank"] == 1)
    (agent,) = other.pids("_agent.[s]tdio")
    for number, pid in enumerate([worker, agent]):
        other.sh(f"kill -KILL {pid}")
        eventually(lambda number=number: len(events(head, "recovered")) > number)

    head.sh(f"scontrol requeue {job.id}")
    assert job.wait().code == 143, job.output
    assert_ended_at_a_warned_checkpoint(head, "SIGTERM")
    last = events(head, "checkpoint")[-1]["metrics"]["step"]
    start_again(head, job.id)
    assert next_checkpoint(head, job)["first"] == last + 1
    (head.folder / "finish").touch()
    output_of(job)
    assert [path.name[:8] for path in head.folder.glob("trainwire_results/*")] == ["slurm-1-"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_workers_see_the_variables_of_sruns_own_tasks(lab, nodes):
    write(cluster(lab, nodes).folder / "task.py", TASK)
    line = "srun python task.py; echo THEN; trainwire run task.py"
    plain, ours = output_of(BatchJob(lab, line, nodes, "--ntasks-per-node 2 --job-name mine")).split("THEN")
    assert seen(ours) == seen(plain) and len(seen(ours)) == 2 * nodes


def test_workers_share_one_slingshot_network_even_after_a_nodes_steps_have_died(lab):
    head, other = cluster(lab), lab.hosts[1]
    script = """
        import os, time
        print("SEEN", os.environ["SLINGSHOT_VNIS"], os.environ["SLINGSHOT_SVC_IDS"])
        while not os.path.exists("finish"):
            time.sleep(0.05)
    """
    plugin = write(head.folder / "plugin", SLINGSHOT)
    says_slingshot = (
        f'#!/bin/sh\n{shutil.which("scontrol")} "$@" | sed "/^SwitchType/s/=.*/= switch\\/hpe_slingshot/"\n'
    )
    for program in (plugin, write(head.folder / "bin" / "scontrol", says_slingshot)):
        program.chmod(0o755)
    start = f"PATH={head.folder}/bin:$PATH SLURM_TASK_PROLOG={plugin}"
    job = BatchJob(lab, f"{start} trainwire run --max-restarts 1 {write(head.folder / 'vni.py', script)}")
    eventually(lambda: len(seen(job.output)) == 2 or job.poll() is not None)
    (holder,), (agent,) = other.pids("read [l]ine"), other.pids("_agent.[s]tdio")
    other.sh(f"kill -KILL {holder} {agent}")
    eventually(lambda: len(seen(job.output)) == 4 or job.poll() is not None)
    assert "trainwire-network" in head.sh("squeue --steps --format %j"), job.output
    (head.folder / "finish").touch()
    network = seen(output_of(job))[0].split()[0]
    assert seen(job.output) == [f"{network} node1"] * 2 + [f"{network} node2"] * 2


@pytest.mark.parametrize("nodes", [1, 2])
def test_under_srun_a_warning_ends_the_run_at_a_checkpoint_and_a_requeued_job_resumes(lab, nodes):
    head = cluster(lab, nodes)
    job = BatchJob(lab, f"TRAINWIRE_SECRET=of-this-lab-and-no-other srun trainwire run {OBEDIENT}", nodes, "--requeue")
    next_checkpoint(head, job)
    head.sh(f"scancel --signal USR1 {job.id}")
    assert job.wait().code == 75, job.output
    assert_ended_at_a_warned_checkpoint(head, "SIGUSR1")
    last = events(head, "checkpoint")[-1]["metrics"]["step"]
    head.sh(f"scontrol requeue {job.id}")
    start_again(head, job.id)
    assert next_checkpoint(head, job)["first"] == last + 1


def start_again(head, job_id):
    """Slurm holds a requeued job back for two minutes. One that starts within the same second fails to launch."""
    eventually(lambda: head.sh(f"squeue --noheader --jobs {job_id} --format %T").strip() == "PENDING")
    head.sh(f"scontrol update JobId={job_id} StartTime=now+2")


@pytest.mark.parametrize(
    ("nodes", "tracking", "start", "send"),
    [
        pytest.param(2, "linuxproc", "", "--signal USR2", id="to every process of the steps", marks=pytest.mark.slow),
        pytest.param(1, "pgid", "exec", "--batch --signal USR1", id="to the batch script"),
        pytest.param(1, "pgid", "", "--signal USR1", id="to the steps of one node", marks=pytest.mark.slow),
    ],
)
def test_a_warning_ends_the_run_at_a_checkpoint(lab, nodes, tracking, start, send):
    head = cluster(lab, tracking=tracking)
    job = BatchJob(lab, f"{start} trainwire run --max-restarts 1 {OBEDIENT}", nodes)
    next_checkpoint(head, job)
    eventually(lambda: "trainwire-signals" in head.sh("squeue --steps --format %j"))
    head.sh(f"scancel {send} {job.id}")
    eventually(lambda: "ExitCode=75:0" in head.sh(f"scontrol show job {job.id}") or job.poll() == 75)
    assert_ended_at_a_warned_checkpoint(head, "SIGUSR")
    assert len(events(head, "attempt_started")) == 1


def test_a_script_with_handlers_of_its_own_gets_the_warning_and_then_sigterm(lab):
    head = cluster(lab)
    job = BatchJob(lab, ["trainwire", "run", write(head.folder / "own.py", OWN_HANDLERS)])
    eventually(lambda: job.output.count("READY") == 2)
    head.sh(f"scancel --signal USR1 {job.id}")
    eventually(lambda: seen(job.output) == ["warning"] * 2)
    head.sh(f"scancel {job.id}")
    assert job.wait().code == 143
    assert seen(job.output) == ["end", "end", "warning", "warning"]


def test_the_time_limit_gives_notice_without_any_signal(lab):
    head = cluster(lab)
    job = BatchJob(lab, f"trainwire run {OBEDIENT}", options="--time 1")
    assert job.wait().code == 75, job.output
    assert_ended_at_a_warned_checkpoint(head, "job 1 is near its time limit")


@pytest.mark.slow
def test_the_example_is_warned_before_its_limit_requeues_itself_and_resumes(lab):
    head = cluster(lab, gpus=2)
    head.sh(f"sbatch --time 2 {ROOT / 'examples' / 'train.sbatch'} {OBEDIENT}")
    eventually(lambda: events(head, "run_ended"), 90)
    assert_ended_at_a_warned_checkpoint(head, "SIGUSR1")
    last = events(head, "checkpoint")[-1]["metrics"]["step"]
    start_again(head, 1)
    eventually(lambda: events(head, "checkpoint")[-1]["metrics"]["first"] == last + 1)


def test_an_unused_node_takes_over_from_a_dead_one(lab):
    head = cluster(lab, 3)
    job = BatchJob(lab, f"trainwire run --workers 2 --max-restarts 1 {OBEDIENT}", 3, "--no-kill")
    next_checkpoint(head, job)
    lab.hosts[1].power_off()
    eventually(lambda: events(head, "recovered"))
    assert [event["host"] for event in events(head, "worker_placed")] == ["node1", "node2", "node1", "node3"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["--workers 1:2", "--max-restarts 1"])
def test_a_dead_node_shrinks_an_elastic_run_and_ends_another_with_the_reason(lab, workers):
    head = cluster(lab)
    job = BatchJob(lab, f"trainwire run {workers} {OBEDIENT}", options="--no-kill")
    next_checkpoint(head, job)
    lab.hosts[1].power_off()
    if ":" in workers:
        assert eventually(lambda: events(head, "resized"))[0]["workers"] == 1
        assert next_checkpoint(head, job)["first"] > 0
    else:
        head.sh("scontrol update NodeName=node2 State=DOWN Reason=dead")  # as Slurm does after SlurmdTimeout
        finished = job.wait(90)
        assert finished.code == 1 and "Slurm has taken node2 from job 1" in finished.output
