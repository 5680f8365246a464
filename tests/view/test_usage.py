"""Step times and the hosts' usage, from the log to `status` and Prometheus."""

import json
import re
import shutil
import socket
import subprocess
import sys
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import eventually, write
from tests.view.runs import MadeUpRun, document, trainwire
from trainwire._agent.protocol.events import Usage
from trainwire._run.view.usage_log import UsageLog

JOB = """
    import itertools, os, sys, tempfile, time, trainwire
    from trainwire._supervisor.trainer import Trainer

    def train(config):
        for loss in (3, 1, 2):
            with tempfile.TemporaryDirectory() as folder:
                trainwire.report({"val": {"loss": loss}}, trainwire.Checkpoint(folder))
        while not os.path.exists(config["stop"]):
            pass

    ranking = trainwire.CheckpointConfig(checkpoint_score_attribute="val/loss", checkpoint_score_order="min")
    config = trainwire.RunConfig("run", sys.argv[1], checkpoint_config=ranking)
    Trainer(train, train_loop_config={"stop": sys.argv[1] + "/stop"}, run_config=config).fit()
"""


def samples_in(text):
    return {
        (sample.name.removeprefix("trainwire_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_a_live_run_shows_its_hosts_usage_in_status_and_to_prometheus_on_loopback(capsys, tmp_path):
    command = [sys.executable, "-m", "trainwire", "prometheus", tmp_path, "--listen", "0"]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    job = subprocess.Popen([sys.executable, write(tmp_path / "job.py", JOB), tmp_path])
    try:
        url = re.search(r"http://\S+", server.stderr.readline())[0]
        listening = [one.laddr.ip for one in psutil.Process(server.pid).net_connections() if one.status == "LISTEN"]
        assert listening == ["127.0.0.1"]

        def scrape():
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as answer:
                return samples_in(answer.read().decode())

        host = socket.gethostname()
        eventually(lambda: scrape().get(("host_cpus_busy", host, "run")) and scrape()["checkpoints_total", "run"] == 3)
        assert scrape()["metric", "val/loss", "run"] == 2
        run = document(capsys, "status", tmp_path / "run")
        (usage,) = run["hosts"]
        assert 0 < usage["cpus_busy"] <= usage["cpus"] and 1e7 < usage["memory"] < usage["memory_limit"]
        assert run["best_checkpoint"] == "checkpoint_000001"
        status = trainwire(capsys, "status", tmp_path / "run")[1]
        assert re.search(rf"{host} +[\d.]+ of [\d.]+ +[\d.]+ .iB of [\d.]+ .iB .* s ago", status)
        assert "Best        checkpoint_000001, with the lowest val/loss: 1\n" in status

        (tmp_path / "stop").touch()
        assert job.wait(60) == 0
        ended = scrape()
        assert ("run_state", "run", "finished") in ended and ("host_cpus_busy", host, "run") not in ended

        shutil.rmtree(tmp_path / "run")
        MadeUpRun(tmp_path / "run").start().end("failed")
        assert ("run_state", "run", "failed") in scrape()
    finally:
        for process in (job, server):
            process.kill()
            process.communicate()


def test_a_job_that_is_only_watched_shows_its_split_its_hosts_and_that_it_is_stuck(capsys, tmp_path):
    run = MadeUpRun(tmp_path, ["a", 'b"\n\udc80'], engine="exec").start().measure()
    run.add("stuck", text="Stuck for 30 s.\n  rank 1   all_gather", cause="mismatch", ranks=[1], certain=True)
    with run.locked():
        status = trainwire(capsys, "status", tmp_path)[1]
        fields, figures = document(capsys, "status", tmp_path), samples_in(trainwire(capsys, "prometheus", tmp_path)[1])
        run.add("unstuck", text="the job moves again").log.flush()
        assert "running (training)" in trainwire(capsys, "status", tmp_path)[1]
    run.close()
    assert "running (stuck)" in status and "\n  rank 1   all_gather\n" in status and "report" not in status
    assert re.search(r"\n  0 +a +24% +5% +0% +71% +0% +0% +0%\n", status)
    assert re.search(r"\n  a +12.0 of 64 +100.0 GiB of 512.0 GiB +ib0: 940 Mbit/s out, 940 Mbit/s in +62%, 8", status)
    assert (fields["stuck"]["ranks"], fields["steps"]["step_s"], fields["goodput"]) == ([1], 0.41, None)
    assert figures["rank_step_ratio", 'b"\n?', "network", "1", tmp_path.name] == 0.71
    assert (figures["stuck", tmp_path.name], figures["host_gpus_busy_ratio", "a", tmp_path.name]) == (1, 0.62)
    assert "trainwire: the job moves again" in trainwire(capsys, "logs", tmp_path)[1]


def test_the_best_checkpoint_is_kept_in_view_among_hundreds_and_follows_a_validation(capsys, tmp_path):
    run = MadeUpRun(tmp_path, score="accuracy").start()
    for number in range(500):
        run.add("checkpoint", name=str(number), metrics={"accuracy": {7: 0.9, 8: float("nan")}.get(number, 0.5)})
    run.log.flush()
    assert document(capsys, "show", tmp_path)["best_checkpoint"] == "7"
    run.add("checkpoint_validated", name="450", metrics={"accuracy": 0.95}).end()
    assert document(capsys, "show", tmp_path)["best_checkpoint"] == "450"


@pytest.mark.parametrize("address", [":9400", "http", "127.0.0.1:70000"])
def test_an_address_to_listen_on_is_never_guessed(capsys, tmp_path, address):
    with pytest.raises(SystemExit):
        trainwire(capsys, "prometheus", tmp_path, "--listen", address)
    assert "is not PORT or ADDRESS:PORT" in capsys.readouterr().err


def test_a_port_that_is_taken_is_named(capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = trainwire(capsys, "prometheus", tmp_path, "--listen", taken.getsockname()[1])
    assert (code, "Address already in use" in err) == (2, True)


@pytest.mark.parametrize("hosts", [4, 125, 1000])
def test_a_month_of_usage_stays_small_and_never_misses_the_fullest_host(hosts):
    now, entries, span_s = 0.0, [], 480
    log = UsageLog(lambda event, **fields: entries.append(fields), hosts, lambda: now)
    usual = Usage(12.345, 64.0, 10**11, 5 * 10**11, {"ib0": (1.234e9, 1.234e9)}, 8, 0.912, 7 * 10**10, 8 * 10**10)
    for now in range(86400, 86400 + span_s + 1, 5):
        if now == 86405:
            entries.clear()
        for host in range(hosts):
            is_spike = (host, now) == (hosts - 2, 86500)
            log.hear(f"gpu-node-{host:04d}", Usage(1.0, 64.0, 499 * 10**9, 5 * 10**11) if is_spike else usual)
    assert len(json.dumps(entries)) * 30 * 86400 / span_s < 60e6
    assert {entry["count"] for entry in entries} == {hosts}
    peaks = [row["host"] for entry in entries for row in entry["hosts"] if row["memory"] > 4e11]
    assert peaks == [f"gpu-node-{hosts - 2:04d}"]
    assert len({row["host"] for entry in entries for row in entry["hosts"]}) >= min(hosts, 24)
