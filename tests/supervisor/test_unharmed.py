"""Neither a job's errors, nor its output, nor a full disk under its log brings the supervisor down."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.lab import networks
from tests.support import events_of, eventually, write
from trainwire import WorkerGroupError
from trainwire._run.storage.event_log import EventLog, read_events

# The command, with its limits scaled down.
COMMAND = """
import sys
from trainwire import _printing
from trainwire._cli.main import main
_printing._BEHIND_BYTES, _printing._STALLED_BYTES, _printing._STALLED_S = 50_000, 100_000, 2
sys.exit(main())
"""


@contextlib.contextmanager
def running(folder, script, *flags, **streams):
    write(folder / "train.py", script)
    words = ["run", "--workers=2", "--name=run", "--storage-path=runs", *flags, "train.py", "--rate=1"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with subprocess.Popen([sys.executable, "-c", COMMAND, *words], cwd=folder, env=environment, **streams) as driver:
        try:
            yield driver
        finally:
            driver.kill()


SETTINGS = """
    import argparse, os, pathlib

    pathlib.Path(f"imported-by-{os.environ.get('RANK')}").touch()
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", required=True)
    parser.parse_args()

    class BadShard(Exception):
        pass
"""
OWN_ERROR = """
    import os, settings, trainwire

    trainwire.report({"error": settings.BadShard()})
    trainwire.collective.broadcast_from_rank_zero(settings.BadShard())
    raise settings.BadShard("attempt " + os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


def test_the_command_imports_no_module_of_the_job(tmp_path):
    write(tmp_path / "settings.py", SETTINGS)
    with running(tmp_path, OWN_ERROR, "--max-restarts=1", stderr=subprocess.PIPE, text=True) as driver:
        errors = driver.communicate(timeout=60)[1]
    assert (driver.returncode, "BadShard: attempt 1" in errors) == (1, True), errors
    assert sorted(path.name for path in tmp_path.glob("imported-by-*")) == ["imported-by-0", "imported-by-1"]


def test_fit_loads_an_exception_when_asked_and_outlives_its_module(plain_fit, tmp_path, monkeypatch):
    def train():
        sys.argv[1:] = ["--rate=1"]
        import settings

        raise settings.BadShard("cut short")

    monkeypatch.chdir(write(tmp_path / "settings.py", SETTINGS).parent)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(WorkerGroupError) as caught:
        plain_fit(train, 1)
    assert not (tmp_path / "imported-by-None").exists()
    assert "raised settings.BadShard: cut short" in str(caught.value.worker_failures[0])
    assert (tmp_path / "imported-by-None").exists()


FLOOD = """
    import os, pathlib, time

    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    pathlib.Path(f"pid{attempt}{os.environ['RANK']}").write_text(str(os.getpid()))
    for number in range(10**9 if os.environ["RANK"] == "0" else 0):
        print("a line of the log " * 50)
        if number == 20_000:
            pathlib.Path(f"flooded{attempt}").touch()
    time.sleep(600)
"""


def test_a_stalled_reader_stops_neither_the_job_nor_a_restart_nor_sigterm(tmp_path):
    with running(tmp_path, FLOOD, "--max-restarts=1", stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as driver:
        eventually((tmp_path / "flooded0").exists)
        os.kill(int((tmp_path / "pid01").read_text()), signal.SIGKILL)
        eventually((tmp_path / "flooded1").exists)
        assert psutil.Process(driver.pid).memory_info().rss < 300 << 20
        driver.terminate()
        assert driver.wait(60) in (-signal.SIGTERM, os.EX_TEMPFAIL)


LINES = """
    import os, pathlib, time

    if os.environ["RANK"] == "0":
        for number in range(int(os.environ["LINES"])):
            print(number, "x" * 200)
        pathlib.Path("printed").touch()
    elif os.environ.get("DIES"):
        time.sleep(1)
        os._exit(3)
"""


def numbers_in(output):
    return [int(line.split()[2]) for line in output.splitlines() if line.startswith(b"[rank 0] ")]


def test_a_slow_reader_slows_the_job_and_loses_no_line(tmp_path, monkeypatch):
    monkeypatch.setenv("LINES", "100000")  # more than can be on the way: a few messages of 10,000 lines
    with running(tmp_path, LINES, stdout=subprocess.PIPE) as driver:
        output = b""
        while len(output) < 200_000:
            output += os.read(driver.stdout.fileno(), 8192)
            time.sleep(0.1)
        assert not (tmp_path / "printed").exists()
        output += driver.stdout.read()
        assert (numbers_in(output), driver.wait()) == (list(range(100_000)), 0)


def test_a_death_is_heard_while_a_slow_reader_holds_the_output_back(tmp_path, monkeypatch):
    monkeypatch.setenv("LINES", "10000000")
    monkeypatch.setenv("DIES", "1")
    with running(tmp_path, LINES, stdout=subprocess.PIPE) as driver:
        taken = len(os.read(driver.stdout.fileno(), 4096))
        while b'"worker_exited"' not in (tmp_path / "runs/run/events.jsonl").read_bytes():
            taken += len(os.read(driver.stdout.fileno(), 4096))
            time.sleep(0.2)
            assert taken < 300_000


def test_the_end_waits_for_a_stalled_reader_who_learns_what_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("LINES", "20000")
    with running(tmp_path, LINES, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as driver:
        assert any(b"waiting for the rest of the output to be read" in line for line in driver.stderr)
        output = driver.stdout.read()
        assert driver.wait() == 0
    kept = numbers_in(output)
    assert kept == list(range(len(kept)))
    assert f"so {20_000 - len(kept):,} lines are left out here".encode() in output
    assert len(events_of(tmp_path / "runs/run", "output")) == 20_000


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_signal_ends_that_wait(tmp_path, monkeypatch, number):
    monkeypatch.setenv("LINES", "400")
    with running(tmp_path, LINES, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as driver:
        assert any(b"finished in" in line for line in driver.stderr)
        driver.send_signal(number)
        assert driver.wait(30) in (0, 130, -signal.SIGTERM, os.EX_TEMPFAIL)


def test_output_to_a_full_disk_or_a_closed_pipe_does_not_fail_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("LINES", "100")
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "wb") as full, running(tmp_path, LINES, stdout=full, stderr=writer) as driver:
        os.close(writer)
        assert driver.wait(60) == 0


def test_a_joined_hosts_stalled_reader_does_not_hold_the_run_up(lab):
    first, second = networks.lan(lab, 2)
    script = write(first.folder / "train.py", 'for _ in range(3000): print("x" * 200)')
    words = f"--nnodes 2 --master-addr {first.address} {script}"
    leader = first.start(f"trainwire run --node-rank 0 {words}")
    reader = f"until [ -e {first.folder}/ended ]; do sleep 0.1; done; grep -c 'rank 1. x'"
    follower = second.start(f"trainwire run --node-rank 1 {words} 2>&1 | {{ {reader}; }}")
    assert leader.wait(60).code == 0
    (first.folder / "ended").touch()
    assert follower.wait(60).output == "3000\n"


FULL_DISK = """
    import os, sys, tempfile, time
    from pathlib import Path
    import trainwire

    def save(step):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state").write_bytes(bytes(700_000))
            trainwire.report({"step": step}, trainwire.Checkpoint(folder), "latest")

    def chatter():
        for number in range(3000):
            print("x" * 1000)
            trainwire.report({"number": number})
        trainwire.collective.barrier()

    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        for step in range(2):
            chatter()
            save(step)
        os.system("cat /dev/zero >/mnt/disk/other 2>/dev/null")
        chatter()
        raise RuntimeError("once")
    os.remove("/mnt/disk/other")
    save(2)
"""


def test_the_log_gives_way_to_checkpoints_and_a_full_disk_under_it_ends_nothing(lab):
    host = lab.host("node1")
    host.sh("mkdir /mnt/disk; mount -t tmpfs -o size=2m tmpfs /mnt/disk")
    script = write(host.folder / "train.py", FULL_DISK)
    result = host.run(f"trainwire run --workers 1 --max-restarts 1 --name run --storage-path /mnt/disk {script}")
    assert result.code == 0, result.output[-3000:]
    assert (result.output.count("x" * 1000), result.output.count("leaves entries out")) == (9000, 1)
    run = host.path("/mnt/disk/run")
    assert [event["metrics"]["step"] for event in events_of(run, "checkpoint")] == [0, 1, 2]
    assert [len(events_of(run, kind)) for kind in ("failure", "run_ended")] == [1, 1]
    missing = 2 * 9000 - len(events_of(run, "output")) - len(events_of(run, "report"))
    assert sum(gap["entries"] for gap in events_of(run, "gap")) >= missing > 0


def test_a_write_that_fails_midway_tears_no_line_and_holds_little(tmp_path):
    """The limit on a file's size stands for a quota, of which the disk's free room shows nothing."""
    script = f"""
        import pathlib, resource
        from {EventLog.__module__} import EventLog

        log = EventLog(path := pathlib.Path("events.jsonl"))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        for number in range(3000):
            log.append("notice", number=number)
            log.append("output", text="x" * 100)
        log.flush()
        assert path.read_bytes().endswith(b"}}\\n") and log.trouble == "File too large"
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        log.close()
    """
    subprocess.run([sys.executable, write(tmp_path / "write.py", script)], cwd=tmp_path, check=True)
    _, *events = read_events(tmp_path / "events.jsonl")
    assert events == [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()[1:]]
    (gap,) = [event for event in events if event["event"] == "gap"]
    assert len(events) - 1 + gap["entries"] == 6000
    assert (len(events) < 1020, events[-1]["number"]) == (True, 2999)


def test_a_callback_that_prints_to_a_stalled_reader_holds_up_nothing(tmp_path):
    script = """
        import pathlib, trainwire
        from trainwire._supervisor.trainer import Trainer

        class Chatty(trainwire.UserCallback):
            def after_report(self, context, metrics, checkpoint):
                print(metrics[0]["step"], "x" * 100_000, flush=True)

            def after_run(self, context, error):
                pathlib.Path("ended").touch()

        run = trainwire.RunConfig("run", "runs", callbacks=[Chatty()])
        Trainer(lambda: [trainwire.report({"step": step}) for step in range(5)], run_config=run).fit()
    """
    command = [sys.executable, write(tmp_path / "driver.py", script)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as driver:
        eventually((tmp_path / "ended").exists, 20)
        assert [int(line.split()[0]) for line in driver.stdout] == list(range(5))


def test_output_that_is_redirected_to_the_checkpoints_disk_gives_way(lab):
    script = """
        import tempfile, time, trainwire
        from pathlib import Path

        for step in range(2):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "state").write_bytes(bytes(4 << 20))
                trainwire.report({"step": step}, trainwire.Checkpoint(folder), "latest")
            for _ in range(0 if step else 80):
                print(*["x" * 10_000] * 10, sep="\\n")
                time.sleep(0.01)
    """
    host = lab.host("node1")
    host.sh("mkdir /mnt/disk; mount -t tmpfs -o size=10m tmpfs /mnt/disk")
    words = f"--workers 1 --name run --storage-path /mnt/disk {write(host.folder / 'train.py', script)}"
    result = host.run(f"trainwire run {words} >/mnt/disk/out")
    assert result.code == 0, result.output
    assert "checkpoints need the room on this disk" in host.path("/mnt/disk/out").read_text()
