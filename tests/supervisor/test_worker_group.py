import multiprocessing
import os
import signal
import time

import psutil
import pytest

import trainwire
from tests.loops import rank
from trainwire import WorkerGroup, WorkerGroupError
from trainwire._supervisor.lifecycle.messages import HostLost


def test_workers_live_between_calls_and_survive_an_exception():
    with WorkerGroup(num_workers=3) as group:
        pids = [worker.metadata.pid for worker in group.workers]
        assert group.execute(os.getpid) == pids
        assert group.execute_single(2, lambda base, by: base + by * rank(), 1, by=10) == 21
        with pytest.raises(WorkerGroupError, match=r"^Rank 0 on \S+ raised ZeroDivisionError"):
            group.execute(lambda: 1 / rank())
        assert group.execute(len, bytes(3_000_000)) == [3_000_000] * 3
        assert group.execute(lambda: trainwire.collective.broadcast_from_rank_zero(os.getpid())) == pids[:1] * 3
        assert (group.workers[0].metadata.hostname, group.workers[0].metadata.gpu_ids) == (os.uname().nodename, [])
    assert not any(map(psutil.pid_exists, pids))
    with pytest.raises(RuntimeError, match="shut down"):
        group.execute(print)


def test_a_worker_that_dies_ends_the_group(capfd):
    group = WorkerGroup(2)
    with pytest.raises(WorkerGroupError, match=r"Rank 1 on \S+ exited with code 3"):
        group.execute(lambda: os._exit(3) if rank() else time.sleep(600))
    assert not group.workers
    assert "finished" not in capfd.readouterr().err
    with pytest.raises(RuntimeError, match="shut down"):
        group.execute(print)


def test_ctrl_c_at_any_moment_of_a_call_ends_the_group():
    group = WorkerGroup(1)
    with pytest.raises(KeyboardInterrupt):
        group.execute(os.kill, os.getpid(), signal.SIGINT)
    assert not group.workers


def test_an_elastic_group_does_not_restart_with_workers_that_have_lost_their_state():
    group = WorkerGroup((1, 2))
    group._supervisor.feed(HostLost(0, "was lost.", is_up=False))
    with pytest.raises(WorkerGroupError, match="was lost"):
        group.execute(print)


@pytest.mark.parametrize(
    ("each", "ids"), [(0.5, [["5"], ["5"]]), (1, [["5"], ["GPU-ab"]]), (2, [["5", "GPU-ab"], ["1", "0"]])]
)
def test_gpus_are_taken_from_those_that_are_visible(monkeypatch, each, ids):
    def own_gpus():
        from trainwire._agent.worker.context import current_spec

        return [os.environ["CUDA_VISIBLE_DEVICES"].split(",")[index] for index in current_spec("test").gpus]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-ab,1,0")
    with WorkerGroup(2, {"GPU": each}) as group:
        assert group.execute(own_gpus) == [worker.metadata.gpu_ids for worker in group.workers] == ids


def test_a_fork_of_the_driver_does_not_keep_workers_alive():
    with WorkerGroup(1) as group:
        pid = group.workers[0].metadata.pid
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))).start()
    is_alive = psutil.pid_exists(pid)
    child.kill()
    assert not is_alive
