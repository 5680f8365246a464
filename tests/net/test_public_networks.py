"""A network with public addresses beside a private one. The lab has no way out, so its addresses lead nowhere."""

import re

import pytest
from msgspec.structs import replace

from tests.lab import networks
from tests.net.clusters import address, host, measured, on_networks
from tests.net.test_real_networks import chosen, examine
from trainwire._net import plan
from trainwire._net.explain.verdict import judge
from trainwire._net.pin import pin_for

BOTH = {"eth0": "10.1", "wan": "8.8"}


def speeds(private, public):
    return lambda source, target, to: public if to.is_public else private


def routed(report):
    return replace(report, links=tuple(replace(link, routed=link.interface == "wan") for link in report.links))


def outcome(report):
    verdict = judge(report)
    interfaces = pin_for(report, verdict.choice, 0).variables["GLOO_SOCKET_IFNAME"]
    return interfaces, " ".join(" ".join(verdict.warnings()).split())


def test_a_faster_one_is_taken_when_the_hosts_share_its_subnet():
    interfaces, warning = outcome(measured(on_networks(3, BOTH), mbit=speeds(200, 5000)))
    assert interfaces == "wan"
    assert "the fastest network has public addresses" in warning
    use, avoid = (re.search(rf"NET_{name}=(\S+)", warning)[1] for name in ("USE", "AVOID"))
    assert outcome(measured(on_networks(3, BOTH, use=(use,)), mbit=speeds(200, 5000))) == ("wan", "")
    assert outcome(measured(on_networks(3, BOTH, avoid=(avoid,)), mbit=speeds(200, 5000))) == ("eth0", "")


def test_a_faster_one_across_a_router_is_passed_over_with_a_word_on_how_to_ask_for_it():
    interfaces, warning = outcome(routed(measured(on_networks(3, BOTH), mbit=speeds(200, 5000))))
    assert interfaces == "eth0"
    assert "passed over wan, which has 5.0 Gbit/s against 200 Mbit/s" in warning
    use = re.search(r"TRAINWIRE_NET_USE=(\S+)", warning)[1]
    assert outcome(routed(measured(on_networks(3, BOTH, use=(use,)), mbit=speeds(200, 5000)))) == ("wan", "")


@pytest.mark.parametrize("across", [routed, lambda report: report])
@pytest.mark.parametrize(("private", "public"), [(1000, 1200), (1000, 100), (9000, 20_000), (None, None), (100, None)])
def test_one_that_is_not_known_to_be_clearly_faster_is_left_without_a_word(across, private, public):
    assert outcome(across(measured(on_networks(2, BOTH), mbit=speeds(private, public)))) == ("eth0", "")


@pytest.mark.parametrize(("private_card", "interface"), [(10_000, "wan"), (100_000, "eth0"), (0, "eth0")])
def test_past_what_can_be_timed_only_a_faster_card_wins(private_card, interface):
    hosts = [
        host(
            i,
            address(f"10.1.0.{i}", "eth0", advertised_mbit=private_card),
            address(f"8.8.0.{i}", "wan", advertised_mbit=100_000),
        )
        for i in (1, 2)
    ]
    assert outcome(measured(hosts, mbit=speeds(9400, 15_000)))[0] == interface


def test_a_public_address_on_the_private_ones_interface_is_not_timed():
    report = measured([host(i, address(f"10.1.0.{i}"), address(f"2600::{i}")) for i in (1, 2)])
    links = tuple(replace(link, routed=":" in link.ip) for link in report.links)
    assert plan.contested_links(replace(report, links=links)) == []


def test_one_that_is_the_only_way_comes_with_a_warning():
    interfaces, warning = outcome(measured(on_networks(2, {"wan": "8.8"})))
    assert interfaces == "wan"
    assert re.search(r"only a public address works .* \(public-address\)", warning)


def test_real_hosts_take_the_fast_public_subnet_that_they_share(lab):
    networks.lan(lab, mbit=50)
    networks.second_network(lab, "campus0", "128.77.0", mbit=1000)
    assert chosen(examine(lab)) == ["128.77.0.1", "128.77.0.2"]


def test_real_hosts_name_the_fast_public_network_that_lies_across_a_router(lab):
    networks.lan(lab, mbit=50)
    router = lab.host("router", member=False)
    router.sh("echo 1 >/proc/sys/net/ipv4/ip_forward")
    for number, each in enumerate(lab.hosts, 1):
        lab.plug(router, f"leg{number}", f"rack{number}", f"128.77.{number}.254/24")
        lab.plug(each, "campus0", f"rack{number}", f"128.77.{number}.1/24", mbit=1000)
        each.sh(f"ip route add 128.77.0.0/16 via 128.77.{number}.254")
    document = examine(lab)
    assert chosen(document) == ["10.77.0.1", "10.77.0.2"]
    assert "TRAINWIRE_NET_USE=campus0" in str(document["warnings"])
    assert chosen(examine(lab, TRAINWIRE_NET_USE="campus0")) == ["128.77.1.1", "128.77.2.1"]
