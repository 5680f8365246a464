import msgspec
import pytest
from msgspec.structs import replace

from tests.net.clusters import address, drop_if, host, measured, on_networks
from trainwire._net import plan
from trainwire._net.choose import choose
from trainwire._net.pin import Pin, pin_for, unmeasured_pin

TWO = {"eth1": "10.1", "eth10": "10.2"}


def pin(report, index=0):
    return pin_for(report, choose(report), index)


def faster_on(interface):
    return lambda source, target, to: 5000 if to.interface == interface else 200


def test_past_what_can_be_timed_the_advertised_speed_decides():
    hosts = [
        host(
            i,
            address(f"10.1.0.{i}", "eth0", advertised_mbit=25_000),
            address(f"10.2.0.{i}", "eth1", advertised_mbit=100_000),
        )
        for i in (1, 2)
    ]
    assert pin(measured(hosts, mbit=lambda s, t, to: 21_000 if to.interface == "eth0" else 12_000)).ips == ("10.2.0.1",)


def test_one_slow_card_is_avoided_by_peers_that_did_not_time_it():
    def mbit(source, target, to):
        if (target - source) % 10 not in (1, 2):
            return None
        return 1000 if to.interface == "eth1" else 50 if 4 in (source, target) else 5000

    choice = choose(measured(on_networks(10, TWO), mbit=mbit))
    assert {pick.address.interface for pick in choice.meshes[0].picks} == {"eth1"}


@pytest.mark.parametrize(
    ("settings", "backend"),
    [
        ({"use": ("eth1",)}, "gloo"),
        ({"use": ("10.1.0.0/16",)}, "gloo"),
        ({"avoid": ("eth1?",)}, "gloo"),
        ({"gloo_ifname": "eth1"}, "gloo"),
        ({"nccl_ifname": "=eth1"}, "nccl"),
        ({"nccl_ifname": "^eth10,docker"}, "nccl"),
    ],
)
def test_a_setting_confines_the_choice_and_the_probe(settings, backend):
    hosts = on_networks(2, TWO, **settings)
    assert plan.addresses_to_probe(hosts, backend) == [("10.1.0.1",), ("10.1.0.2",)]
    assert pin(measured(hosts, mbit=faster_on("eth10"), backend=backend)).ips == ("10.1.0.1",)


def test_nccl_settings_do_not_touch_a_cpu_job():
    variables = pin(measured(on_networks(2, TWO, nccl_ifname="=nothing"))).variables
    assert variables == {"GLOO_SOCKET_IFNAME": "eth1"}


def test_a_gloo_list_gets_an_address_on_each_interface():
    assert pin(measured(on_networks(2, TWO, gloo_ifname="eth10,eth1"))).ips == ("10.2.0.1", "10.1.0.1")


def test_nccl_gets_the_exact_interface_and_family_of_each_host():
    hosts = [host(1, address("fd01::1", "ens3")), host(2, address("fd01::2", "eno1"))]
    variables = pin(measured(hosts, backend="nccl"), 1).variables
    assert variables == {"GLOO_SOCKET_IFNAME": "eno1", "NCCL_SOCKET_IFNAME": "=eno1", "NCCL_SOCKET_FAMILY": "AF_INET6"}


def test_a_users_nccl_prefix_keeps_the_interfaces_that_work():
    hosts = on_networks(2, TWO | {"eth2": "10.3"}, nccl_ifname="eth")
    report = measured(hosts, drop_if(lambda s, t, to: to.interface == "eth2"), backend="nccl")
    assert pin(report).variables["NCCL_SOCKET_IFNAME"] == "=eth1,eth10"


def test_hosts_on_one_network_stack_use_loopback_only_if_it_really_connects():
    loopback = address("127.0.0.1", "lo", 8)
    hosts = [replace(host(i, loopback, address(f"10.1.0.{i}")), network_stack="same") for i in (1, 2)]
    assert pin(measured(hosts)).ips == ("127.0.0.1",)
    assert pin(measured(hosts, drop_if(lambda s, t, to: to.is_loopback))).ips == ("10.1.0.1",)


def test_the_store_goes_to_a_host_that_all_can_reach():
    choice = choose(measured(on_networks(3, {"eth0": "10.1"}), drop_if(lambda s, target, to: target == 0)))
    assert choice.one_way
    assert choice.store.host == 1


def test_speed_is_timed_only_where_it_could_change_the_choice():
    assert plan.contested_links(measured(on_networks(3, {"eth0": "10.1"}))) == []
    assert plan.contested_links(measured(on_networks(3, TWO), drop_if(lambda s, t, to: to.interface == "eth1"))) == []
    dual_stack = [host(i, address(f"10.1.0.{i}"), address(f"fd01::{i}")) for i in (1, 2)]
    assert plan.contested_links(measured(dual_stack)) == []

    contested = plan.contested_links(measured(on_networks(3, TWO)))
    assert len(contested) == 3 * 2
    for links in plan.in_rounds(contested):
        ends = [end for link in links for end in (link.source, link.target)]
        assert len(ends) == len(set(ends))


@pytest.mark.parametrize("count", [129, 200, 1000])
def test_a_large_cluster_is_sampled_in_both_directions(count):
    peers = [set(plan.peers_of(source, count)) for source in range(count)]
    assert all(24 <= len(sample) <= plan.SAMPLED_PEERS + 1 for sample in peers[1:])
    assert all(source in peers[target] for source in range(count) for target in peers[source])


@pytest.mark.parametrize(("fast", "retimed"), [(5000, set()), (800, {"eth1"}), (250, {"eth1", "eth10"})])
def test_a_narrow_loser_and_both_sides_of_a_near_tie_are_timed_again(fast, retimed):
    report = measured(on_networks(2, TWO), mbit=lambda source, target, to: fast if to.interface == "eth10" else 200)
    assert {link.interface for link in plan.doubtful_links(report.links, 1 / 8)} == retimed


@pytest.mark.parametrize(("to_rendezvous", "interface"), [("127.0.0.1", "eth1"), ("34.1.2.3", "eth0")])
def test_an_unmeasured_host_takes_a_public_address_only_if_the_rendezvous_lies_there(to_rendezvous, interface):
    alone = host(1, address("127.0.0.1", "lo"), address("34.1.2.3", "eth0"), address("10.0.0.1", "eth1"))
    variables = unmeasured_pin(alone, "nccl", to_rendezvous, "34.1.2.3").variables
    assert (variables["GLOO_SOCKET_IFNAME"], variables["NCCL_SOCKET_IFNAME"]) == (interface, f"={interface}")


def test_tensorflow_on_gpus_gets_an_interface_for_nccl_too():
    hosts = [replace(one, has_gpu=True) for one in on_networks(2, {"eth1": "10.1"})]
    assert pin(measured(hosts, backend="grpc")).variables["NCCL_SOCKET_IFNAME"] == "=eth1"


@pytest.mark.parametrize("variables", [{"LD_PRELOAD": "x.so"}, {"grpc_proxy": "http://elsewhere"}])
def test_a_pin_from_the_wire_sets_nothing_but_interfaces(variables):
    with pytest.raises(msgspec.ValidationError, match="may not set"):
        msgspec.convert({"ips": [], "variables": variables}, Pin)
