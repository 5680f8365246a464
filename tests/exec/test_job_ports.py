"""The links are checked whenever a job stands still, which may be before it has bound its own ports."""

import contextlib
import socket
import sys

import pytest

from tests.lab import networks
from tests.support import FLAGS, assert_all_print, write
from trainwire._cli.main import main
from trainwire._hosts.joined import calling
from trainwire._link.listener import Listener
from trainwire._net import messages
from trainwire._net.choose import choose
from trainwire._net.probe import sockets
from trainwire._net.probe.prober import Prober
from trainwire._net.report import NetworkSettings
from trainwire._net.survey import Contact, survey
from trainwire._net.timing import broken_links

# New connections are dropped, so the check listens for seconds. The job binds its ports just then.
BINDS_DURING_THE_CHECK = """
    import json, os, socket, subprocess, threading, time

    subprocess.run("nft -f drop.nft", shell=True, check=True)
    import jax, psutil  # a Python is watched once it has imported a framework

    def bind():
        while not any(one.status == "LISTEN" for one in psutil.net_connections("tcp")):
            time.sleep(0.1)
        config = json.loads(os.environ["TF_CONFIG"])
        task_port = config["cluster"]["worker"][config["task"]["index"]].rpartition(":")[2]
        for port in (task_port, os.environ["MASTER_PORT"]):
            socket.create_server(("", int(port))).close()
        print("BOUND")
        time.sleep(1)  # the other host's watcher ends with this one

    (thread := threading.Thread(target=bind)).start()
    thread.join()
"""
CHECKS_TWICE = """
    import os, subprocess
    from trainwire import NetworkConfig
    from trainwire._hosts.launchers.schedulers import Flags, from_flags
    from trainwire._net.choose import choose
    from trainwire._net.timing import broken_links
    from trainwire._supervisor.joined.meeting import TRAIN, Meeting, MeetingOptions

    def conclude(hosts, agents, report):
        def check():
            return [(link.source, link.target) for link in broken_links(agents, report, choose(report))]

        before = check()
        subprocess.run("nft -f drop.nft", shell=True, check=True)
        print("broken:", before, check())
        return [b"", b""]

    job = from_flags(Flags(2, int(os.environ["NODE_RANK"]), os.environ["HEAD_ADDR"]), os.environ)
    Meeting(job, MeetingOptions("grpc", NetworkConfig(), 60), TRAIN, print).hold(conclude)
"""
DROP = "table inet job { chain in { type filter hook input priority 0; tcp flags == syn drop; }; }\n"


@pytest.mark.parametrize("options", ["--backend grpc", "--ports 20000-20002"])
def test_under_exec_the_job_can_bind_its_ports_while_the_links_are_checked(lab, options):
    for host in networks.lan(lab):
        write(host.folder / "job.py", BINDS_DURING_THE_CHECK)
        write(host.folder / "drop.nft", DROP)
    assert_all_print(lab.run_each(f"trainwire exec {FLAGS} {options} -- python job.py"), "BOUND")


def test_a_firewall_that_opens_only_the_jobs_port_is_no_broken_link_and_one_that_closes_it_is(lab):
    for host in networks.lan(lab):
        networks.only_ports(host, "29500")
    first = lab.hosts[0]
    job = write(first.folder / "job.py", CHECKS_TWICE)
    write(first.folder / "drop.nft", DROP)
    assert "broken: [] [(1, 0)]" in lab.run_each(f"python {job}")[0].output


class LoopbackCluster:
    """Two real probers. It notes every port on which they listen."""

    def __init__(self, probers):
        self.contacts = [Contact(), Contact()]
        self.listened_on = set()
        self._probers = probers

    def exchange(self, requests):
        replies = {host: self._probers[host].handle(request) for host, request in requests.items()}
        for reply in replies.values():
            if isinstance(reply, messages.Listening):
                self.listened_on.update(reply.ports)
        return replies


def test_beside_a_job_no_probe_takes_a_port_that_was_reserved_for_it():
    given = NetworkSettings(use=("127.0.0.1",), ports=(21870, 21875))
    with contextlib.ExitStack() as cleanup:
        cluster = LoopbackCluster([cleanup.enter_context(contextlib.closing(Prober(b"secret"))) for _ in range(2)])
        report = survey(cluster, "grpc", given)
        for reserved in sockets.reserve_ports(2, (21870, 21871)):
            cleanup.enter_context(reserved)
        cluster.listened_on.clear()
        assert broken_links(cluster, report, choose(report)) == []
        assert choose(survey(cluster, "grpc", given, beside_job=True))
    assert cluster.listened_on
    assert cluster.listened_on <= set(range(21872, 21876))


def test_the_port_of_jaxs_coordinator_stays_reserved_until_the_script_binds_it(tmp_path, capsys, monkeypatch):
    script = """
        import os, socket
        from trainwire._net.probe.sockets import is_unclaimed

        def never_called():
            import jax

        port = int(os.environ["MASTER_PORT"])
        assert not is_unclaimed(port)
        socket.create_server((os.environ["MASTER_ADDR"], port)).close()
    """
    monkeypatch.setattr(sys, "path", list(sys.path))
    code = main(["run", "--workers", "1", "--storage-path", str(tmp_path), str(write(tmp_path / "job.py", script))])
    assert code == 0, capsys.readouterr().err


def test_a_connection_to_the_rendezvous_leaves_its_own_port_to_the_job():
    with contextlib.ExitStack() as cleanup:
        listener = Listener(sockets.listen("127.0.0.1", 0), b"", lambda connection: connection.read(1))
        cleanup.callback(listener.close)
        kept = calling.call(["127.0.0.1"], listener.port, b"")
        cleanup.callback(kept.close)
        own, _ = kept.addresses
        assert cleanup.enter_context(socket.create_server(own)).getsockname() == own
