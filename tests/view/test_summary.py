"""A log's summary is only a cache: whatever state it is in, the commands answer as from the log alone."""

import json
import math
import os
import shutil
import threading
import time

import pytest

from tests.support import eventually
from tests.view.runs import START, MadeUpRun, document, eventful, trainwire
from trainwire._run.storage import event_log
from trainwire._run.view import events, summary
from trainwire._run.view.history import History

COMMANDS = ("status", "status --json", "show", "show --json", "why", "logs --tail 7", "logs --json --rank 1 --tail 3")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for module in (event_log, summary):
        monkeypatch.setattr(module, "BLOCK_BYTES", 2000)
    monkeypatch.setattr(summary, "_SAVE_EVERY_BYTES", 200)
    monkeypatch.setattr(summary, "_SAVE_EVERY_SIZES", 0)


@pytest.fixture
def decoded(monkeypatch):
    """The lines that have been read."""
    lines, decode = [], events.decode
    monkeypatch.setattr(events, "decode", lambda line: lines.append(line) or decode(line))
    return lines


def chatter(run, lines, rank=0):
    for number in range(lines):
        run.add("output", 0.1, rank=rank, host="node0", stream="stdout", text=f"line {number} é\udcff")
    return run


def varied(folder):
    """Two runs, with all that is hard to store. The second is killed in mid-line."""
    eventful(folder, 2, 10)
    run = chatter(MadeUpRun(folder, score="loss").start(), 2, rank=1)
    run.add("resumed", step=0, source="start").add("notice", text="warning: two\nlines")
    run.train(range(5), lambda step: {"loss": -math.inf, "huge": 10**30, "flag": True, "odd\udcff": [None, "\udcff"]})
    chatter(run, 20).add("gap", entries=500).add("report", rank="damaged").measure()
    run.add("worker_raised", rank=1, traceback="Traceback\nValueError").kill(1).start().add("recovered", seconds=3)
    chatter(run, 20).add("stuck", text="Rank 1 is stuck.", ranks=[1], seconds=2).close()
    with (folder / "events.jsonl").open("a") as log:
        log.write('{"event": "outp')
    return folder


def answers(capsys, folder):
    page = folder.parent / "page.html"
    said = [trainwire(capsys, *command.split(), folder) for command in (*COMMANDS, f"show --html {page}")]
    assert {code for code, _, _ in said} == {0}
    return said, page.read_text()


