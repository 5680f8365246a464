"""Real DDP jobs that never call trainwire, each with one thing planted to slow it down."""

import json

import pytest

from tests.lab import networks
from tests.support import FLAGS, JOBS, events_of, eventually

JOB = JOBS / "slow_job.py"
STARTS = {
    "run": "trainwire run --name job --storage-path .",
    "exec": "trainwire exec --name job --storage-path . -- torchrun",
}


def line(comment):
    number = next(n for n, text in enumerate(JOB.read_text().splitlines(), 1) if text.endswith(f"# {comment}"))
    return f"slow_job.py:{number}"


# The link's Mbit/s, the workers on each host, the cause, and words of the verdict.
FAULTS = {
    "link": (100, 2, "link", "Mbit/s, full)"),
    "loader": (0, 2, "data", "Rank 3 on node2 is steadily slower than the rest, because of data"),
    "neighbour": (0, 1, "compute", "Rank 1 on node2 is steadily slower than the rest, because of compute"),
    "threads": (0, 1, "threads", "The CPUs are oversubscribed"),
    "checkpoints": (0, 2, "checkpoints", line("the blocking save")),
}


def verdicts_in(folder):
    return (folder / "events.jsonl").exists() and events_of(folder, "slow") + events_of(folder, "straggler")


@pytest.mark.slow
@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("fault", FAULTS)
def test_each_planted_fault_gets_its_verdict_once_and_unasked(lab, fault, start):
    mbit, workers, cause, words = FAULTS[fault]
    first, _ = networks.lan(lab, mbit=mbit)
    results = lab.run_each(f"{STARTS[start]} {FLAGS} --nproc-per-node {workers} {JOB} {fault} 27")
    assert [result.code for result in results] == [0, 0], results[0].output
    why = first.sh("trainwire why job")
    assert words in why
    assert [verdict["cause"] for verdict in verdicts_in(first.folder / "job")] == [cause], why
    assert results[0].output.count(words) == 1


def test_under_torchrun_why_names_a_full_link_while_the_job_runs_and_the_job_outlives_the_watcher(lab):
    first, _ = networks.lan(lab, mbit=20)
    folder = first.folder / "job"
    started = lab.start_each(f"{STARTS['exec']} {FLAGS} {JOB} link 15")
    eventually(lambda: (folder / "events.jsonl").exists() and events_of(folder, "steps"), 120)
    why = json.loads(first.sh("trainwire why job --json"))
    assert (why["state"], why["verdict"], why["cause"]) == ("running", "slow", "link")
    assert why["one_host_speed"] > 1
    assert "would make it about" in why["text"]
    assert "node2" in first.sh("trainwire status job")

    first.sh(f"kill -9 {events_of(folder, 'run_started')[0]['pid']}")
    results = [one.wait() for one in started]
    assert [result.code for result in results] == [0, 0]
    assert "SAMPLES_PER_S" in results[0].output


def test_under_run_a_slow_loader_is_named_with_its_rank_and_line(lab):
    (host,) = networks.lan(lab, 1)
    host.sh(f"{STARTS['run']} --nproc-per-node 2 {JOB} loader 6")
    why = host.sh("trainwire why job")
    assert "Rank 1 on node1 is steadily slower than the rest, because of data" in why
    assert line("the slow disk") in why
