"""The oldest and the newest NCCL take the address and the ports that trainwire has printed."""

import ipaddress
import re

import pytest

from tests import nccl
from tests.lab import networks
from tests.lab.ssh import HOME, start_sshd
from tests.support import DOCTOR, FLAGS, JOBS, json_in

LISTENS = JOBS / "nccl_listens.py"
RANGE = "--ports 20000-20999"


def name_is_loopback(lab):
    networks.lan(lab)
    networks.publish_names(lab, own="127.0.1.1")


def name_is_link_local(lab):
    networks.lan(lab)
    networks.link_local_names(lab)


def name_unknown(lab):
    for host in networks.lan(lab):
        host.etc("hosts", "127.0.0.1 localhost")


def dns_silent(lab):
    networks.lan(lab)
    networks.silent_dns(lab)


def http_proxy(lab):
    for host in networks.lan(lab):
        host.env |= dict.fromkeys(["http_proxy", "https_proxy"], "http://10.77.0.1:3128")


def docker_bridge(lab):
    for number in (1, 2):
        networks.docker_bridge(host := lab.host(f"node{number}"))
        lab.plug(host, "ens5", "lan", f"10.77.0.{number}/24", mtu=9001)
    networks.publish_names(lab, own="172.17.0.1")


def nic_names_differ(lab):
    for number, name in enumerate(["ens3", "enp5s0", "eno1"], 1):
        lab.plug(lab.host(f"node{number}"), name, "lan", f"10.77.0.{number}/24")


def slow_and_fast(lab):
    """To NCCL, a plain `eth1` would mean the slow eth10 too, which comes first."""
    for number in (1, 2):
        lab.plug(lab.host(f"node{number}"), "eth10", "lan", f"10.77.0.{number}/24", mbit=50)
    networks.second_network(lab, "eth1", mbit=1000)


def two_networks(lab):
    networks.lan(lab, mbit=500)
    networks.second_network(lab, "eth1", mbit=500)


def mtu_black_hole(lab):
    for number in (1, 2):
        lab.plug(host := lab.host(f"node{number}"), "data0", "data", f"10.78.0.{number}/24", mtu=9000, switch_mtu=1500)
        lab.plug(host, "eth0", "lan", f"10.77.0.{number}/24")
        host.address = f"10.77.0.{number}"


def ipv6_only(lab):
    for number in (1, 2):
        lab.plug(lab.host(f"node{number}"), "eth0", "lan", f"fd77::{number}/64")


def behind_nat(lab):
    networks.behind_nat(lab, forwarded="20000-20999")


def slow(build, subnets, options=""):
    return pytest.param(build, subnets, options, marks=pytest.mark.slow)


def check_listeners(output, printed, allowed):
    """`allowed`: by host's name, its addresses. Each library has printed one line."""
    found = re.findall(r"LISTENS (\S+) (\S+) (\d+)", output)
    assert sorted(name for name, _, _ in found) == sorted([*allowed] * 2), output
    subnets = [ipaddress.ip_network(text) for text in re.findall(r"[\da-f.:]+/\d+", printed.partition(";")[0])]
    low, high = map(int, ports.groups()) if (ports := re.search(r"ports (\d+)-(\d+)", printed)) else (1, 65535)
    for name, ip, port in found:
        assert ip in allowed[name]
        assert any(ipaddress.ip_address(ip) in subnet for subnet in subnets), printed
        assert low <= int(port) <= high


def chosen_for_nccl(document):
    return {one["host"]: [a["ip"] for a in one["addresses"] if a["for"] == "nccl"] for one in document["choice"]}


