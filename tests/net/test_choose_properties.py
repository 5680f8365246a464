"""The choice against brute force, on generated clusters."""

import itertools
import random

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.net.clusters import address, host, measured
from trainwire._net.choose import NEAR_TIE, choose
from trainwire._net.explain.examination import render_examination
from trainwire._net.explain.verdict import judge
from trainwire._net.report import Outcome
from trainwire._net.saved import load, to_json

NETWORKS = {"eth0": "10.1.0.{}", "eth1": "10.2.0.{}", "ib0": "fd01::{}", "wan": "8.8.8.{}", "wan6": "2600::{}"}
FAULTS = [outcome for outcome in Outcome if outcome is not Outcome.OK]


@st.composite
def reports(draw, networks=tuple(NETWORKS), backend=None):
    names = st.lists(st.sampled_from(networks), min_size=1, max_size=3, unique=True)
    usual = draw(names)
    plugged = draw(st.lists(st.one_of(st.just(usual), names), min_size=2, max_size=5))
    hosts = [host(i, *(address(NETWORKS[n].format(i + 1), n) for n in on)) for i, on in enumerate(plugged)]
    chance, rng = draw(st.sampled_from([0, 0.05, 0.2, 0.5])), random.Random(draw(st.integers()))
    speeds = {(a, b, n): rng.choice([100, 900, 1000, 5000]) for a in range(5) for b in range(5) for n in networks}
    return measured(
        hosts,
        lambda source, target, to: rng.choice(FAULTS) if rng.random() < chance else Outcome.OK,
        lambda source, target, to: speeds[min(source, target), max(source, target), to.interface],
        backend or draw(st.sampled_from(["gloo", "nccl"])),
    )


def assignments(report):
    everything = itertools.product(*(host.addresses for host in report.hosts))
    return [picks for picks in everything if len({pick.family for pick in picks}) == 1]


def used_links(report, picks):
    return [link for link in report.links if picks[link.target].ip == link.ip]


def works(report, picks):
    return all(link.ok for link in used_links(report, picks))


def might_work(report, picks):
    failed = {(link.source, link.target) for link in used_links(report, picks) if not link.ok}
    has_store = len({target for _, target in failed}) < len(picks)
    return has_store and not any((target, source) in failed for source, target in failed)


def chosen(choice):
    return [pick.address for pick in choice.meshes[-1].picks]


@settings(max_examples=1500)
@given(reports())
def test_finds_a_choice_exactly_when_one_exists_and_it_works(report):
    choice, candidates = choose(report), assignments(report)
    if any(works(report, picks) for picks in candidates):
        assert not choice.one_way
        assert tuple(chosen(choice)) in candidates
        assert works(report, chosen(choice))
    elif report.backend == "gloo" and any(might_work(report, picks) for picks in candidates):
        assert choice.one_way
        assert might_work(report, chosen(choice))
    else:
        assert choice is None


@settings(max_examples=500)
@given(reports(networks=("eth0", "eth1", "ib0")))
def test_the_slowest_link_is_as_fast_as_possible_but_for_a_near_tie(report):
    def slowest(picks):
        return min(link.mbit for link in used_links(report, picks))

    if working := [picks for picks in assignments(report) if works(report, picks)]:
        assert slowest(chosen(choose(report))) >= NEAR_TIE * max(map(slowest, working))


@settings(max_examples=300)
@given(reports())
def test_uses_as_few_public_addresses_as_possible_across_routers(report):
    def public(picks):
        return sum(pick.is_public for pick in picks)

    report = replace(report, links=tuple(replace(link, routed=True) for link in report.links))
    if working := [picks for picks in assignments(report) if works(report, picks)]:
        assert public(chosen(choose(report))) == min(map(public, working))


@settings(max_examples=300)
@given(reports())
def test_public_addresses_on_a_shared_subnet_are_taken_for_a_clear_gain_and_for_nothing_else(report):
    def slowest(picks):
        return min(link.mbit for link in used_links(report, picks))

    def public(picks):
        return sum(pick.is_public for pick in picks)

    if working := [picks for picks in assignments(report) if works(report, picks)]:
        picks, fewest = chosen(choose(report)), min(map(public, working))
        assert slowest(picks) >= NEAR_TIE**2 * max(map(slowest, working))
        if public(picks) > fewest:
            assert slowest(picks) > max(slowest(other) for other in working if public(other) == fewest)


@settings(max_examples=300)
@given(reports(), st.randoms(use_true_random=False))
def test_noise_and_order_do_not_move_a_near_tie(report, rng):
    def remeasured():
        links = [replace(link, mbit=rng.uniform(850, 1000)) if link.ok else link for link in report.links]
        hosts = [
            replace(host, addresses=tuple(rng.sample(host.addresses, len(host.addresses)))) for host in report.hosts
        ]
        return choose(replace(report, hosts=tuple(hosts), links=tuple(rng.sample(links, len(links)))))

    first, second = remeasured(), remeasured()
    if first and not first.one_way:
        assert chosen(first) == chosen(second)


@settings(max_examples=300)
@given(report=reports())
def test_every_failure_is_explained_and_the_same_after_saving(report, tmp_path_factory):
    verdict = judge(report)
    assert bool(verdict.diagnosis.findings) == (verdict.choice is None or verdict.choice.one_way)
    assert all(finding.fixes and finding.cause for finding in verdict.diagnosis.findings)
    path = tmp_path_factory.getbasetemp() / "report.json"
    path.write_text(to_json(verdict))
    assert render_examination(judge(load(path)), True) == render_examination(verdict, True)
