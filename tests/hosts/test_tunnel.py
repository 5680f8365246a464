"""Jobs on hosts between which only SSH is open."""

import re

import pytest

from tests.lab import networks
from tests.lab.ssh import HOME, start_sshd
from tests.support import JOBS, eventually, json_in, require, write
from trainwire import NetworkConfig
from trainwire._cli.main import main
from trainwire._net.ports import LIBRARY

THROUGH_TUNNELS = "through SSH tunnels"
# Each step makes a new group, whose listeners need new forwards.
ENDLESS = """
    import os, time
    import torch, torch.distributed as dist
    import trainwire
    from trainwire.torch import TorchTrainer

    def train():
        while True:
            total = torch.ones(100_000)
            dist.all_reduce(total, group=(group := dist.new_group(backend="gloo")))
            print(f"ATTEMPT {os.environ['TORCHELASTIC_RESTART_COUNT']} SUM {total[-1]:.0f}", flush=True)
            for _ in range(20):
                dist.barrier(group)
                time.sleep(0.1)

    run = trainwire.RunConfig(
        hosts=os.environ["HOSTS"],
        network=trainwire.NetworkConfig(tunnel=True),
        failure_config=trainwire.FailureConfig(1),
    )
    TorchTrainer(train, scaling_config=trainwire.ScalingConfig(num_workers=int(os.environ["N"])), run_config=run).fit()
"""


def only_ssh_open(lab, count=2, options="", verdict="reject with tcp reset"):
    """A filter that rejects is measured seconds sooner than one that drops."""
    require(LIBRARY.exists(), "the library is not built: run `python hatch_build.py`")
    for host in networks.lan(lab, count):
        networks.only_ports(host, "22", verdict)
    return start_sshd(lab, options=options)


def tunnels_on(host):
    return host.pids("[C]ontrolMaster=yes")


def test_a_trainer_goes_through_tunnels_that_are_named_when_they_die_and_end_with_the_driver(lab):
    hosts, (first, second) = only_ssh_open(lab), lab.hosts
    # A forward that is meant for the user's own logins.
    second.sh(f"echo 'LocalForward 0.0.0.0:8888 localhost:8888' >{HOME}/.ssh/config")
    write(first.folder / "job" / "train.py", ENDLESS)
    job = first.start("cd job; echo DRIVER $$; exec python train.py", HOSTS=hosts, N="4")
    eventually(lambda: job.output.count("ATTEMPT 0 SUM 4") > 4 or job.process.poll() is not None, 120)
    assert f"4 workers on 2 hosts, {THROUGH_TUNNELS}" in job.output
    for host in lab.hosts:
        listening = [line.split()[3] for line in host.sh("ss -Hltn").splitlines()]
        assert all(place.startswith("127.") or place.endswith(":22") for place in listening), listening

    for host in lab.hosts:
        host.run(["sh", "-c", f"kill -9 {' '.join(map(str, tunnels_on(host)))}"])
    eventually(lambda: "ATTEMPT 1 SUM 4" in job.output or job.process.poll() is not None, 120)
    assert re.search(r"The SSH tunnel from node\d to node\d.* ended: ssh was killed by signal 9", job.output), (
        job.output
    )
    assert all(map(tunnels_on, lab.hosts)), job.output

    first.sh("kill -9 " + re.search(r"DRIVER (\d+)", job.output)[1])
    eventually(lambda: not any(map(tunnels_on, lab.hosts)))


def test_tunnels_are_offered_and_a_login_that_fails_is_explained_by_ssh(lab, tmp_path, capsys):
    hosts, (first, second) = only_ssh_open(lab), lab.hosts
    without = first.run(f"trainwire doctor --hosts {hosts}")
    assert without.code == 1
    assert "--tunnel carries the job through SSH" in without.output

    allowed = first.run(f"trainwire doctor --tunnel --json --hosts {hosts}")
    assert json_in(allowed.output)["can_train"], allowed.output
    assert main(["doctor", "--from", str(write(tmp_path / "report.json", allowed.output))]) == 0
    assert THROUGH_TUNNELS in capsys.readouterr().out

    second.sh(f": >{HOME}/.ssh/known_hosts")
    failed = first.run(f"trainwire doctor --tunnel --hosts {hosts}")
    assert failed.code == 1
    assert "node2 cannot log in to node1" in failed.output
    assert f"on node2, ssh {first.address}: Host key verification failed." in failed.output
    assert second.sh(f"cat {HOME}/.ssh/known_hosts") == ""

    nccl = first.run(f"trainwire doctor --tunnel --backend nccl --hosts {hosts}")
    assert "NCCL cannot go through a tunnel" in nccl.output


def test_hosts_that_connect_directly_get_no_tunnel(lab):
    first, _ = networks.lan(lab)
    result = first.run(f"trainwire doctor --tunnel --hosts {start_sshd(lab)}")
    assert "Can train: 2 hosts, over eth0" in result.output


def test_another_engine_refuses_a_tunnel(plain_fit):
    with pytest.raises(ValueError, match=r"needs hosts that are reached over SSH.*the local engine"):
        plain_fit(lambda: None, run={"network": NetworkConfig(tunnel=True)})


def test_a_detached_run_refuses_a_tunnel_before_any_login(capsys):
    assert main(["run", "--detach", "--tunnel", "--hosts", "localhost", "missing.py"]) == 2
    assert "--tunnel cannot go with --detach" in capsys.readouterr().err


@pytest.mark.slow
def test_an_sshd_that_forbids_forwarding_is_named(lab):
    hosts = only_ssh_open(lab, options="-o AllowTcpForwarding=no")
    result = lab.hosts[0].run(f"trainwire doctor --tunnel --hosts {hosts}")
    assert result.code == 1
    assert "administratively prohibited" in result.output
    assert "AllowTcpForwarding" in result.output


@pytest.mark.slow
def test_a_host_is_found_although_its_name_in_the_list_leads_elsewhere_on_its_peer(lab):
    only_ssh_open(lab)
    first, second = lab.hosts
    first.sh(f"printf 'Host gpu2\\nHostName {second.address}\\n' >{HOME}/.ssh/config")
    first.etc("hosts", f"{first.address} localhost")
    result = first.run("trainwire doctor --tunnel --hosts localhost,gpu2")
    assert THROUGH_TUNNELS in result.output, result.output


@pytest.mark.slow
def test_a_spare_takes_over_through_new_tunnels(lab):
    hosts, (first, second, third) = only_ssh_open(lab, 3, verdict="drop"), lab.hosts
    write(first.folder / "job" / "train.py", ENDLESS)
    job = first.start("cd job; python train.py", HOSTS=hosts, N="2")
    eventually(lambda: "ATTEMPT 0 SUM 2" in job.output, 120)
    second.power_off()
    eventually(lambda: "ATTEMPT 1 SUM 2" in job.output or job.process.poll() is not None, 120)
    assert job.output.count(THROUGH_TUNNELS) == 2, job.output
    assert tunnels_on(third)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_a_script_trains_through_tunnels(lab, framework):
    hosts = only_ssh_open(lab)
    result = lab.hosts[0].run(f"trainwire run --tunnel --hosts {hosts} {JOBS}/{framework}_sum.py")
    assert result.code == 0, result.output
    assert THROUGH_TUNNELS in result.output
    assert "SUM 3" in result.output
