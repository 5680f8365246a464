"""A range of ports, and NAT, as the doctor finds them on real hosts."""

import pytest

from tests.lab import networks
from tests.support import DOCTOR, FLAGS, apply_printed_fixes, assert_all_print, eventually, json_in
from trainwire import NetworkConfig

PORTS = "20000-20999"


def refusal(lab, options=""):
    results = lab.run_each(f"{DOCTOR} {options}")
    assert {result.code for result in results} == {1}
    return " ".join(results[0].output.split()), results[0].output


@pytest.mark.parametrize(
    "given", ["20000-20999", " 20000 - 20999 ", "20000:20999", (20000, 20999), range(20000, 21000)]
)
def test_a_range_may_be_spelt_in_several_ways(given):
    assert NetworkConfig(ports=given).ports == (20000, 20999)


@pytest.mark.parametrize("given", ["20000", 20000, "20999-20000", "80-90", "60000-70000", "2000-2001,3000-3001", True])
def test_a_bad_range_is_refused_by_name(given):
    with pytest.raises(ValueError, match=r"NetworkConfig\(ports\)"):
        NetworkConfig(ports=given)


def test_an_outside_address_must_be_numeric():
    assert NetworkConfig(outside_address="[FD00::1], 1.2.3.4").outside_address == ("fd00::1", "1.2.3.4")
    with pytest.raises(ValueError, match="not a numeric address"):
        NetworkConfig(outside_address="1.2.3.4:80")


@pytest.mark.parametrize("build", [networks.few_ports_open, networks.behind_nat])
def test_the_diagnosis_suggests_the_setting(lab, build):
    build(lab, **{"ports" if build is networks.few_ports_open else "forwarded": f"{PORTS}, 29500"})
    assert f"TRAINWIRE_PORTS={PORTS}" in refusal(lab)[0]
    assert_all_print(lab.run_each(DOCTOR, TRAINWIRE_PORTS=PORTS), f"ports {PORTS}")


def test_a_range_that_is_only_partly_open_is_explained_and_the_printed_fix_mends_it(lab):
    networks.few_ports_open(lab, "20000-20499")
    text, output = refusal(lab, f"--ports {PORTS}")
    assert f"{PORTS}, is not open from end to end" in text
    apply_printed_fixes(lab, output)
    assert_all_print(lab.run_each(f"{DOCTOR} --ports {PORTS}"), "Can train")


def test_a_range_that_is_not_forwarded_is_explained(lab):
    networks.behind_nat(lab)
    text, _ = refusal(lab, f"--ports {PORTS} --master-port 29500")
    assert f"Forward TCP {PORTS} from 10.77.0.2 to the same ports on 192.168.2.2" in text


def test_a_range_that_is_full_is_explained(lab):
    _, second = networks.lan(lab)
    hold = "import socket, time; held = socket.create_server(('', 20000)); print(1, flush=True); time.sleep(60)"
    holder = second.start(["python", "-c", hold])
    eventually(lambda: holder.output)
    assert "no port in 20000 is free on node2" in refusal(lab, "--ports 20000-20000 --master-port 29500")[0]


def test_an_outside_address_that_peers_do_not_see_can_be_given(lab):
    head, second = networks.behind_nat(lab, forwarded=PORTS)
    networks.docker_bridge(second)
    lab.plug(relay := lab.host("relay", member=False), "eth0", "lan", "10.77.0.9/24")
    relay.sh(
        "echo 1 >/proc/sys/net/ipv4/ip_forward; nft add table ip nat;"
        "nft 'add chain ip nat pre { type nat hook prerouting priority -100; }';"
        "nft 'add chain ip nat post { type nat hook postrouting priority 100; }';"
        "nft add rule ip nat pre tcp dport 20000 dnat to 10.77.0.1; nft add rule ip nat post masquerade"
    )
    head.address = relay.address  # so that the hosts meet through it, and each sees only the relay
    results = lab.run_each(f"{DOCTOR} --json --ports {PORTS} --outside-address 10.77.0.1,10.77.0.2")
    links = json_in(results[0].output)["measured"]["links"]
    working = {(link["ip"], link["via"]) for link in links if link["outcome"] == "ok"}
    assert working == {("192.168.1.2", "10.77.0.1"), ("192.168.2.2", "10.77.0.2")}


def test_tensorflow_is_given_each_peers_outside_address_and_a_port_in_its_share(lab):
    networks.behind_nat(lab, same_inside=True, forwarded=PORTS)
    results = lab.run_each(f"trainwire exec --backend grpc --ports {PORTS} {FLAGS} -- printenv TF_CONFIG")
    first, second = ([task.split(":") for task in json_in(result.output)["cluster"]["worker"]] for result in results)
    assert [ip for ip, _ in first + second] == ["127.0.0.1", "10.77.0.2", "10.77.0.1", "127.0.0.1"]
    assert 20000 <= int(first[0][1]) == int(second[0][1]) < 20500 <= int(first[1][1]) == int(second[1][1]) < 21000


def test_neighbours_dial_each_other_directly_and_only_a_distant_host_goes_through_nat(lab):
    networks.behind_nat(lab, forwarded=PORTS)
    lab.plug(third := lab.host("node3"), "eth0", "lan", "10.77.0.3/24")
    third.sh("ip route add 192.168.2.0/24 via 10.77.0.2")
    results = lab.run_each(f"trainwire exec --ports {PORTS} {FLAGS} -- printenv TRAINWIRE_PORT_RULES")
    detours = [[rule for rule in result.output.splitlines()[-1].split() if rule.count(",") == 3] for result in results]
    first, second = "192.168.1.2,20000,20999,10.77.0.1", "192.168.2.2,20000,20999,10.77.0.2"
    assert detours == [[second], [first], [first]]
