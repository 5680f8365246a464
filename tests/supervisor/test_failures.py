import os
import pickle
import re
import resource
import signal
import subprocess
import sys

import psutil
import pytest

import trainwire
from tests.support import events_of, eventually, write
from trainwire import TrainingFailedError
from trainwire._agent.protocol.events import Exited, Raised
from trainwire._supervisor.lifecycle.failures import Failure, to_fault


def rank_1_does(action):
    def train():
        import torch.distributed as dist

        try:
            if trainwire.get_context().get_world_rank() == 1:
                action()
            dist.barrier()
        finally:
            dist.destroy_process_group()  # so the peers fail too, perhaps first

    return train


def test_an_exception_is_reported_with_rank_host_and_traceback_above_those_it_caused(fit, tmp_path):
    def read_shard():
        raise KeyError("no such shard")

    with pytest.raises(TrainingFailedError) as caught:
        fit(rank_1_does(read_shard), 3)
    assert str(caught.value).startswith(f"Rank 1 on {os.uname().nodename} raised KeyError: 'no such shard'")
    assert re.search(r'test_failures.py", line \d+, in read_shard\n +raise KeyError', str(caught.value))
    assert isinstance(pickle.loads(pickle.dumps(caught.value)).worker_failures[1], KeyError)
    assert events_of(tmp_path / "run", "run_ended")[0]["status"] == "failed"
    assert not any(psutil.pid_exists(event["pid"]) for event in events_of(tmp_path / "run", "worker_started"))


def test_a_killed_worker_is_reported_as_killed_with_its_last_words(fit):
    def die():
        print("about to", end="")
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(TrainingFailedError, match=r"(?s)^Rank 1 on \S+ was killed by SIGKILL.*about to"):
        fit(rank_1_does(die))


def test_a_refused_allocation_is_reported_as_out_of_memory(fit):
    def hoard():
        import torch

        resource.setrlimit(resource.RLIMIT_AS, (64 << 30, 64 << 30))
        torch.empty(128 << 30, dtype=torch.uint8)

    with pytest.raises(TrainingFailedError, match=r"^Rank 1 on \S+ ran out of memory"):
        fit(rank_1_does(hoard))


def test_a_kill_that_the_kernel_counted_is_reported_as_out_of_memory(lab):
    # The kernel's counter is stood in for: a real kill needs a cgroup, or the whole machine's memory.
    host = lab.host("node1")
    host.sh("echo 'oom_kill 7' >vmstat; mount --bind vmstat /proc/vmstat; mount -t tmpfs no /sys/fs/cgroup")
    script = """
        import os, pathlib
        from trainwire._supervisor.trainer import Trainer
        def train():
            pathlib.Path("vmstat").write_text("oom_kill 8")
            os.kill(os.getpid(), 9)
        Trainer(train).fit()
    """
    assert (
        "Rank 0 on node1 ran out of memory, and the kernel"
        in host.run(["python", write(host.folder / "a.py", script)]).output
    )


def test_a_loaders_process_that_its_cgroup_counted_as_killed_is_reported_as_out_of_memory(lab):
    host = lab.host("node1")
    host.sh("mount -t tmpfs no /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory")
    script = """
        import os, pathlib
        from trainwire._supervisor.trainer import Trainer
        def count(kills):
            for name in ("memory.events", "memory/memory.oom_control"):
                pathlib.Path("/sys/fs/cgroup", name).write_text(f"oom_kill_disable 0\\noom_kill {kills}")
        def die(batch):
            count(1)
            os.kill(os.getpid(), 9)
        def train():
            from torch.utils.data import DataLoader
            list(DataLoader([1], num_workers=1, collate_fn=die))
        count(0)
        Trainer(train).fit()
    """
    output = host.run(["python", write(host.folder / "a.py", script)]).output
    assert "Rank 0 on node1 ran out of memory, and the kernel killed a process of its DataLoader." in output


def test_a_framework_that_does_not_import_is_reported(fit, tmp_path, monkeypatch):
    write(tmp_path / "broken" / "torch.py", "raise ImportError('libtorch.so is missing')")
    monkeypatch.syspath_prepend(tmp_path / "broken")
    with pytest.raises(TrainingFailedError, match=r"(?s)imports the framework.*libtorch.so is missing"):
        fit(lambda: None)


def test_a_death_outranks_the_connection_errors_that_arrived_before_it():
    echo = Raised("RuntimeError: Connection closed by peer", "...", None, blames_peer=True)
    error = to_fault([Failure(0, "a", echo), Failure(1, "a", echo), Failure(2, "b", Exited(-11, False))])
    assert (
        str(error.error) == "Rank 2 on b was killed by SIGSEGV.\n\nAfterwards, ranks 0-1 lost the connection to a peer"
    )


STUBBORN = """
    import ctypes, os, signal, subprocess, sys
    import trainwire
    from trainwire._supervisor.trainer import Trainer

    def train():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "600"])
        print("stuck")
        ctypes.PyDLL(None).sleep(600)  # holding the GIL

    scaling, run = trainwire.ScalingConfig(num_workers=2), trainwire.RunConfig("run", sys.argv[1])
    Trainer(train, scaling_config=scaling, run_config=run).fit()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_driver(tmp_path, number):
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    command = [sys.executable, write(tmp_path / "stubborn.py", STUBBORN), tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"TMPDIR": str(scratch)}) as driver:
        assert all(b"stuck" in driver.stdout.readline() for _ in range(2))
        family = psutil.Process(driver.pid).children(recursive=True)
        assert len(family) == 5
        driver.send_signal(number)
        assert driver.wait(20) != 0

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(is_gone, family)) and not list(scratch.glob("trainwire-*")), 20)
