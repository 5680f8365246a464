"""RDMA, on trees in the formats of Linux's drivers/infiniband/core/sysfs.c, since no card can be had in a test."""

import ipaddress

import pytest
from msgspec.structs import replace

from tests.net.clusters import address, drop_if, host, measured
from tests.support import write
from trainwire._net.checkup import missing_libraries
from trainwire._net.choose import choose
from trainwire._net.explain.examination import render_examination
from trainwire._net.explain.verdict import judge
from trainwire._net.inventory import list_rdma_ports
from trainwire._net.pin import pin_for
from trainwire._net.report import Checkup, Collectives, GroupResult, Outcome
from trainwire._net.saved import load, to_json
from trainwire._net.settings import read_settings

UP = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "link_layer": "InfiniBand", "rate": "200 Gb/sec (4X HDR)"}
UNPLUGGED = {"state": "1: DOWN", "phys_state": "3: Disabled", "rate": "10 Gb/sec (4X SDR)"}
EFA = {"link_layer": "Unknown", "rate": "100 Gb/sec (4X EDR)", "driver": "efa"}


def roce(ip=None, **more):
    return {"link_layer": "Ethernet", "gids": ["fe80::1", *([f"::ffff:{ip}"] if ip else [])], "ip": ip, **more}


def write_card(root, number, driver="mlx5_core", gids=(), has_file=True, ip=None, mtu=None, **attributes):
    device = root / "sys/class/infiniband" / f"mlx5_{number}"
    port = device / "ports/1"
    for name, text in (UP | attributes).items():
        write(port / name, text + "\n")
    (device / "device").mkdir()
    (device / "device/driver").symlink_to(f"../../../bus/pci/drivers/{driver}")
    entries = [(gid, kind) for gid in gids for kind in ("IB/RoCE v1", "RoCE v2")]
    for index, (gid, kind) in enumerate(entries):
        write(port / f"gids/{index}", ipaddress.IPv6Address(gid).packed.hex(":", 2) + "\n")
        write(port / f"gid_attrs/types/{index}", kind + "\n")
        write(port / f"gid_attrs/ndevs/{index}", f"rdma{number}\n")
    write(port / f"gids/{len(entries)}", ":".join(["0000"] * 8) + "\n")
    (port / f"gid_attrs/types/{len(entries)}").mkdir(parents=True)  # the kernel fails a read of an unused entry
    write(root / f"sys/class/infiniband_verbs/uverbs{number}/ibdev", device.name + "\n")
    if has_file:
        write(root / f"dev/infiniband/uverbs{number}", "")


@pytest.fixture
def cluster(tmp_path):
    def build(*cards_by_host, nccl=None, **how):
        hosts = []
        for index, cards in enumerate(cards_by_host):
            addresses = [address(f"10.1.0.{index + 1}")]
            for number, card in enumerate(cards):
                write_card(tmp_path / str(index), number, **card)
                if card.get("ip"):
                    addresses.append(address(card["ip"], f"rdma{number}", mtu=card.get("mtu", 9000)))
            hosts.append(replace(host(index, *addresses), rdma=list_rdma_ports(nccl or {}, tmp_path / str(index))))
        return measured(hosts, backend="nccl", **how)

    return build


def warnings(report):
    return [(finding.code, finding.hosts) for finding in judge(report).advice]


def checkups(report, **facts):
    return replace(report, checkups=(Checkup({}, 65536, None, (), {}, **facts),) * len(report.hosts))


@pytest.mark.parametrize(
    ("usual", "odd", "code", "words"),
    [
        ([{}], [UNPLUGGED], "rdma-down", "no RDMA port is active on node2"),
        ([{}], [], "rdma-down", "there is no RDMA device"),
        ([{}, {}], [{}, {**UNPLUGGED, "phys_state": "2: Polling"}], "rdma-down", "mlx5_1:1 is DOWN (Polling)"),
        ([{}], [{}, {"state": "2: INIT"}], "rdma-down", "mlx5_1:1 is INIT (LinkUp)"),
        ([{}], [{"has_file": False}], "rdma-no-access", "--device=/dev/infiniband"),
        ([{}], [roce(rate="100 Gb/sec (4X EDR)")], "rdma-differs", "InfiniBand on node0 and node1; Ethernet on node2"),
        ([{}, {}], [{}, {"rate": "50 Gb/sec (1X HDR)"}], "rdma-differs", "200 Gb/sec and 50 Gb/sec on node2"),
    ],
)
def test_the_host_that_differs_is_named(cluster, usual, odd, code, words):
    report = cluster(usual, usual, odd)
    assert warnings(report) == [(code, (2,))]
    assert words in " ".join(render_examination(judge(report), verbose=False).split())


@pytest.mark.parametrize(
    "cards",
    [[{}], [{}, UNPLUGGED], [UNPLUGGED], [EFA], [{}, {"has_file": False}], [roce()]],
    ids=["plain", "a port with no cable", "cards that nobody uses", "efa", "some cards in a container", "roce v1"],
)
def test_sound_hosts_get_no_warning(cluster, cards):
    assert warnings(cluster(cards, cards)) == []


