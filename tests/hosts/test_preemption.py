"""A save on several hosts. The script is that of the tests on one."""

import time

from tests.lab import networks
from tests.lab.joined import Pods
from tests.supervisor.test_preemption import SAVER
from tests.support import events_of, eventually, write


def test_an_evicted_host_has_every_rank_save_once_and_may_leave_before_the_save_has_ended(lab, tmp_path):
    head, _ = networks.lan(lab)
    pods, saves = Pods(lab), head.folder / "saves"
    script = write(tmp_path / "saver.py", f"\n    import os; os.chdir({str(head.folder)!r})" + SAVER)
    leader = pods.start(["--name=run", f"--storage-path={tmp_path}", "--backend=grpc", script, "flag"])
    eventually(lambda: leader.output.count("ready") == 2)
    pods.signal(1, "TERM")
    eventually(saves.exists, 20)
    pods.commands[1].wait(20)
    time.sleep(2)
    (head.folder / "go").touch()
    assert leader.wait(20).code == 75, leader.output
    assert saves.read_text() == "began\nended\n"
    assert events_of(tmp_path / "run", "run_ended")[0]["status"] == "preempted"
