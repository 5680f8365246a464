"""The user's NCCL_SOCKET_IFNAME, on jobs that read it and on jobs that do not."""

import pytest
from msgspec.structs import replace

from tests.lab import networks
from tests.net.clusters import address, host, measured, on_networks
from tests.support import DOCTOR, FLAGS, JOBS, assert_all_print
from trainwire._net.choose import choose
from trainwire._net.explain.examination import render_examination
from trainwire._net.explain.render import describe_choice
from trainwire._net.explain.verdict import judge
from trainwire._net.pin import pin_for, unmeasured_pin
from trainwire._net.probe.prober import Prober
from trainwire._net.saved import load, to_json
from trainwire._net.survey import Contact, survey
from trainwire._run.view.page import network_page

# A lab host gets a /dev of its own, with the file by which a GPU is noticed.
WITH_GPU = """
mkdir /mnt/dev
for name in null zero urandom; do touch /mnt/dev/$name; mount --bind /dev/$name /mnt/dev/$name; done
touch /mnt/dev/nvidiactl
mount --rbind /mnt/dev /dev
"""


def printed_and_given(**settings):
    hosts = on_networks(2, {"data0": "10.1", "mgmt0": "10.2"}, **settings)
    report = measured(hosts, mbit=lambda s, t, to: 5000 if to.interface == "data0" else 200, backend="nccl")
    choice = choose(report)
    return describe_choice(report, choice), pin_for(report, choice, 0).variables


@pytest.mark.parametrize(
    ("setting", "interfaces"),
    [
        ("^docker,lo,veth", ["data0"]),
        ("^=lo", ["data0"]),
        ("^data", ["mgmt0"]),
        ("mgmt,data", ["data0", "mgmt0"]),
        ("=data0,mgmt0,gone0", ["data0", "mgmt0"]),
    ],
)
def test_nccl_is_given_what_is_printed(setting, interfaces):
    printed, variables = printed_and_given(nccl_ifname=setting)
    assert printed.startswith(f"over {' and '.join(interfaces)} (")
    assert variables["NCCL_SOCKET_IFNAME"] == "=" + ",".join(interfaces)


def test_listed_networks_of_unlike_speed_show_both_speeds():
    assert "200 Mbit/s to 5.0 Gbit/s" in printed_and_given(nccl_ifname="mgmt,data")[0]


def test_gloo_is_named_where_it_takes_another_network_than_nccl():
    printed, variables = printed_and_given(gloo_ifname="mgmt0")
    assert printed.endswith("; Gloo over mgmt0")
    assert variables["GLOO_SOCKET_IFNAME"] == "mgmt0"


class ThisHost:
    contacts = (Contact(),)

    def __init__(self, has_gpu):
        self._has_gpu = has_gpu

    def exchange(self, requests):
        reply = Prober(b"secret", {"NCCL_SOCKET_IFNAME": "=gone0"}).handle(requests[0])
        return {0: replace(reply, host=replace(reply.host, has_gpu=self._has_gpu))}


@pytest.mark.parametrize("how", [{"backend": None}, {"backend": "nccl", "is_guess": True}])
def test_on_gpus_a_guess_of_nccl_warns_and_leaves_the_setting_alone(how, tmp_path):
    verdict = judge(survey(ThisHost(has_gpu=True), environ={}, **how))
    assert pin_for(verdict.report, verdict.choice, 0).variables.keys() == {"GLOO_SOCKET_IFNAME"}
    assert "NCCL cannot: with NCCL_SOCKET_IFNAME==gone0" in verdict.warnings()[0]
    (saved := tmp_path / "report.json").write_text(to_json(verdict))
    assert render_examination(judge(load(saved)), False).startswith("Can train with Gloo only")
    assert "Can train with Gloo only" in network_page(verdict)


def test_a_job_that_names_nccl_is_refused():
    assert judge(survey(ThisHost(has_gpu=True), "nccl", environ={})).error().code == "setting-unusable"


def test_a_latecomer_with_a_gpu_is_not_refused_on_a_guess():
    alone = replace(host(1, address("10.1.0.1"), nccl_ifname="gone0"), has_gpu=True)
    assert unmeasured_pin(alone, None, "10.1.0.1", "10.1.0.1").variables == {"GLOO_SOCKET_IFNAME": "eth0"}
    assert unmeasured_pin(alone, "nccl", "10.1.0.1", "10.1.0.1") is None


def test_a_cpu_job_trains_whatever_the_setting_says(lab):
    networks.lan(lab)
    results = lab.run_each(f"trainwire exec {FLAGS} -- python {JOBS / 'torch_sum.py'}", NCCL_SOCKET_IFNAME="ib0")
    assert_all_print(results, "SUM 3 of 2")
    assert "NCCL" not in results[0].output


def test_a_setting_that_works_does_not_hold_a_cpu_job_to_a_slow_network(lab):
    networks.lan(lab, mbit=50)
    networks.second_network(lab, mbit=1000)
    assert_all_print(lab.run_each(DOCTOR, NCCL_SOCKET_IFNAME="eth0"), "over data0 (")


def test_on_gpu_hosts_a_command_starts_although_nccl_has_no_network(lab):
    for each in networks.lan(lab):
        each.sh(WITH_GPU)
    command = f"trainwire exec {FLAGS} -- sh -c 'echo gloo=$GLOO_SOCKET_IFNAME nccl=$NCCL_SOCKET_IFNAME.'"
    results = lab.run_each(command, NCCL_SOCKET_IFNAME="ib0", CUDA_VISIBLE_DEVICES="0")
    assert_all_print(results, "gloo=eth0 nccl=ib0.")
    assert "Warning: Gloo can train here, but NCCL cannot" in results[0].output
