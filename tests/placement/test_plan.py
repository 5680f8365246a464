import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainwire import ScalingConfig
from trainwire._hosts.placement import Node, Request, describe, explain_shortfall, note_idle_hosts, plan
from trainwire._net.survey import Contact
from trainwire._run.config import STRATEGIES


def cluster(*cpus, busy=0, **more):
    return [
        Node(f"id{n}", f"node{n}", {"CPU": c, **more}, {"CPU": c - busy, **more}, {"zone": "ab"[n % 2]}, n == 1)
        for n, c in enumerate(cpus, 1)
    ]


def request(workers, strategy="PACK", **more):
    return Request.of(ScalingConfig(num_workers=workers, placement_strategy=strategy, **more))


@pytest.mark.parametrize(
    ("asked", "nodes", "where"),
    [
        (request(3), cluster(4, 4, 4), "ranks 0-2 on node1"),
        (request(3), cluster(2, 4, 8), "ranks 0-2 on node2"),
        (request(9), cluster(2, 4, 8), "rank 0 on node2, ranks 1-8 on node3"),
        (request(4, "SPREAD"), cluster(4, 4, 4), "ranks 0-1 on node1, rank 2 on node2, rank 3 on node3"),
        (request(2, exclude_head=True), cluster(4, 1, 1), "rank 0 on node2, rank 1 on node3"),
        (request(4, workers_per_host=2), cluster(4, 1, 4), "ranks 0-1 on node1, ranks 2-3 on node3"),
        (request(1, label_selector={"zone": "!in(b,c)"}), cluster(4, 4), "rank 0 on node2"),
        (request((2, 9)), cluster(2, 3), "ranks 0-1 on node1, ranks 2-4 on node2"),
        (request(2, trainer_resources={"CPU": 1}), cluster(1, 2), "ranks 0-1 on node2"),
        (request(6, use_gpu=True, resources_per_worker={"GPU": 0.3}), cluster(8, GPU=2), "ranks 0-5 on node1"),
    ],
)
def test_workers_go_where_the_strategy_says(asked, nodes, where):
    assert describe(plan(asked, nodes), nodes) == where


@pytest.mark.parametrize(
    ("asked", "nodes", "text"),
    [
        (
            request(50, "STRICT_SPREAD"),
            cluster(32, 32, 32),
            "STRICT_SPREAD needs 50 hosts with 1 CPU; the cluster has 3. SPREAD fits. num_workers=3 fits.",
        ),
        (request(7), cluster(2, 2), "need 7 CPU; the cluster has 4 CPU. num_workers=4 fits. PACK fits with 0.5 CPU"),
        (
            request(3, resources_per_worker={"CPU": 4}),
            cluster(6, 6),
            "span hosts: they have 6 CPU and 6 CPU, which is room for 2. num_workers=2 fits. PACK fits with 3 CPU",
        ),
        (request(3, "STRICT_PACK"), cluster(2, 2), "needs one host with 3 CPU; the best has room for 2. PACK fits."),
        (request(1, use_gpu=True), cluster(2), "Each worker needs 1 GPU; the cluster has none."),
        (request(1, accelerator_type="A100"), cluster(2, **{"accelerator_type:T4": 1}), "has none. It has T4."),
        (request(1, label_selector={"zone": "c"}), cluster(1, 1), "zone is a and b. It fits without label_selector."),
        (request(2, exclude_head=True), cluster(4, 1), "within exclude_head, the cluster has 1 CPU. It fits without"),
        (request(4), cluster(2, 2, busy=1), "the cluster has 2 CPU free. The rest is in use by other work."),
        (request(2, resources_per_worker={"memory": 3 << 30}), cluster(4, memory=4 << 30), "need 6 GiB of memory"),
    ],
)
def test_a_request_that_does_not_fit_gets_its_arithmetic_and_the_nearest_that_does(asked, nodes, text):
    assert plan(asked, nodes) is None
    assert text in explain_shortfall(asked, nodes)


def test_idle_hosts_are_mentioned_only_where_spreading_is_possible():
    for nodes, is_mentioned in ((cluster(4, 4), True), (cluster(4, 0), False)):
        note = note_idle_hosts(request(3), plan(request(3), nodes), nodes)
        assert ("room on node2" in note and "placement_strategy='SPREAD'" in note) if is_mentioned else not note


def test_survivors_keep_their_seats():
    assert plan(request(3), cluster(2, 8), keep={"id1": 2, "lost": 1}).workers == {"id1": 2, "id2": 1}


@settings(max_examples=400)
@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=4),
    st.lists(st.sampled_from([{}, {"zone": "a"}, {"zone": "b"}, {"zone": "!a"}]), min_size=1, max_size=4),
    st.sampled_from(STRATEGIES),
    st.booleans(),
)
def test_a_plan_is_found_exactly_when_brute_force_finds_one(cpus, selectors, strategy, exclude_head):
    nodes, asked = (
        cluster(*cpus),
        request(len(selectors), strategy, label_selector=selectors, exclude_head=exclude_head),
    )

    def is_valid(seats):
        loads = Counter(node.id for node in seats)
        return all(
            asked.admits(n, s) and loads[n.id] <= n.free["CPU"] for n, s in zip(seats, asked.selectors, strict=True)
        ) and len(loads) == {"STRICT_PACK": 1, "STRICT_SPREAD": len(seats)}.get(strategy, len(loads))

    valid = [
        Counter(n.id for n in seats) for seats in itertools.product(nodes, repeat=len(selectors)) if is_valid(seats)
    ]
    found = plan(asked, nodes)
    assert Counter(found.workers) in valid if found else not valid and explain_shortfall(asked, nodes)


@pytest.mark.parametrize(
    ("excluded", "left"),
    [
        ("gpu1", ["gpu10"]),
        ("GPU1.lab.example", ["gpu10"]),
        ("gpu1.other.example, 10.0.0", ["gpu1.lab.example", "gpu10"]),
        (["10.0.0.10"], ["gpu1.lab.example"]),
        ("me@alias[2-3]", ["gpu1.lab.example"]),
        ("alias2:22", ["gpu1.lab.example", "gpu10"]),
    ],
)
def test_a_host_is_excluded_by_any_of_its_names(excluded, left):
    room = {"CPU": 1}
    nodes = [
        Node("one", "gpu1.lab.example", room, room, contact=Contact("10.0.0.1")),
        Node("root@alias2:2222", "gpu10", room, room, contact=Contact("10.0.0.10")),
    ]
    found = plan(Request.of(ScalingConfig(num_workers=(1, 2), exclude_hosts=excluded)), nodes)
    assert [node.name for node in nodes if node.id in found.workers] == left
