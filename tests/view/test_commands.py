"""`status`, `logs` and `show`, on stored runs."""

import json
import os
import re
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from tests.support import ROOT, eventually
from tests.view.runs import MadeUpRun, document, eventful, trainwire
from trainwire._run.view import history
from trainwire._run.view.history import History

OLD = ROOT / "tests" / "data" / "run-format-1"


@pytest.fixture
def live(tmp_path):
    """A run whose lock is held, as by its driver."""
    run = MadeUpRun(tmp_path / "run").start().train(range(3))
    with run.locked() as run.lock:
        yield run
    run.close()


def test_a_log_from_before_phases_and_attempts_shows_properly(capsys):
    run = document(capsys, "show", OLD)
    assert (run["state"], run["restarts"], run["metrics"]) == ("finished", 0, {"epoch": 1, "loss": 0.5})
    assert [span["phase"] for span in run["attempts"][0]["phases"]] == ["start", "train"]
    assert run["metric_ranges"]["loss"] == {"last": 0.5, "lowest": 0.5, "highest": 0.5, "non_finite": 1}
    assert re.search(r"0 +node1 +127.0.0.1 +- +finished +2 .* loss=0.5", trainwire(capsys, "status", OLD)[1])


def test_all_json_says_its_format(capsys):
    documents = [document(capsys, *arguments) for arguments in (["show", OLD], ["status", OLD], ["status", OLD.parent])]
    header, *lines = map(json.loads, trainwire(capsys, "logs", OLD, "--rank", 0, "--json")[1].splitlines())
    assert [each["format"] for each in (*documents, header)] == [1] * 4
    assert [line["text"] for line in lines] == ["epoch 0", "epoch 1"]


def test_status_follows_a_failure_and_its_recovery(capsys, live):
    live.kill(1).log.flush()
    run = document(capsys, "status", live.folder)
    assert (run["state"], run["phase"]) == ("running", "recover")
    assert [(rank["state"], rank["cause"]) for rank in run["ranks"]] == [
        ("running", None),
        ("failed", "killed by SIGKILL"),
    ]
    assert "killed by SIGKILL. (killed; recovering)" in trainwire(capsys, "status", live.folder)[1]

    live.start().add("resized", workers=2).add("recovered", seconds=6.5).train([7]).log.flush()
    run = document(capsys, "status", live.folder)
    assert (run["phase"], run["restarts"]) == ("train", 1)
    assert [(rank["device"], rank["reports"]) for rank in run["ranks"]] == [("cuda:0", 1)] * 2
    failure, resize = run["failures"]
    assert (resize["kind"], resize["recovery_seconds"]) == ("resized", None)
    assert (failure["rank"], failure["host"], failure["recovery_seconds"]) == (1, "node1", 6.5)
    assert [span["seconds"] for span in run["attempts"][1]["phases"][:4]] == [1, 1, 3, 1]


def test_a_run_is_dead_once_nothing_holds_its_lock_and_a_later_run_of_its_name_says_so(capsys, live):
    live.lock.close()
    run = document(capsys, "status", live.folder)
    assert (run["state"], run["seconds"], run["ranks"][0]["state"]) == ("dead", 9.5, "stopped")
    MadeUpRun(live.folder).start().end("failed", error="Rank 0 raised")
    run = document(capsys, "status", live.folder)
    assert (run["state"], run["error"], run["metrics"]) == ("failed", "Rank 0 raised", None)
    assert [earlier["state"] for earlier in run["earlier_runs"]] == ["dead"]


def test_a_driver_on_another_host_is_not_called_dead_where_locks_do_not_travel(capsys, live, monkeypatch):
    live.lock.close()
    mount = SimpleNamespace(mountpoint=str(live.folder.parent), fstype="nfs", opts="rw,nolock")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    assert document(capsys, "status", live.folder)["state"] == "unknown"


def test_without_locks_the_drivers_process_decides(capsys, live, monkeypatch):
    monkeypatch.setattr(history, "holds_lock", lambda folder: None)
    for started, state in ((time.time(), "running"), (1000.0, "dead")):  # the second is an id that was used again
        live.log.append("run_started", started, name="run", workers=1, pid=os.getpid(), host=socket.gethostname())
        live.log.flush()
        assert document(capsys, "status", live.folder)["state"] == state


def test_stacks_are_asked_of_the_driver_and_not_awaited_for_ever(capsys, live, monkeypatch):
    def answer():
        eventually((live.folder / ".want-stacks").exists)
        live.add("stacks", text="ranks 0-1 in backward", ranks=[]).log.flush()

    live.add("stacks", text="stale", ranks=[]).log.flush()
    threading.Thread(target=answer).start()
    code, out, _ = trainwire(capsys, "status", live.folder, "--stacks")
    assert (code, out.splitlines()[-1]) == (0, "ranks 0-1 in backward")

    monkeypatch.setattr(history, "DEADLINE_S", 0.2)
    code, _, err = trainwire(capsys, "status", live.folder, "--stacks")
    assert (code, "gave no stacks" in err, (live.folder / ".want-stacks").exists()) == (1, True, False)


def test_stacks_asked_for_in_a_workers_first_second_name_its_line(plain_fit, tmp_path):
    def train_until_told():
        (tmp_path / "started").touch()
        while not (tmp_path / "stop").exists():
            time.sleep(0.02)

    def look():
        eventually((tmp_path / "started").exists)
        try:
            return history.ask_for_stacks(History(tmp_path / "run" / "events.jsonl").catch_up()).text
        finally:
            (tmp_path / "stop").touch()

    with ThreadPoolExecutor() as pool:
        seen = pool.submit(look)
        plain_fit(train_until_told, 1)
    assert "in train_until_told" in seen.result()


