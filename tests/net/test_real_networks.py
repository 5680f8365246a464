"""The whole survey on real hosts, through the doctor."""

import json

import pytest

from tests.lab import networks
from tests.support import DOCTOR, apply_printed_fixes, json_in


def examine(lab, options="", **env):
    results = lab.run_each(f"{DOCTOR} --json {options}", **env)
    documents = [json_in(result.output) for result in results]
    assert all(document == documents[0] for document in documents)
    assert {result.code for result in results} == {0 if documents[0]["can_train"] else 1}
    return documents[0]


def chosen(document):
    return [host["addresses"][0]["ip"] for host in document["choice"]]


def fault(document):
    (finding,) = document["findings"]
    return finding["code"], finding["hosts"]


def test_finds_the_one_address_that_works_when_every_guess_is_wrong(lab):
    networks.hostile(lab, 3)
    document = examine(lab)
    assert chosen(document) == ["10.77.0.1", "10.77.0.2", "10.77.0.3"]
    assert "node1 would offer 127.0.1.1" in document["without_trainwire"]["PyTorch"]


def test_takes_the_faster_network(lab):
    networks.lan(lab, 3, mbit=50)
    networks.second_network(lab, mbit=1000)
    assert chosen(examine(lab)) == ["10.78.0.1", "10.78.0.2", "10.78.0.3"]


def test_a_network_that_is_slow_in_one_direction_is_slow(lab):
    first, _ = networks.lan(lab)
    networks.second_network(lab, mbit=500)
    first.sh("tc qdisc add dev eth0 root tbf rate 20mbit burst 64kb latency 50ms")
    assert chosen(examine(lab)) == ["10.78.0.1", "10.78.0.2"]


def test_a_lost_packet_does_not_condemn_the_fast_network(lab):
    networks.lan(lab, mbit=50)
    networks.second_network(lab, mbit=1000)
    for host in lab.hosts:
        host.firewall('iifname "data0" tcp flags == syn numgen inc mod 1000 < 2 drop')
    assert chosen(examine(lab)) == ["10.78.0.1", "10.78.0.2"]


def test_a_dead_candidate_is_not_waited_for(lab):
    networks.lan(lab)
    networks.second_network(lab)
    for host in lab.hosts:
        host.firewall('iifname "data0" drop')
    links = examine(lab)["measured"]["links"]
    assert {link["outcome"] for link in links if link["ip"].startswith("10.78.")} == {"abandoned"}


def test_avoids_jumbo_frames_that_the_switch_drops(lab):
    networks.lan(lab, mbit=100)
    networks.second_network(lab, mtu=9000, switch_mtu=1500)
    assert chosen(examine(lab)) == ["10.77.0.1", "10.77.0.2"]


def test_crosses_a_router(lab):
    networks.routed(lab)
    assert chosen(examine(lab)) == ["10.1.0.1", "10.2.0.1"]


def test_takes_ipv6_on_a_bridge_between_clones(lab):
    for number in (1, 2):
        lab.plug(host := lab.host("ubuntu"), "eth0", "lan")
        host.sh("ip link add docker0 type bridge; ip link set eth0 master docker0; ip link set docker0 up")
        host.sh(f"ip addr add 172.17.0.1/16 dev docker0; ip addr add fd77::{number}/64 dev docker0 nodad")
        host.address = f"fd77::{number}"
    assert chosen(examine(lab)) == ["fd77::1", "fd77::2"]


def test_a_setting_keeps_the_probe_off_other_networks(lab):
    networks.lan(lab)
    networks.second_network(lab)
    for host in lab.hosts:
        host.firewall('iifname "data0" meta l4proto tcp counter')
    assert chosen(examine(lab, GLOO_SOCKET_IFNAME="eth0")) == ["10.77.0.1", "10.77.0.2"]
    assert all("counter packets 0 " in host.sh("nft list ruleset") for host in lab.hosts)
    assert chosen(examine(lab, "--avoid eth0")) == ["10.78.0.1", "10.78.0.2"]


