"""One script runs on Ray Train and on trainwire, and the two must see the same."""

import itertools

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def theirs(cluster):
    return cluster.run("ray_train_api", "ray.train")


@pytest.fixture(scope="module")
def ours(cluster):
    return cluster.run("ray_train_api", "trainwire.train")


def by_rank(outcome, key):
    return [seen[key] for seen in outcome["ranks"]]


def hosts(outcome):
    """Which host comes first is free, so each host's ranks are given from its own first."""
    places = by_rank(outcome, "place")
    assert [place["world_rank"] for place in places] == [0, 1, 2]
    layout = []
    for node_rank, (host, group) in enumerate(itertools.groupby(places, lambda place: place.pop("host"))):
        for place in group:
            assert place.pop("environment") == list(place.values())
            assert place["node_rank"] == node_rank
            layout.append((host, place["local_rank"], place["local_world_size"], place["world_size"]))
    return sorted(layout)


def test_ranks(theirs, ours):
    assert hosts(ours) == hosts(theirs) == [("node1", 0, 2, 3), ("node1", 1, 2, 3), ("node2", 0, 1, 3)]


@pytest.mark.parametrize("key", ["settings", "broadcast", "broadcast_object", "first_checkpoint", "last_checkpoint"])
def test_what_each_worker_is_told(theirs, ours, key):
    assert by_rank(ours, key) == by_rank(theirs, key)


@pytest.mark.parametrize("key", ["in_order", "shuffled"])
def test_data_loader_shards(theirs, ours, key):
    assert by_rank(ours, key) == by_rank(theirs, key)
    assert len({str(batches) for batches in by_rank(ours, key)}) == 3


def test_ray_data_shards(theirs, ours):
    """Which rows a rank gets depends on timing, in both."""
    for outcome in (theirs, ours):
        for shards in zip(*by_rank(outcome, "split"), strict=True):
            assert [len(shard) for shard in shards] == [10, 10, 10]
            assert len(set().union(*shards) & set(range(31))) == 30
    assert by_rank(ours, "whole") == by_rank(theirs, "whole") == [[[0, 1, 2, 3, 4]] * 2] * 3


def test_callbacks_get_every_ranks_metrics(theirs, ours):
    assert len(ours["callbacks"]) == 8
    assert ours["callbacks"] == theirs["callbacks"]


@pytest.mark.parametrize("key", ["path", "error", "metrics", "checkpoint", "best"])
def test_the_result_and_the_run_opened_again(theirs, ours, key):
    assert ours["result"][key] == theirs["result"][key]
    assert ours["reopened"][key] == theirs["reopened"][key]


def test_the_same_checkpoints_are_listed_but_outside_fit_by_age_instead_of_score(theirs, ours):
    assert ours["result"]["best_checkpoints"] == theirs["result"]["best_checkpoints"]
    by_age = sorted(theirs["reopened"]["best_checkpoints"], key=lambda pair: pair[1]["epoch"])
    assert ours["reopened"]["best_checkpoints"] == by_age
    assert by_rank(ours, "reported") == [
        sorted(kept, key=lambda pair: pair[0]["epoch"]) for kept in by_rank(theirs, "reported")
    ]


def test_the_table_has_every_report_where_rays_has_those_of_the_kept_checkpoints(theirs, ours):
    assert len(ours["result"]["table"]) == 8
    for row in theirs["result"]["table"]:
        assert any(row.items() <= own.items() for own in ours["result"]["table"])


def test_the_best_and_the_latest_checkpoint_are_kept(theirs, ours):
    assert ours["stored"] == theirs["stored"] == ["epoch1", "epoch2", "epoch3"]


def test_final_weights_are_the_same_to_the_bit(theirs, ours):
    assert by_rank(ours, "weights") == [by_rank(theirs, "weights")[0]] * 3
