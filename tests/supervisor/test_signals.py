"""The driver gets a signal in each phase of a run."""

import signal
import subprocess
import sys
import time

import pytest

from tests.support import events_of, eventually, write

DRIVER = """
    import os, pathlib, sys, time
    import trainwire
    from trainwire._supervisor.trainer import Trainer

    folder, moment = pathlib.Path(sys.argv[1]), sys.argv[2]

    def pause():
        (folder / "ready").touch()
        time.sleep(2 if moment == "before the run" else 600)

    class SlowToLoad:
        def __reduce__(self):
            return (pause if moment == "starting" else dict), ()

    class Listener(trainwire.UserCallback):
        def before_run(self, run_context):
            if moment == "before the run":
                pause()

        def after_exception(self, run_context, worker_exceptions):
            if moment == "backing off" and str(worker_exceptions[0]) == "2":
                (folder / "ready").touch()

        def after_run(self, run_context, error):
            print("after_run:", type(error).__name__)

    def train(config):
        if moment == "backing off":
            raise KeyError(int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
        pause()

    run = trainwire.RunConfig("run", folder, failure_config=trainwire.FailureConfig(-1), callbacks=[Listener()])
    Trainer(train, train_loop_config={"slow": SlowToLoad()}, run_config=run).fit()
"""


@pytest.mark.parametrize("moment", ["before the run", "starting", "training", "backing off"])
def test_sigterm_ends_the_run_in_order_and_then_the_driver(tmp_path, moment):
    command = [sys.executable, "-u", write(tmp_path / "driver.py", DRIVER), tmp_path, moment]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        eventually((tmp_path / "ready").exists)
        driver.send_signal(signal.SIGTERM)
        assert (driver.communicate(timeout=60)[0], driver.returncode) == ("after_run: PreemptionError\n", -15)
    (ended,) = events_of(tmp_path / "run", "run_ended")
    assert ended["error"] == "The run was pre-empted: the driver got SIGTERM."


SLOW_CALLBACK = """
    import itertools, pathlib, sys, time
    import trainwire
    from trainwire._supervisor.trainer import Trainer

    class Slow(trainwire.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            pathlib.Path(sys.argv[1], "ready").touch()
            time.sleep(float(sys.argv[2]))

    def train():
        for _ in itertools.count():
            trainwire.report({})

    Trainer(train, run_config=trainwire.RunConfig("run", sys.argv[1], callbacks=[Slow()])).fit()
"""


@pytest.mark.parametrize(("number", "callback_s"), [(signal.SIGINT, 600), (signal.SIGTERM, 0.3)])
def test_a_slow_callback_does_not_make_the_driver_deaf(tmp_path, number, callback_s):
    command = [sys.executable, write(tmp_path / "driver.py", SLOW_CALLBACK), tmp_path, str(callback_s)]
    with subprocess.Popen(command) as driver:
        eventually((tmp_path / "ready").exists)
        driver.send_signal(number)
    assert driver.returncode == -number
    assert len(events_of(tmp_path / "run", "run_ended")) == 1


CHATTER = """
    import itertools, os, sys
    import trainwire
    from trainwire._supervisor.trainer import Trainer

    def train(config):
        with open(config["file"], "ab", buffering=0) as printed:
            for number in itertools.count():
                os.write(1, b"%d\\n" % number)
                printed.write(b".")

    Trainer(train, train_loop_config={"file": sys.argv[2]}, run_config=trainwire.RunConfig("run", sys.argv[1])).fit()
"""


def test_ctrl_c_loses_no_line_that_a_worker_has_printed(tmp_path):
    command = [sys.executable, write(tmp_path / "driver.py", CHATTER), tmp_path, tmp_path / "printed"]
    with (tmp_path / "out").open("w") as out, subprocess.Popen(command, stdout=out) as driver:
        eventually(lambda: (tmp_path / "out").stat().st_size > 20_000)
        time.sleep(0.1)
        driver.send_signal(signal.SIGINT)
    lines = (tmp_path / "out").read_text().splitlines()
    assert len(lines) >= (tmp_path / "printed").stat().st_size
    assert lines == [f"[rank 0] {number}" for number in range(len(lines))]
    assert len(events_of(tmp_path / "run", "output")) == len(lines)
    assert events_of(tmp_path / "run", "run_ended")[0]["status"] == "interrupted"
