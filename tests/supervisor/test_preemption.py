"""A save is not cut short, and a job that left early has not finished. The life cycle's tests cover long waits."""

import itertools
import os
import signal
import subprocess
import sys
import time

import pytest

import trainwire
from tests.loops import attempt, rank, read, save
from tests.support import events_of, eventually, write

pytestmark = pytest.mark.timeout(90)

# Rank 0's save lasts until the test lets it end. Rank 1 leaves at once.
SAVER = """
    import atexit, os, signal, sys, time
    way, is_first, asked = sys.argv[1], os.environ["RANK"] == "0", []

    def save():
        if is_first:
            with open("saves", "a") as saves:
                print("began", file=saves, flush=True)
                while not os.path.exists("go"):
                    time.sleep(0.02)
                print("ended", file=saves)

    def handle(number, _):
        print("got", signal.Signals(number).name)
        if way == "flag":
            return asked.append(number)
        atexit.register(save) if way == "exit handler" else save()
        sys.exit(0 if way == "handler" else 143)

    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, handle)
    print("ready")
    while not asked:
        time.sleep(0.02)
    save()
"""


class Run:
    def __init__(self, folder, *flags, way="handler", script=SAVER, **variables):
        self.folder, self.path, self._log = folder, folder / "run", folder / "log"
        words = ["--name=run", f"--storage-path={folder}", "--workers=2", "--backend=grpc", *flags]
        command = [sys.executable, "-m", "trainwire", "run", *words, write(folder / "saver.py", script), way]
        with self._log.open("w") as log:
            self.driver = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=os.environ | variables)

    @property
    def output(self):
        return self._log.read_text()

    def await_start(self):
        eventually(lambda: self.output.count("ready") == 2)
        return {event["rank"]: event["pid"] for event in eventually(self._both_started)}

    def _both_started(self):
        started = events_of(self.path, "worker_started")
        return len(started) == 2 and started

    def await_save(self):
        eventually((self.folder / "saves").exists)

    def finish_save(self):
        self.await_save()
        time.sleep(1.2)  # long enough for the supervisor to act on rank 1's end
        (self.folder / "go").touch()
        code = self.driver.wait(30)
        assert (self.folder / "saves").read_text() == "began\nended\n", self.output
        assert events_of(self.path, "run_ended")[0]["status"] == "preempted"
        assert "pre-empted" in self.output.splitlines()[-1]
        return code


@pytest.fixture
def start(tmp_path):
    runs = []
    yield lambda *flags, **settings: runs.append(Run(tmp_path, *flags, **settings)) or runs[-1]
    for run in runs:
        run.driver.kill()
        run.driver.wait()


@pytest.mark.parametrize("way", ["handler", "exit handler", "flag"])
def test_a_script_saves_once_though_every_process_gets_sigterm_and_the_driver_gets_it_twice(start, way):
    run = start(way=way)
    pids = run.await_start()
    run.driver.terminate()
    eventually(lambda: "got SIGTERM" in run.output)
    run.driver.terminate()
    run.await_save()
    os.kill(pids[0], signal.SIGTERM)
    assert run.finish_save() == -signal.SIGTERM


def test_a_script_that_exits_with_0_after_a_workers_sigterm_has_not_finished(start):
    run = start(way="flag")
    os.kill(run.await_start()[1], signal.SIGTERM)
    assert run.finish_save() == 75


@pytest.mark.parametrize(("flags", "number"), [([], signal.SIGHUP), (["--signals-to-handle=SIGUSR1"], signal.SIGUSR1)])
def test_other_signals_reach_the_script_as_under_torchrun(start, flags, number):
    run = start(*flags)
    run.await_start()
    run.driver.send_signal(number)
    assert run.finish_save() == -number
    assert run.output.count(f"] got {number.name}") == 2


def test_the_users_limit_ends_a_save_and_is_named(start):
    run = start(TORCH_ELASTIC_SHUTDOWN_TIMEOUT="1")
    run.await_start()
    run.driver.terminate()
    assert run.driver.wait(20) == -signal.SIGTERM
    assert "have had 1 s (--shutdown-timeout)" in run.output


def test_a_later_signal_ends_a_save(start):
    run = start()
    run.await_start()
    run.driver.terminate()
    run.await_save()
    time.sleep(1.1)
    run.driver.terminate()
    assert run.driver.wait(20) == -signal.SIGTERM


@pytest.mark.parametrize(
    "flag", ["--shutdown-timeout=-1", "--signals-to-handle=SIGTERM,SIGKILL", "--signals_to_handle=X"]
)
def test_a_bad_value_is_refused(start, flag):
    run = start(flag)
    assert (run.driver.wait(20), flag.partition("=")[0].replace("_", "-") in run.output) == (2, True)