def from_the_log_alone(capsys, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(summary, "LOG_FILE", "")
        return answers(capsys, folder)


@pytest.fixture
def stopped_clock(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: START + 1000)


@pytest.mark.usefixtures("stopped_clock")
def test_a_summary_made_at_any_line_folds_on_to_the_same_state(tmp_path):
    log = varied(tmp_path / "run") / "events.jsonl"
    whole, expected = log.read_bytes(), History(log).catch_up().summary
    expected.sections = []
    for end in (at for at, byte in enumerate(whole) if byte == ord("\n") and at > 400):
        (log.parent / ".summary").unlink()
        log.write_bytes(whole[: end + 9])  # the writer is in mid-line
        History(log).catch_up()
        log.write_bytes(whole)
        history = History(log)
        assert history.summary.offset == end + 1
        history.catch_up().summary.sections = []
        assert repr(history.summary) == repr(expected)


@pytest.mark.usefixtures("stopped_clock")
def test_a_live_run_and_then_a_killed_one_answer_as_from_the_log_alone(capsys, tmp_path, monkeypatch):
    run = MadeUpRun(varied(tmp_path / "run")).start().train(range(60))
    with run.locked():
        assert answers(capsys, run.folder) == from_the_log_alone(capsys, run.folder, monkeypatch)
        chatter(run.kill(0).start(), 50).log.flush()
        assert answers(capsys, run.folder) == from_the_log_alone(capsys, run.folder, monkeypatch)
        assert "60 reports before the restart" in trainwire(capsys, "status", run.folder)[1]
    run.close()
    assert answers(capsys, run.folder) == from_the_log_alone(capsys, run.folder, monkeypatch)
    assert document(capsys, "status", run.folder)["state"] == "dead"


@pytest.mark.usefixtures("stopped_clock")
@pytest.mark.parametrize(
    "spoil",
    [
        lambda file, log: file.write_bytes(b""),
        lambda file, log: file.write_bytes(file.read_bytes()[:-50]),
        lambda file, log: file.write_bytes(file.read_bytes().replace(b"SIGKILL", b"SIGTERM")),
        lambda file, log: file.write_bytes(file.read_bytes().replace(b'"format":', b'"format":9', 1)),
        lambda file, log: (file.unlink(), file.mkdir()),
        lambda file, log: os.truncate(log, log.stat().st_size // 2),
        lambda file, log: log.write_bytes(log.read_bytes().replace(b"SIGKILL", b"a kill", 1) + bytes(100)),
        lambda file, log: shutil.copy(eventful(log.parent / "other", 3, 500) / log.name, log),
    ],
    ids=["empty", "torn", "altered", "newer", "unwritable", "log cut", "log edited", "log replaced"],
)
def test_a_summary_that_cannot_be_trusted_does_no_harm(capsys, tmp_path, monkeypatch, spoil):
    log = varied(tmp_path / "run") / "events.jsonl"
    History(log).catch_up()
    spoil(log.parent / ".summary", log)
    assert History(log).summary.offset == 0
    shown = [document(capsys, "show", log.parent) for _ in range(2)]
    monkeypatch.setattr(summary, "LOG_FILE", "")
    assert shown == [document(capsys, "show", log.parent)] * 2


@pytest.mark.parametrize("options", ["", "--rank 0", "--rank 1", "--rank 0 --rank 1", "--json", "--json --rank 1"])
def test_the_tail_is_the_end_of_the_whole(capsys, tmp_path, options):
    folder = varied(tmp_path / "run")
    whole = trainwire(capsys, "logs", folder, *options.split())[1].splitlines()
    header, lines = (whole[:1], whole[1:]) if "--json" in options else ([], whole)
    assert sum("run again" in line or "run_started" in line for line in lines) == ("--rank" not in options)
    for count in (0, 1, 3, 33, 1000):
        tail = trainwire(capsys, "logs", folder, *options.split(), "--tail", count)[1].splitlines()
        assert tail == header + lines[max(len(lines) - count, 0) :]


def test_ranks_that_share_a_bit_are_told_apart(capsys, tmp_path):
    folder = chatter(chatter(MadeUpRun(tmp_path, each=40), 1, rank=1), 1, rank=64).end()
    assert trainwire(capsys, "logs", folder, "--rank", 1, "--tail", 5)[1] == "[rank 1] line 0 é?\n"
    assert trainwire(capsys, "logs", folder, "--rank", 1, "--rank", 64)[1].count("\n") == 2


def test_following_goes_on_right_after_the_tail(capsys, tmp_path, decoded):
    run = chatter(chatter(MadeUpRun(tmp_path).start(), 100, rank=1), 100)

    def go_on():
        eventually(lambda: sum(b"line 98" in line and b'"rank": 1' in line for line in decoded) == 2)
        chatter(chatter(run, 2, rank=1), 50).end()

    with run.locked():
        threading.Thread(target=go_on).start()
        out = trainwire(capsys, "logs", tmp_path, "--rank", 1, "--tail", 2, "--follow")[1]
    assert out.splitlines() == [f"[rank 1] line {number} é?" for number in (98, 99, 0, 1)]


def test_with_a_summary_little_of_a_long_log_is_read(capsys, tmp_path, decoded):
    run = chatter(MadeUpRun(tmp_path / "run").start(), 2, rank=1)
    folder = chatter(run, 3000).train(range(1000)).end()
    (folder / "events.jsonl").chmod(0o640)
    History(folder / "events.jsonl").catch_up()
    assert (folder / ".summary").stat().st_mode & 0o777 == 0o640
    for command in (*COMMANDS, "attach", f"show --html {tmp_path}/page.html"):
        decoded.clear()
        assert trainwire(capsys, *command.split(), folder)[0] == 0
        assert len(decoded) < 300, command


def test_the_driver_keeps_the_summary_of_its_run(plain_fit, tmp_path):
    file = tmp_path / "run" / ".summary"

    def train():
        print("hello")
        deadline = time.monotonic() + 60
        while not file.exists() and time.monotonic() < deadline:
            time.sleep(0.02)

    plain_fit(train, 1)
    assert json.loads(file.read_bytes().partition(b"\n")[0])["format"] == summary.FORMAT
    assert History(file.with_name("events.jsonl")).latest.start.pid == os.getpid()