def test_a_setting_that_cannot_work_is_refused_with_what_would(lab):
    networks.hostile(lab)
    document = examine(lab, GLOO_SOCKET_IFNAME="docker0")
    assert fault(document)[0] == "setting-unusable"
    assert "Every host is on 10.77.0.0/24, by ens1 and ens2" in str(document["findings"])


def few_ports(lab, ports="29500", verdict="drop"):
    for host in networks.lan(lab):
        networks.only_ports(host, ports, verdict)


def reject_between_workers(lab, how="tcp reset"):
    _, second, third = networks.lan(lab, 3)
    for host, peer in ((second, third), (third, second)):
        host.firewall("ct state established accept", f"ip saddr {peer.address} meta l4proto tcp reject with {how}")


def one_bad_host(lab):
    networks.lan(lab, 5)[3].firewall("tcp sport 29500 accept", "drop")


def one_way(lab):
    networks.only_ports(networks.lan(lab)[1], "22")


@pytest.mark.parametrize(
    ("build", "code", "hosts"),
    [
        (networks.workers_cut_off, "peers-unreachable", [1, 2]),
        (few_ports, "ports-blocked", [0, 1]),
        (lambda lab: few_ports(lab, "29500, 30000-40000"), "ports-blocked", [0, 1]),
        (reject_between_workers, "connection-refused", [1, 2]),
        (lambda lab: reject_between_workers(lab, "icmp type host-prohibited"), "connection-refused", [1, 2]),
        (one_bad_host, "bad-host", [3]),
        (one_way, "one-way", [1]),
    ],
    ids=["cut off", "few ports", "part of the range", "reset", "prohibited", "one bad host", "one way"],
)
def test_a_firewall_is_explained_and_the_printed_fix_mends_it(lab, build, code, hosts):
    build(lab)
    document = examine(lab)
    assert fault(document) == (code, hosts)
    apply_printed_fixes(lab, explain_saved(lab, document))
    assert examine(lab)["findings"] == []


def explain_saved(lab, document):
    (lab.hosts[0].folder / "saved.json").write_text(json.dumps(document))
    return lab.hosts[0].run("trainwire doctor --from saved.json").output


def test_lost_jumbo_frames_are_explained_and_the_printed_fix_mends_it(lab):
    networks.lan(lab, mtu=9000, switch_mtu=1500)
    document = examine(lab)
    assert fault(document) == ("large-packets-lost", [0, 1])
    apply_printed_fixes(lab, explain_saved(lab, document))
    assert examine(lab)["findings"] == []


@pytest.mark.parametrize("same_inside", [False, True])
def test_nat_is_explained_when_the_head_does_not_hold_its_own_address(lab, same_inside):
    networks.behind_nat(lab, same_inside)
    document = examine(lab)
    assert fault(document) == ("behind-nat", [0, 1])
    assert "is known as 10.77.0.1" in document["findings"][0]["cause"]


def test_hosts_on_separate_networks_have_no_route(lab):
    head, _ = networks.lan(lab)
    lab.plug(head, "eth1", "other", "10.78.0.1/24")
    lab.plug(third := lab.host("node3"), "eth0", "other", "10.78.0.3/24")
    third.sh("ip route add 10.77.0.1 via 10.78.0.1")
    assert fault(examine(lab)) == ("no-route", [1, 2])


def test_the_wrong_host_answering_is_named(lab):
    _, second, third = networks.lan(lab, 3)
    for host, peer in ((second, third), (third, second)):
        host.sh(
            "nft add table ip nat; nft 'add chain ip nat out { type nat hook output priority -100; }';"
            f"nft add rule ip nat out ip daddr {peer.address} dnat to 10.77.0.1"
        )
    document = examine(lab)
    assert fault(document) == ("wrong-host", [1, 2])
    assert "node1 answered" in document["findings"][0]["tried"][0]