@pytest.mark.parametrize(
    "nccl",
    [
        {"NCCL_IB_HCA": "=mlx5_0:1"},
        {"NCCL_IB_HCA": "^mlx5_1"},
        {"NCCL_IB_HCA": "mlx5_0,mlx5_1:2"},
        {"NCCL_IB_DISABLE": "1"},
        {"NCCL_NET": "Socket"},
    ],
)
def test_a_port_that_the_settings_leave_out_does_not_count(cluster, nccl):
    assert warnings(cluster([{}, {}], [{}, UNPLUGGED], nccl=nccl)) == []


def test_a_job_on_gloo_hears_nothing_of_rdma(cluster):
    assert warnings(replace(cluster([{}], [UNPLUGGED]), backend="gloo")) == []


def test_roce_ports_of_unequal_mtu_are_named(cluster):
    report = cluster([roce("10.9.0.1")], [roce("10.9.0.2", mtu=1500)], [roce("10.9.0.3")])
    assert warnings(report) == [("rdma-differs", (1,))]
    assert "10.9.0.2 on rdma0" in render_examination(judge(report), verbose=False)


def test_a_roce_port_without_an_address_is_named(cluster):
    assert warnings(cluster([roce("10.9.0.1")], [roce()])) == [("roce-unreachable", (1,))]


def test_roce_subnets_need_a_router(cluster):
    report = cluster([roce("10.9.0.1")], [roce("10.9.1.1")])
    assert warnings(checkups(report, gateway_interfaces=("eth0",))) == [("roce-unreachable", (0, 1))]
    assert warnings(checkups(report, gateway_interfaces=("eth0", "rdma0"))) == []
    assert warnings(report) == []


@pytest.mark.parametrize(("outcome", "is_named"), [(Outcome.NO_ROUTE, True), (Outcome.DROPPED, False)])
def test_a_missing_route_counts_against_roce_and_a_firewall_does_not(cluster, outcome, is_named):
    fails = drop_if(lambda source, target, to: to.interface == "rdma0", outcome)
    assert bool(warnings(cluster([roce("10.9.0.1")], [roce("10.9.0.2")], outcome=fails))) == is_named


def test_a_low_limit_on_locked_memory_is_named(cluster):
    report = cluster([{}], [{}])
    report = replace(report, hosts=(report.hosts[0], replace(report.hosts[1], locked_bytes=8 << 20)))
    assert warnings(report) == [("low-locked-memory", (1,))]


def test_efa_needs_its_plugin(cluster, tmp_path):
    report = cluster([EFA], [EFA])
    environ = {"LD_LIBRARY_PATH": str(tmp_path), "HOME": str(tmp_path), "NCCL_NET_PLUGIN": "made-up"}
    missing = missing_libraries(report.hosts[0], environ)
    assert missing == ("libnccl-net-made-up.so",)
    assert warnings(checkups(report, missing_libraries=missing)) == [("plugin-missing", (0, 1))]
    write(tmp_path / missing[0], "")
    assert missing_libraries(report.hosts[0], environ) == ()
    assert [port.link_layer for port in report.hosts[0].rdma] == ["EFA"]


def test_the_check_warns_of_sockets_and_its_report_opens_again(cluster, tmp_path):
    together = GroupResult((0, 1), 16, 1, 1 << 28, 0.5, networks=("IB", "Socket"))
    report = replace(cluster([{}], [{}]), collectives=Collectives(together=(together,)))
    assert load(write(tmp_path / "report.json", to_json(judge(report)))) == report
    assert warnings(report) == [("nccl-on-sockets", (1,))]


def test_only_a_job_across_hosts_with_a_fabric_has_nccls_log_read(cluster):
    report = cluster([{}], [UNPLUGGED])
    assert [pin_for(report, choose(report), index).expects_fabric for index in (0, 1)] == [True, False]
    alone = replace(report, hosts=report.hosts[:1], links=())
    assert not pin_for(alone, choose(alone), 0).expects_fabric


def pinned(environ, tmp_path, works=lambda to: True):
    """eth0 is slow, and eth1 is fast."""
    settings = read_settings({"HOME": str(tmp_path), **environ})
    hosts = [
        replace(host(n, address(f"10.1.0.{n}"), address(f"10.2.0.{n}", "eth1")), settings=settings) for n in (1, 2)
    ]
    report = measured(
        hosts,
        drop_if(lambda source, target, to: not works(to)),
        lambda source, target, to: 5000 if to.interface == "eth1" else 200,
        "nccl",
    )
    return pin_for(report, choose(report), 0).variables


def test_the_data_interfaces_of_tcpx_are_left_to_the_gpus(tmp_path):
    write(tmp_path / ".nccl.conf", "NCCL_GPUDIRECTTCPX_SOCKET_IFNAME=eth1\nNCCL_GPUDIRECTTCPX_CTRL_DEV=eth0\n")
    variables = pinned({}, tmp_path)
    assert (variables["GLOO_SOCKET_IFNAME"], variables["NCCL_SOCKET_IFNAME"]) == ("eth0", "=eth0")


def test_a_fabrics_setting_is_narrowed_only_where_it_would_fail(tmp_path):
    image = {"NCCL_NET_PLUGIN": "ofi", "NCCL_SOCKET_IFNAME": "^docker,lo"}
    assert pinned(image, tmp_path)["NCCL_SOCKET_IFNAME"] == "^docker,lo"
    assert "NCCL_SOCKET_FAMILY" not in pinned(image, tmp_path)
    assert pinned(image, tmp_path, works=lambda to: to.interface == "eth1")["NCCL_SOCKET_IFNAME"] == "=eth1"
