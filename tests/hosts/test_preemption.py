"""A save on several hosts. The script is that of the tests on one."""

import time

from tests.lab import networks
from tests.lab.joined import Pods
from tests.lab.ssh import HOME, start_sshd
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


def over_ssh(lab):
    """Returns the first host, and the words after `trainwire run`. The script saves in that host's folder."""
    laptop, _, _ = networks.lan(lab, 3)
    start_sshd(lab)
    write(laptop.path("/mnt/project/saver.py"), f"\n    import os; os.chdir({str(laptop.folder)!r})" + SAVER)
    return laptop, "--name a --hosts node2,node3 --backend grpc saver.py handler"


def test_a_save_outlasts_the_login_on_a_host_that_shuts_down(lab):
    laptop, words = over_ssh(lab)
    first, saves = lab.hosts[1], laptop.folder / "saves"
    driver = laptop.start(f"cd /mnt/project; trainwire run {words}")
    eventually(lambda: driver.output.count("ready") == 2)
    first.sh(f"kill -TERM {' '.join(map(str, first.pids('trainwire._[a]gent')))}")
    eventually(lambda: saves.exists() and "got SIGTERM; the workers" in driver.output, 20)
    first.sh(f"kill -TERM {' '.join(map(str, first.pids('sshd[:] root')))}")
    assert driver.wait(20).code == 75, driver.output
    (laptop.folder / "go").touch()
    eventually(lambda: not first.pids("trainwire._[a]gent"), 20)
    assert saves.read_text() == "began\nended\n"


def test_a_detached_run_on_other_hosts_has_the_users_limit_and_signals(lab):
    laptop, words = over_ssh(lab)
    first = lab.hosts[1]
    laptop.sh(f"cd /mnt/project; PET_SHUTDOWN_TIMEOUT=2 trainwire run --detach --signals-to-handle SIGUSR1 {words}")
    run = first.path(f"{HOME}/trainwire_results/a")
    eventually(lambda: sum(event["text"] == "ready" for event in events_of(run, "output")) == 2)
    first.sh(f"kill -USR1 {events_of(run, 'run_started')[0]['pid']}")
    assert eventually(lambda: events_of(run, "run_ended"), 20)[0]["status"] == "preempted"
    assert (laptop.folder / "saves").read_text() == "began\n"
    assert "have had 2 s (--shutdown-timeout)" in (run / "events.jsonl").read_text()


JOINED = """
    import os, signal, sys, time

    def save(*_):
        time.sleep(1 + int(os.environ["RANK"]))
        print("saved")
        sys.exit()

    signal.signal(signal.SIGTERM, save if sys.argv[1] != "TERM" else print)
    try:
        print("ready")
        time.sleep(600)
    except KeyboardInterrupt:
        save()
"""


def test_a_later_host_lets_its_workers_save_after_any_signal_for_as_long_as_the_user_says(lab, tmp_path):
    networks.lan(lab)
    pods, script = Pods(lab), write(tmp_path / "saver.py", JOINED)
    for name, hosts, flags in [("HUP", [1], []), ("INT", [1, 0], []), ("TERM", [1], ["--shutdown-timeout=1"])]:
        leader = pods.start([f"--storage-path={tmp_path}", "--backend=grpc", *flags, script, name])
        eventually(lambda: leader.output.count("ready") == 2)  # noqa: B023
        for host in hosts:
            pods.signal(host, name)
        first, second = (command.wait(20) for command in pods.commands.values())
        assert first.code == (130 if name == "INT" else 75), first.output
        assert first.output.count("] saved") == (0 if flags else 2), first.output
        assert not flags or "have had 1 s (--shutdown-timeout)" in first.output + second.output
