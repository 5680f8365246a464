"""What `trainwire exec` records of a job that it only watches."""

import json
import re

import pytest

from tests.lab import networks
from tests.support import FLAGS, events_of, eventually, write

EXEC = f"trainwire exec {FLAGS} --name job --storage-path ."


@pytest.fixture
def script(lab):
    """A worker is a Python that has imported a framework, and JAX is the quickest to import."""
    first, _ = networks.lan(lab)
    return lambda body: write(first.folder / "job.py", f"import os, time, jax\n{body}")


def end_of(host):
    return eventually(
        lambda: (host.folder / "job/events.jsonl").exists() and events_of(host.folder / "job", "run_ended")
    )


def test_a_job_that_ends_well_leaves_a_run_that_status_and_show_can_read(lab, script):
    results = lab.run_each(f"{EXEC} -- python {script('time.sleep(3)')}")
    first = lab.hosts[0]
    assert [result.code for result in results] == [0, 0]
    assert end_of(first)[-1]["status"] == "finished"
    status = json.loads(first.sh("trainwire status job --json"))
    assert [(worker["host"], worker["state"]) for worker in status["ranks"]] == [
        ("node1", "finished"),
        ("node2", "finished"),
    ]
    assert "finished" in first.sh("trainwire show job")
    eventually(lambda: not any(host.pids("[t]rainwire") for host in lab.hosts))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("1 / 0", "raised ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", "(SIGKILL|abruptly)"),
    ],
)
def test_the_rank_that_failed_is_named(lab, script, fault, words):
    job = script(f"time.sleep(2)\nif os.environ['NODE_RANK'] == '1': {fault}\ntime.sleep(2)")
    lab.run_each(f"{EXEC} -- python {job}")
    end = end_of(lab.hosts[0])[-1]
    assert end["status"] == "failed"
    assert re.match(f"Rank 1 on node2 .*{words}", end["error"])


def test_a_job_that_stands_still_is_killed_only_past_the_users_limit(lab, script):
    results = lab.run_each(
        f"{EXEC} --hang-timeout 3 -- python {script('time.sleep(100)')}", TRAINWIRE_VERBOSITY="quiet"
    )
    assert all(result.code for result in results)
    assert "No progress for 3 s (--hang-timeout)" in results[0].output
    assert events_of(lab.hosts[0].folder / "job", "failure")[0]["kind"] == "hang"


def test_a_run_directory_that_cannot_be_made_costs_the_job_nothing(lab, script):
    results = lab.run_each(f"trainwire exec {FLAGS} --storage-path /proc/none -- python {script('time.sleep(1)')}")
    assert [result.code for result in results] == [0, 0]
    assert "the job goes on without a run directory" in results[0].output


@pytest.mark.parametrize("command", ["--no-watch -- python {}", "-- true"])
def test_nothing_is_kept_of_a_command_with_no_workers_or_if_the_user_says_so(lab, script, command):
    assert [result.code for result in lab.run_each(f"{EXEC} {command.format(script('time.sleep(1)'))}")] == [0, 0]
    eventually(lambda: not any(host.pids("[t]rainwire") for host in lab.hosts))
    assert not (lab.hosts[0].folder / "job").exists()


def test_a_command_that_runs_one_job_after_another_logs_each(lab, script):
    job = script("time.sleep(1)")
    assert [result.code for result in lab.run_each(f"{EXEC} -- sh -c 'python {job}; sleep 2; python {job}'")] == [0, 0]
    eventually(lambda: not any(host.pids("[t]rainwire") for host in lab.hosts))
    assert [end["status"] for end in events_of(lab.hosts[0].folder / "job", "run_ended")] == ["finished"] * 2


def test_a_command_that_is_ended_while_it_waits_for_the_others_leaves_nothing_behind(lab):
    first, _ = networks.lan(lab)
    waiting = first.start(f"exec {EXEC} -- true", NNODES="2", NODE_RANK="0", HEAD_ADDR="node1")
    eventually(lambda: "29500" in first.sh("ss -ltn"))
    first.sh(f"kill -9 {min(first.pids('[t]rainwire'))}")
    assert waiting.wait().code
    eventually(lambda: not first.pids("[t]rainwire") and "29500" not in first.sh("ss -ltn"))


@pytest.mark.parametrize("broken", ["watcher.in_background", "watched.CommandAgent.watch"])
def test_the_command_runs_although_its_watcher_cannot_start(lab, broken):
    first, _ = networks.lan(lab)
    out_of_threads = f"""
        import sys
        from trainwire._agent.command import watched
        from trainwire._cli.main import main
        from trainwire._supervisor.joined import watcher

        def refuse(*arguments):
            raise RuntimeError("can't start new thread")

        {broken} = refuse
        sys.exit(main())
    """
    ours = write(first.folder / "ours.py", out_of_threads)
    for result in lab.run_each(f"python {ours} exec {FLAGS} -- sh -c 'exit 7'"):
        assert (result.code, "the job is not watched, and goes on" in result.output) == (7, True), result.output


def test_many_processes_on_each_host_all_get_their_ranks(lab):
    networks.lan(lab)
    one = "trainwire exec --nnodes 36 --node-rank $((2 * i + NODE_RANK)) --master-addr node1 -- printenv LOCAL_RANK"
    for result in lab.run_each(f"for i in $(seq 0 17); do {one} & done; wait"):
        assert sorted(int(line) for line in result.output.splitlines() if line.isdecimal()) == list(range(18))
