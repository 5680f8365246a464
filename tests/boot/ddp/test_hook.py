"""DDP with trainwire's hook, beside plain DDP, on real ranks."""

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

NOT_SHARED = "trainwire: gradients are not added in shared memory: "
DEFAULTS = {"find_unused_parameters": False, "gradient_as_bucket_view": False, "static_graph": False}
PLAIN = {
    "layout": "aba",
    "branches": [((9,), "float32"), ((7,), "float64")],
    "options": DEFAULTS,
    **dict.fromkeys(["is_sparse", "accumulates", "sets_to_none"], False),
}

dtypes = st.sampled_from(["float32", "float32", "float64", "bfloat16", "float16"])
shapes = st.lists(st.integers(1, 40), max_size=3).map(tuple)
options = st.fixed_dictionaries(
    {**dict.fromkeys(DEFAULTS, st.booleans()), "bucket_cap_mb": st.sampled_from([None, 0.0001, 0.01])}
).map(lambda drawn: {**drawn, "static_graph": drawn["static_graph"] and not drawn["find_unused_parameters"]})
cases = {
    "layout": st.text("aabc", min_size=2, max_size=5),
    "branches": st.lists(st.tuples(shapes, dtypes), min_size=1, max_size=6),
    "is_sparse": st.booleans(),
    "options": options,
    "accumulates": st.booleans(),
    "sets_to_none": st.booleans(),
}


def compare(on_ranks, layout, **case):
    # Plain DDP itself fails at these.
    case["accumulates"] &= not case["options"]["static_graph"]
    case["is_sparse"] &= not (case["options"]["find_unused_parameters"] or case["options"]["static_graph"])
    is_shared = len(set(layout)) < len(layout)
    # So small that a large bucket takes several rounds.
    lines = on_ranks("gradients_match", layout, shm=dict.fromkeys(layout, "24m"), is_shared=is_shared, **case)
    ours = [line for line in lines if "trainwire" in line]
    assert ours == ([] if is_shared else [f"{NOT_SHARED}no two workers share a host."])


@settings(max_examples=15, phases=[Phase.explicit, Phase.generate])  # shrinking takes a minute
@given(case=st.fixed_dictionaries(cases))
@example(case={**PLAIN, "branches": [((1_200_003,), "float32"), ((0,), "float64"), ((5,), "complex64")]})
@example(case={**PLAIN, "options": {**DEFAULTS, "static_graph": True}})
def test_gradients_are_ddps_but_for_the_order_of_additions(on_ranks, case):
    compare(on_ranks, **case)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@settings(max_examples=300)
@given(case=st.fixed_dictionaries(cases))
def test_gradients_are_ddps_in_many_more_cases(on_ranks, case):
    compare(on_ranks, **case)


def test_on_two_hosts_the_sums_do_not_depend_on_the_buckets(on_ranks):
    assert on_ranks("buckets_do_not_matter", "aaabb") == []


def test_join_divides_as_ddp_does(on_ranks):
    assert on_ranks("uneven_inputs", "aab") == []


def test_the_scripts_own_hook_takes_over_whenever_it_is_registered(on_ranks):
    assert on_ranks("own_hooks", "aa") == [f"{NOT_SHARED}the script has a communication hook of its own."]


def test_models_can_be_copied_pickled_chained_and_dropped(on_ranks):
    on_ranks("copies_and_several_models", "aab")


def test_compiled_models_and_steps_train(on_ranks):
    on_ranks("compiled", "aa")


def test_the_group_may_change_and_the_world_may_shrink(on_ranks):
    assert on_ranks("new_group_and_world", "aabb") == []


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ({"shm": {"b": "1m"}, "width": 256}, "on rank 2, /dev/shm has 1.0 MB free, and this model needs 3.2 MB."),
        ({"subgroup": True}, "the model has a process group of its own."),
        ({"without_trainwire": [2]}, "the ranks do not all have the same settings for it."),
    ],
)
def test_all_ranks_step_aside_together_with_one_line(on_ranks, setup, reason):
    assert on_ranks("steps_aside", "aabb", **setup) == [NOT_SHARED + reason]


@pytest.mark.parametrize("victim", [0, 3])
def test_a_dead_rank_fails_all_others_at_once(on_ranks, victim):
    on_ranks("a_rank_dies", "aabb", killed=[victim], victim=victim)


@pytest.mark.parametrize("bucket_cap_mb", [None, 0.001], ids=["one bucket", "several"])
def test_a_rank_that_waits_is_seen_to_and_sleeps_until_the_groups_timeout(on_ranks, bucket_cap_mb):
    on_ranks("a_rank_never_arrives", "aa", bucket_cap_mb=bucket_cap_mb)


def test_a_signal_handler_can_exit_from_within_the_hook(on_ranks):
    on_ranks("exits_from_a_signal_handler", "aa")


@pytest.mark.parametrize(("layout", "fast"), [("aab", "1"), pytest.param("ab", "0", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("setting", "most"), [({"compress": "fp16"}, 0.55), ({"compress": "powersgd"}, 0.15), ({"every": 10}, 0.15)]
)
def test_a_setting_for_slow_links_sends_fewer_bytes_and_still_learns(on_ranks, layout, fast, setting, most):
    assert on_ranks("fewer_bytes", layout, fast=fast, most=most, **setting) == []


def test_compression_keeps_the_mean_on_unequal_hosts_and_after_an_overflow(on_ranks):
    assert on_ranks("compressed_means_are_close", "aab") == []


def test_the_outer_step_follows_the_optimizers_and_leaves_no_host_waiting(on_ranks):
    lines = on_ranks("outer_steps", "aab", hosts="aab")
    assert lines == ["trainwire: --sync-every 2 is not applied: a rank that has joined takes no more steps."]


def test_nothing_is_compressed_on_one_host(on_ranks):
    lines = on_ranks("one_host_has_nothing_to_compress", "aa")
    assert lines == ["trainwire: --compress fp16 is not applied: all workers are on one host."]
