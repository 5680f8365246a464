"""How often a survey times a link, on hosts whose answers are made up."""

from collections import Counter

import pytest
from msgspec.structs import replace

from tests.net.clusters import measured, on_networks
from trainwire._net import messages
from trainwire._net.choose import choose
from trainwire._net.pin import pin_for
from trainwire._net.survey import Contact, survey


class Timed:
    """Two hosts. Each interface shows its speeds in turn, and then keeps to the last."""

    contacts = (Contact(), Contact())

    def __init__(self, **speeds):
        self._report = measured(on_networks(2, {"eth0": "10.1", "eth1": "10.2"}))
        self._speeds = speeds
        self.timings = Counter()

    def exchange(self, requests):
        return {index: self._answer(index, request) for index, request in requests.items()}

    def _answer(self, index, request):
        match request:
            case messages.Describe():
                return messages.Described(self._report.hosts[index])
            case messages.Listen():
                return messages.Listening(request.ips, request.ports)
            case messages.DialAll():
                return messages.MeasuredSpeeds(tuple(link for link in self._report.links if link.source == index))
            case messages.TimeLink(link):
                speeds = self._speeds[link.interface]
                mbit = speeds[min(self.timings[link.interface], len(speeds) - 1)]
                self.timings[link.interface] += 1
                return messages.MeasuredSpeeds((replace(link, mbit=max(mbit, link.mbit or 0)),))
        return messages.Listening((), ())


def interfaces_chosen(cluster):
    report = survey(cluster, "gloo", environ={})
    return pin_for(report, choose(report), 0).variables["GLOO_SOCKET_IFNAME"]


@pytest.mark.parametrize("starved", [[0], [5], [0, 100], [100, 100, 100]])
def test_a_fast_link_wins_though_it_was_first_timed_at_a_busy_moment(starved):
    assert interfaces_chosen(Timed(eth0=[200], eth1=[*starved, 2000])) == "eth1"


def test_a_far_slower_link_costs_only_one_more_timing():
    cluster = Timed(eth0=[50], eth1=[2000])
    assert interfaces_chosen(cluster) == "eth1"
    assert cluster.timings == {"eth0": 2, "eth1": 1}
