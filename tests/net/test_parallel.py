import re

import pytest
from msgspec.structs import replace

from tests.lab import networks
from tests.net.clusters import address, drop_if, host, measured, on_networks
from tests.support import FLAGS, assert_all_print, write
from trainwire._net.choose import choose
from trainwire._net.pin import pin_for

TWO = {"eth0": "10.1", "eth1": "10.2"}
FOUR_MEGABYTES = """
import psutil, torch, torch.distributed as dist
dist.init_process_group("gloo")
before = psutil.net_io_counters(pernic=True)
for _ in range(4):
    dist.all_reduce(torch.ones(250_000))
for name, counters in psutil.net_io_counters(pernic=True).items():
    print(name, "sent", round((counters.bytes_sent - before[name].bytes_sent) / 1e6), flush=True)
"""


def variables(report):
    return pin_for(report, choose(report), 0).variables


def speeds(**by_interface):
    return lambda source, target, to: by_interface[to.interface]


def with_cards(first, second):
    return [host(i, address(f"10.1.0.{i}", "eth0", **first), address(f"10.2.0.{i}", "eth1", **second)) for i in (1, 2)]


def test_gloo_and_nccl_get_every_network_of_like_speed():
    report = measured(on_networks(3, TWO | {"eth2": "10.3"}), mbit=speeds(eth0=950, eth1=100, eth2=930), backend="nccl")
    assert variables(report)["GLOO_SOCKET_IFNAME"] == "eth0,eth2"
    assert variables(report)["NCCL_SOCKET_IFNAME"] == "=eth0,eth2"


ALIKE = speeds(eth0=1000, eth1=1000)


def with_links(**changes):
    report = measured(on_networks(2, TWO), mbit=ALIKE)
    links = [replace(link, **changes) if link.interface == "eth1" else link for link in report.links]
    return replace(report, links=tuple(links))


@pytest.mark.parametrize(
    "report",
    [
        pytest.param(measured(on_networks(2, TWO), mbit=speeds(eth0=1000, eth1=900)), id="a little slower"),
        pytest.param(with_links(rtt_ms=20.0), id="far away"),
        pytest.param(with_links(interface="eth0"), id="routed out of one card"),
        pytest.param(measured(with_cards({}, {"mtu": 1450}), mbit=ALIKE), id="a tunnel"),
        pytest.param(measured(on_networks(2, TWO), mbit=speeds(eth0=20_000, eth1=9000)), id="too fast to time"),
        pytest.param(
            measured(with_cards({"advertised_mbit": 100_000}, {"advertised_mbit": 10_000}), mbit=ALIKE),
            id="slower card",
        ),
        pytest.param(
            measured(on_networks(3, TWO), drop_if(lambda s, t, to: (t, to.interface) == (2, "eth1")), ALIKE),
            id="dead on one host",
        ),
        pytest.param(measured(on_networks(2, TWO, gloo_ifname="eth0"), mbit=ALIKE), id="the user's setting"),
        pytest.param(measured(on_networks(2, {"eth0": "10.1", "eth1": "8.8"}), mbit=ALIKE), id="public"),
    ],
)
def test_a_second_network_that_could_do_harm_or_no_good_is_left_out(report):
    assert variables(report)["GLOO_SOCKET_IFNAME"] == "eth0"


def test_one_round_trip_that_waited_in_a_queue_does_not_make_a_network_far_away():
    report = with_links(rtt_ms=0.1)
    links = [replace(link, rtt_ms=20.0) if link.ip == "10.2.0.1" else link for link in report.links]
    assert variables(replace(report, links=tuple(links)))["GLOO_SOCKET_IFNAME"] == "eth0,eth1"


def two_networks(lab):
    networks.lan(lab, mbit=500)
    networks.second_network(lab, "eth1", mbit=500)


def test_a_jobs_traffic_is_split_between_two_real_networks(lab, tmp_path):
    two_networks(lab)
    results = lab.run_each(f"trainwire exec {FLAGS} -- python {write(tmp_path / 'job.py', FOUR_MEGABYTES)}")
    assert_all_print(results, "over eth0 and eth1")
    assert dict(re.findall(r"(eth\d) sent (\d+)", results[0].output)) == {"eth0": "2", "eth1": "2"}


def test_an_elastic_job_keeps_to_one_network_so_that_a_latecomer_fits(lab):
    two_networks(lab)
    torchrun = write(lab.hosts[0].folder / "torchrun", "#!/bin/sh\necho devices=$GLOO_SOCKET_IFNAME.")
    torchrun.chmod(0o755)
    command = f"trainwire exec -- {torchrun} --nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint $HEAD_ADDR job.py"
    for result in lab.run_each(command):
        assert re.search(r"devices=eth\d\.", result.output), result.output