def test_a_function_that_returns_when_it_is_told_is_restarted(plain_fit):
    def train():
        first = int(read(checkpoint)) if (checkpoint := trainwire.get_checkpoint()) else 0
        for step in range(first, 99):
            if trainwire.get_preemption_info():
                save(step)
                return step
            if attempt() == 0 and step >= 5:
                if (step, rank()) == (5, 1):
                    os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.2)
        return 99

    result = plain_fit(train)
    assert result.return_value == 99
    assert [event["kind"] for event in events_of(result.path, "failure")] == ["preempted"]


def test_a_function_that_ends_without_having_seen_the_notice_has_finished(plain_fit, tmp_path):
    def train():
        trainwire.get_preemption_info()
        os.kill(os.getpid(), signal.SIGTERM)
        eventually(lambda: "got SIGTERM" in (tmp_path / "run" / "events.jsonl").read_text())
        time.sleep(0.5)
        save("last")
        return attempt()

    result = plain_fit(train, 1)
    assert (result.return_value, read(result.checkpoint)) == (0, "last")


def test_ctrl_c_lets_a_function_checkpoint_on_its_way_out(tmp_path):
    script = """
        import os, signal, sys, time, trainwire
        from tests.loops import save
        from trainwire._supervisor.trainer import Trainer

        def train(config):
            try:
                time.sleep(0.3)
                os.kill(config["driver"], signal.SIGINT)
                time.sleep(600)
            finally:
                save("on the way out")

        run = trainwire.RunConfig("run", sys.argv[1])
        Trainer(train, train_loop_config={"driver": os.getpid()}, run_config=run).fit()
    """
    command = [sys.executable, write(tmp_path / "driver.py", script), tmp_path]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": os.getcwd()}).returncode == -signal.SIGINT
    assert read(trainwire.Result.from_path(tmp_path / "run").checkpoint) == "on the way out"


def test_a_loops_own_save_after_its_checkpoint_is_not_cut_short(plain_fit, tmp_path):
    def train():
        if attempt():
            return (tmp_path / "exported").exists()
        trainwire.get_preemption_info()
        os.kill(os.getpid(), signal.SIGTERM)
        for step in itertools.count():
            if trainwire.get_preemption_info():
                save(step)
                if rank() == 0:
                    break
            time.sleep(0.2)
        assert trainwire.get_preemption_info()  # from another place, so no step has passed
        time.sleep(5)
        return (tmp_path / "exported").touch()

    assert plain_fit(train).return_value


def test_a_loop_that_asks_jax_is_told_at_one_step_on_all_ranks(plain_fit, tmp_path):
    def train():
        from jax.experimental import multihost_utils

        for step in range(0 if attempt() else 6000):
            answers = [multihost_utils.reached_preemption_sync_point(step) for _ in range(1 + rank())]
            if all(answers):
                return (tmp_path / f"saved-{step}-{rank()}").touch()
            if step == 0:
                trainwire.collective.barrier()
            elif (step, rank()) == (5, 1):
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.01)
        return None

    assert [event["kind"] for event in events_of(plain_fit(train).path, "failure")] == ["preempted"]
    (first, _), (second, _) = (path.name.rsplit("-", 1) for path in tmp_path.glob("saved-*"))
    assert first == second


# Each reports a checkpoint first, from when on trainwire has a handler of its own.
HANDING_ON = """
    import os, signal, sys, time
    from tests.loops import save
    way = sys.argv[1]
    save("first")

    def hand_on(number, _):
        print("cleaned up")
        signal.signal(number, before)
        os.kill(os.getpid(), number)

    if way == "older handler":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
    if way == "unless handled":
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
    else:
        before = signal.signal(signal.SIGTERM, {"shield": signal.SIG_IGN, "deaf": print}.get(way, hand_on))
    print("ready")
    if way == "shield":
        time.sleep(2)
        print("saved")
        signal.signal(signal.SIGTERM, before)
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("way", "said"),
    [("default", "cleaned up"), ("older handler", "saved"), ("unless handled", "saved"), ("shield", "saved")],
)
def test_handlers_find_and_restore_what_they_would_under_torchrun(start, way, said):
    run = start(way=way, script=HANDING_ON, PYTHONPATH=os.getcwd())
    run.await_start()
    run.driver.terminate()
    assert (run.driver.wait(20), run.output.count(f"] {said}")) == (-signal.SIGTERM, 2), run.output


def test_the_user_soon_learns_how_to_end_the_wait_for_a_handler_that_does_nothing(start):
    run = start(way="deaf", script=HANDING_ON, PYTHONPATH=os.getcwd())
    run.await_start()
    run.driver.terminate()
    eventually(lambda: "a second signal ends them now" in run.output, 20)
    run.driver.terminate()
    assert run.driver.wait(20) == -signal.SIGTERM
