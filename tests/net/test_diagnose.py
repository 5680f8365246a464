import pytest
from msgspec.structs import replace

from tests.net.clusters import address, drop_if, host, measured, on_networks
from trainwire._net.explain.verdict import judge
from trainwire._net.report import Checkup, Firewall, Outcome

LAN = {"eth0": "10.1"}


def only_finding(report):
    (finding,) = judge(report).diagnosis.findings
    return finding


@pytest.mark.parametrize(
    ("fault", "code", "culprits"),
    [
        (lambda source, target, to: 57 in (source, target), "bad-host", (57,)),
        (lambda source, target, to: target == 57, "one-way", (57,)),
        (lambda source, target, to: 0 not in (source, target), "peers-unreachable", tuple(range(1, 200))),
        (lambda source, target, to: (source < 100) != (target < 100), "peers-unreachable", tuple(range(200))),
    ],
)
def test_200_hosts_with_one_fault_give_one_short_finding(fault, code, culprits):
    report = measured(on_networks(200, LAN), drop_if(fault))
    finding = only_finding(report)
    assert (finding.code, finding.hosts) == (code, culprits)
    text = str(judge(report).error())
    assert len(text.splitlines()) < 30
    assert len(text) < 3500


def test_hosts_that_never_dialled_are_not_said_to_get_through():
    report = measured(on_networks(200, LAN), drop_if(lambda source, target, to: 57 in (source, target)))
    assert "lets through" not in str(judge(report).error())


def test_two_faults_give_two_findings():
    def outcome(source, target, to):
        return {(1, 2): Outcome.DROPPED, (3, 4): Outcome.REFUSED}.get(tuple(sorted((source, target))), Outcome.OK)

    findings = judge(measured(on_networks(5, LAN), outcome)).diagnosis.findings
    assert {(f.code, f.hosts) for f in findings} == {("peers-unreachable", (1, 2)), ("connection-refused", (3, 4))}


def test_a_one_way_firewall_is_tried_with_gloo_and_refused_with_nccl():
    fault = drop_if(lambda source, target, to: target == 1)
    gloo, nccl = (judge(measured(on_networks(2, LAN), fault, backend=backend)) for backend in ("gloo", "nccl"))
    assert gloo.choice
    assert "(one-way)" in gloo.warnings()[0]
    assert nccl.choice is None
    assert nccl.error().code == "one-way"


def test_hosts_with_no_common_family_name_the_odd_one():
    hosts = [host(0, address("10.1.0.1")), host(1, address("10.1.0.2")), host(2, address("fd01::3"))]
    finding = only_finding(measured(hosts))
    assert (finding.code, finding.hosts) == ("no-common-family", (2,))


def test_a_host_with_only_loopback_and_link_local_has_no_address():
    hosts = [host(0, address("10.1.0.1")), host(1, address("127.0.0.1", "lo"), address("fe80::1"))]
    finding = only_finding(measured(hosts))
    assert (finding.code, finding.hosts) == ("no-address", (1,))


def test_nccl_on_a_second_address_is_explained():
    hosts = [host(i, address(f"10.10{i}.0.1"), address(f"10.77.0.{i}", secondary=True)) for i in (1, 2)]
    dead_first = drop_if(lambda source, target, to: not to.secondary, Outcome.NO_ROUTE)
    assert judge(measured(hosts, dead_first)).choice
    assert only_finding(measured(hosts, dead_first, backend="nccl")).code == "nccl-second-address"


def test_an_unusable_setting_names_its_file_and_what_all_hosts_share():
    hosts = on_networks(2, LAN, nccl_ifname="bond0", nccl_file="/etc/nccl.conf")
    text = str(judge(measured(hosts, backend="nccl")).error())
    assert "NCCL_SOCKET_IFNAME=bond0 (from /etc/nccl.conf)" in text
    assert "Every host is on 10.1.0.0/16, by eth0" in text
    assert "(setting-unusable)" in text


@pytest.mark.parametrize(
    ("firewall", "command"),
    [
        (Firewall(), "sudo iptables -I INPUT -p tcp -s 10.1.0.2 --dport 32768:60999 -j ACCEPT"),
        (Firewall("ufw"), "sudo ufw prepend allow proto tcp from 10.1.0.2 to any port 32768:60999"),
        (Firewall("firewalld"), "source address=10.1.0.2 port port=32768-60999 protocol=tcp accept"),
        (Firewall(chains=()), "No host has a firewall of its own"),
    ],
)
def test_the_fix_is_written_for_the_hosts_firewall(firewall, command):
    report = measured(on_networks(2, LAN), drop_if(lambda *_: True))
    assert command in only_finding(replace(report, firewalls={0: firewall, 1: firewall})).fixes[0].text


def test_names_from_hosts_stay_text():
    hosts = [replace(host(i, address(f"10.1.0.{i}", "a;reboot", mtu=9000)), name="x\x1b[2J") for i in (1, 2)]
    text = str(judge(measured(hosts, drop_if(lambda *_: True, Outcome.LARGE_PACKETS_LOST))).error())
    assert "\x1b" not in text
    assert "x?[2J#0 and x?[2J#1" in text
    assert "ip link set dev 'a;reboot' mtu 1500" in text


def test_differing_versions_and_low_limits_are_flagged_without_stopping_the_job():
    usual = Checkup({"Python": "3.11.7", "NCCL": "2.30"}, 65536, 8 << 30, (), {})
    odd = Checkup({"Python": "3.11.7", "NCCL": "2.21"}, 1024, 64 << 20, (), {})
    verdict = judge(replace(measured(on_networks(3, LAN)), checkups=(usual, odd, usual)))
    assert verdict.choice
    assert {finding.code: finding.hosts for finding in verdict.advice} == dict.fromkeys(
        ["versions-differ", "few-open-files", "small-shm"], (1,)
    )


def test_lightgbm_gets_ipv4_though_ipv6_is_faster_and_is_told_where_there_is_none():
    def mbit(source, target, to):
        return 5000 if to.family == 6 else 100

    both = on_networks(2, LAN | {"data0": "fd01:"})
    chosen = [judge(measured(both, mbit=mbit, backend=backend)).choice.ips_of(0) for backend in ("tcp", "tcp4")]
    assert chosen == [("fd01::1",), ("10.1.0.1",)]
    assert "only IPv4" in only_finding(measured(on_networks(2, {"data0": "fd01:"}), backend="tcp4")).cause