@pytest.mark.parametrize(
    ("build", "subnets", "options"),
    [
        (slow_and_fast, "10.78.0.0/24", ""),
        (ipv6_only, "fd77::/64", ""),
        (networks.few_ports_open, "10.77.0.0/24", RANGE),
        slow(networks.lan, "10.77.0.0/24"),
        slow(lambda lab: networks.lan(lab, 3), "10.77.0.0/24"),
        slow(name_is_loopback, "10.77.0.0/24"),
        slow(name_is_link_local, "10.77.0.0/24"),
        slow(name_unknown, "10.77.0.0/24"),
        slow(dns_silent, "10.77.0.0/24"),
        slow(http_proxy, "10.77.0.0/24"),
        slow(docker_bridge, "10.77.0.0/24"),
        slow(nic_names_differ, "10.77.0.0/24"),
        slow(two_networks, "10.7[78].0.0/24"),
        slow(mtu_black_hole, "10.77.0.0/24"),
        slow(ipv6_only, "fd77::/64", RANGE),
        slow(behind_nat, "192.168.1.0/24 and 192.168.2.0/24", RANGE),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_nccl_listens_where_the_job_and_the_doctor_say(lab, build, subnets, options):
    build(lab)
    for number, host in enumerate(lab.hosts):  # the doctor gets to ask both
        host.env["PYTHONPATH"] = str(nccl.wheels()[number % 2])
    document = json_in(lab.run_each(f"{DOCTOR} --backend nccl --json {options}")[0].output)
    chosen = chosen_for_nccl(document)
    answers = [checkup["nccl"] for checkup in document["measured"]["checkups"]]
    assert [answer["version"] for answer in answers[:2]] == [folder.name for folder in nccl.wheels()]
    assert all(answer["ip"] in ips for answer, ips in zip(answers, chosen.values(), strict=True))
    assert [warning["code"] for warning in document["warnings"]] == ["versions-differ"]

    job = " ".join(map(str, [LISTENS, *nccl.libraries()]))
    output = "".join(
        one.output for one in lab.run_each(f"trainwire exec {FLAGS} --backend nccl {options} -- python {job}")
    )
    printed = re.search(r"over \S+.* \(.*", output)[0]
    assert re.search(subnets, printed)
    assert ("ports 20000-20999" in printed) == bool(options)
    check_listeners(output, printed, chosen)


@pytest.mark.slow
def test_nccl_listens_where_a_run_says_behind_a_bastion(lab, tmp_path):
    laptop, bastion = lab.host("laptop"), lab.host("bastion")
    lab.plug(laptop, "wlan0", "outside", "10.70.0.2/24")
    lab.plug(bastion, "eth0", "outside", "10.70.0.1/24")
    lab.plug(bastion, "eth1", "lan", "10.77.0.254/24")
    for number in (1, 2):
        networks.docker_bridge(host := lab.host(f"node{number}"))
        lab.plug(host, "eth0", "lan", f"10.77.0.{number}/24")
    start_sshd(lab)
    laptop.path(f"{HOME}/.ssh/config").write_text("Host 10.77.*\n  ProxyJump 10.70.0.1\n")
    options = ["--hosts", "10.77.0.1,10.77.0.2", "--backend", "nccl", "--storage-path", tmp_path, *RANGE.split()]
    output = laptop.run(["trainwire", "run", *options, LISTENS, *nccl.libraries()]).output
    printed = re.search(r"over \S+.* \(.*ports.*", output)[0]
    check_listeners(output, printed, {"node1": ["10.77.0.1"], "node2": ["10.77.0.2"]})


@pytest.mark.slow
def test_nccl_cannot_take_a_second_address_and_the_doctor_says_so(lab):
    first, _ = networks.hostile(lab)
    assert "(nccl-second-address)" in lab.run_each(f"{DOCTOR} --backend nccl")[0].output
    output = first.run(["python", LISTENS, *nccl.libraries()], NCCL_SOCKET_IFNAME="=ens1").output
    assert re.findall(r"LISTENS node1 (\S+)", output) == ["10.101.0.1"] * 2


def test_a_fabrics_own_setting_stays_and_the_doctor_notices_what_overrides_it(lab):
    networks.lan(lab, mbit=50)
    networks.second_network(lab, "eth1", mbit=1000)
    lab.hosts[1].env["NCCL_COMM_ID"] = "10.78.0.1:7000"
    image = {"NCCL_SOCKET_IFNAME": "^lo,docker", "NCCL_NET_PLUGIN": "ofi", "PYTHONPATH": str(nccl.wheels()[1])}
    document = json_in(lab.run_each(f"{DOCTOR} --backend nccl --json", **image)[0].output)
    assert chosen_for_nccl(document) == {"node1": ["10.77.0.1"], "node2": ["10.77.0.2"]}
    assert document["choice"][0]["exports"]["NCCL_SOCKET_IFNAME"] == "^lo,docker"
    assert document["measured"]["checkups"][0]["nccl"]["ip"] == "10.77.0.1"
    warnings = {warning["code"]: warning["hosts"] for warning in document["warnings"]}
    assert warnings == {"nccl-address": [1], "plugin-missing": [0, 1]}
