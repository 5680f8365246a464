"""A real run on three hosts, watched from another shell."""

import re
import time

import pytest

from tests.lab import networks
from tests.support import events_of, eventually, write
from tests.view.browser import look_at
from tests.view.runs import document, trainwire

JOB = """
    import importlib, itertools, os, sys, time
    import trainwire

    def train_until_told(config):
        for step in itertools.count():
            trainwire.report({"step": step})
            time.sleep(0.1)
            if os.path.exists(config["stop"]):
                return

    getattr(importlib.import_module(sys.argv[2]), sys.argv[3])(
        train_until_told,
        train_loop_config={"stop": sys.argv[1] + "/stop"},
        scaling_config=trainwire.ScalingConfig(num_workers=3),
        run_config=trainwire.RunConfig("run", sys.argv[1], failure_config=trainwire.FailureConfig(1)),
    ).fit()
"""


@pytest.mark.parametrize(
    "trainer",
    ["trainwire._supervisor.trainer Trainer", pytest.param("trainwire.torch TorchTrainer", marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_status_during_it_and_the_page_after_it_name_rank_host_cause_and_recovery_time(lab, capsys, tmp_path, trainer):
    folder = tmp_path / "run"

    def training_after(restarts):
        assert job.process.poll() is None, job.output
        if trainwire(capsys, "status", folder)[0]:
            return None
        run = document(capsys, "status", folder)
        has_reports = [rank["reports"] > 0 for rank in run["ranks"]] == [True] * 3
        return run["restarts"] == restarts and run["phase"] == "train" and has_reports and run

    hosts = {host.name: host for host in networks.lan(lab, 3)}
    lab.start_ray()
    job = hosts["node1"].start(f"python {write(tmp_path / 'job.py', JOB)} {tmp_path} {trainer}")
    ranks = eventually(lambda: training_after(0))["ranks"]
    assert {(rank["host"], *rank["addresses"], rank["device"]) for rank in ranks} <= {
        (name, *address, "cpu") for name, host in hosts.items() for address in ([host.address], [])
    }
    victim = next(rank for rank in ranks if rank["host"] == "node3")
    killed_at = time.time()
    hosts["node3"].sh(f"kill -9 {victim['pid']}")

    eventually(lambda: training_after(1))
    (recovered,) = events_of(folder, "recovered")
    seconds = recovered["seconds"]
    assert 0 < seconds <= recovered["time"] - killed_at
    cause = f"Rank {victim['rank']} on node3 was killed by SIGKILL."
    status = hosts["node2"].sh(f"trainwire status {folder} --stacks")
    assert status.startswith("run: running (training)")
    recovery = re.search(rf"{cause} \(killed; (recovered in ([\d.]+) s)\)", status)
    assert float(recovery[2]) == pytest.approx(seconds, abs=0.06)
    assert "train_until_told" in status

    (tmp_path / "stop").touch()
    assert job.wait().code == 0, job.output
    trainwire(capsys, "show", folder, "--html", tmp_path / "run.html")
    (page,) = look_at(lab, [tmp_path / "run.html"])
    assert [row[1:] for row in page["incidents"]] == [["killed", f"rank {victim['rank']} on node3", cause, recovery[1]]]
    assert page["text"].startswith("run finished")