def test_recent_runs_are_listed_and_found_by_name(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    storage = tmp_path / "trainwire_results"
    assert trainwire(capsys, "status")[1].startswith("No runs")
    shutil.copytree(OLD, storage / "old")
    os.utime(eventful(storage / "team" / "resnet", 2, 10) / "events.jsonl", (0, time.time() + 5))
    (storage / "other").mkdir()
    (storage / "other" / "events.jsonl").write_text("{}\n")
    rows = [line.split()[:2] for line in trainwire(capsys, "status")[1].splitlines()[1:]]
    assert rows == [["team/resnet", "finished"], ["other", "unreadable"], ["old", "finished"]]
    assert len({tuple(run) for run in document(capsys, "status")["runs"]}) == 1
    assert len(document(capsys, "status", storage / "team")["runs"]) == 1
    assert document(capsys, "status", "resnet")["restarts"] == 1
    (storage / "old").rename(storage / "remote-0123456789ab")
    assert document(capsys, "status", "remote")["state"] == "finished"
    assert "Did you mean team/resnet?" in trainwire(capsys, "logs", "team/resnt")[2]


def test_a_name_that_fits_two_runs_is_not_guessed(capsys, tmp_path):
    for team in ("vision", "speech"):
        shutil.copytree(OLD, tmp_path / team / "base")
    code, _, err = trainwire(capsys, "logs", "base", "--storage-path", tmp_path)
    assert (code, "vision/base" in err, "speech/base" in err) == (2, True, True)


def test_a_run_with_an_odd_name_has_a_page_and_steers_no_terminal(capsys, tmp_path):
    folder = MadeUpRun(tmp_path / "resnet-50\udcff\x1b[2J").start().end()
    for arguments in (["status"], ["status", "resnet-50"], ["show", folder.name, "--html", tmp_path / "page.html"]):
        printed = "".join(trainwire(capsys, *arguments, "--storage-path", tmp_path)[1:])
        assert ("resnet-50?" in printed, "\x1b" in printed) == (True, False)
    assert f"{tmp_path}/resnet-50?<br>" in (tmp_path / "page.html").read_text()


def test_logs_follow_one_rank_through_a_half_written_line_until_the_driver_dies(capsys, live):
    line = json.dumps({"event": "output", "time": live.now, "rank": 1, "host": "h", "text": "\x1b[2Jlate\x07"}) + "\n"

    def go_on():
        with (live.folder / "events.jsonl").open("a", buffering=1) as file:
            for part in (line[:30], line[30:]):
                print(part, end="", file=file, flush=True)
                time.sleep(0.25)
        live.lock.close()

    for rank in (0, 1):
        live.add("output", rank=rank, host="h", stream="stdout", text="early").log.flush()
    threading.Thread(target=go_on).start()
    code, out, err = trainwire(capsys, "logs", live.folder, "--rank", 1, "--follow")
    assert (code, out) == (0, "[rank 1] early\n[rank 1] late?\n")
    assert "is gone" in err
    assert "damaged" not in err


def test_all_that_trainwire_said_is_in_the_logs_and_its_warnings_in_the_status(capsys, live):
    said = {"notice": "warning: no CPU", "stall": "no progress", "straggler": "rank 1 is slow", "resized": "going on"}
    for event, text in said.items():
        live.add(event, text=text, workers=1).log.flush()
    assert trainwire(capsys, "logs", live.folder)[1].splitlines() == [f"trainwire: {text}" for text in said.values()]
    live.add("notice", text=said["notice"]).log.flush()
    assert [warning["text"] for warning in document(capsys, "status", live.folder)["warnings"]] == [*said.values()][:3]


@pytest.mark.parametrize(
    ("save", "damaged"),
    [
        (lambda text: text.replace("\n", "\r\n\r\n").rstrip().encode("utf-8-sig"), 0),
        (lambda text: text.encode() + b'{"event": "news", "time": 1}\n{"event": "rep', 0),
        (lambda text: text.replace('"report": 0', '"report": []', 1).encode() + b"\0\xff\n[]\n", 3),
        (lambda text: text.replace('"name": "best"', f'"name": "best", "bytes": {10**400}').encode(), 1),
    ],
    ids=["notepad", "newer and torn", "damaged", "absurd"],
)
def test_a_log_that_has_been_through_things_is_read(capsys, tmp_path, save, damaged):
    (tmp_path / "copy").write_bytes(save((OLD / "events.jsonl").read_text()))
    run = document(capsys, "show", tmp_path / "copy")
    assert (run["state"], run["metrics"]["loss"], run["damaged_lines"]) == ("finished", 0.5, damaged)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("status --stacks", "needs a run"),
        ("status nothing", "there is no run 'nothing'"),
        ("status s3://bucket/run", "the run's name"),
        ("logs run --rank 1", "from 0 to 0"),
        ("show run/network.json", "not a trainwire event log"),
        ("show run --html run/events.jsonl", "stays as it is"),
        ("show run --html no/such.html", "--html"),
    ],
)
def test_bad_usage_exits_with_2(capsys, tmp_path, monkeypatch, arguments, message):
    shutil.copytree(OLD, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    code, _, err = trainwire(capsys, *arguments.split())
    assert code == 2
    assert message in err
