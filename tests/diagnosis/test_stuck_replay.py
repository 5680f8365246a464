"""Replays what was saved of real jobs: cases of `jobs/stuck.py`, whose lines may have moved since."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support import ROOT
from trainwire._cli.main import main
from trainwire._diagnosis.stuck import analyse, load, render
from trainwire._diagnosis.stuck.snapshot import State

SAVED = ROOT / "tests" / "data" / "stuck-format-1"
VERDICTS = {
    "asleep_in_subgroup": ("never-arrived", (2,), "stuck.py:104", False),
    "asleep_before_a_group": ("never-arrived", (0,), "stuck.py:113", False),
    "other_collective": ("different-collective", (3,), "stuck.py:122", True),
    "other_dtype": ("different-dtype", (1,), "stuck.py:141", True),
    "other_shape": ("different-shape", (2,), "stuck.py:136", True),
    "barrier_on_rank_0": ("different-collective", (0,), "stuck.py:131", True),
    "fewer_batches": ("uneven-batches", (3,), "stuck.py:142", True),
    "fewer_batches_then_exit": ("uneven-batches", (1,), "stuck.py:149", True),
    "fsdp_fewer_batches": ("uneven-batches", (2,), "stuck.py:172", True),
    "unused_parameters_then_barrier": ("unused-parameters", (1,), "stuck.py:165", True),
    "broken_link": ("broken-link", (), "stuck.py:247", False),
    "ring_of_handles": ("send-receive-deadlock", (0, 1, 2, 3), "stuck.py:202", False),
    "groups_out_of_order": ("group-deadlock", (3,), "stuck.py:186", True),
    "fsdp_unused_module": ("unused-parameters", (3,), "stuck.py:179", True),
    "message_too_large": ("different-shape", (2,), "stuck.py:211", True),
    "stuck_loader": ("data-loader", (2,), "stuck.py:217", False),
    "stopped": ("stopped", (3,), "stuck.py:224", False),
}
SNAPSHOTS = {case: load(SAVED / f"{case}.json") for case in VERDICTS}


def without_records(snapshot):
    """As from a PyTorch that has no flight recorder."""
    ranks = [replace(one, records=one.records and replace(one.records, groups=())) for one in snapshot.ranks]
    return replace(snapshot, ranks=tuple(ranks))


@pytest.mark.parametrize("case", VERDICTS)
def test_the_cause_the_ranks_and_the_line_are_named(case):
    verdict = analyse(SNAPSHOTS[case])
    assert (verdict.cause, verdict.ranks, verdict.place, verdict.is_certain) == VERDICTS[case]


@pytest.mark.parametrize("case", ["asleep_in_subgroup", "other_collective", "fsdp_fewer_batches", "stuck_loader"])
def test_stacks_alone_name_the_same_cause_and_rank(case):
    verdict = analyse(without_records(SNAPSHOTS[case]))
    assert (verdict.cause, verdict.ranks, verdict.place) == VERDICTS[case][:3]


def test_a_deadlock_is_not_certain_while_a_thread_could_end_it():
    snapshot = SNAPSHOTS["groups_out_of_order"]
    first = replace(snapshot.ranks[0], records=replace(snapshot.ranks[0].records, has_other_threads=True))
    assert not analyse(replace(snapshot, ranks=(first, *snapshot.ranks[1:]))).is_certain


def test_why_replays_a_file_as_an_editor_on_windows_saves_it(tmp_path, capsys):
    text = json.dumps(json.loads((SAVED / "other_collective.json").read_text()), indent=2)
    (tmp_path / "stuck.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert main(["why", str(tmp_path / "stuck.json")]) == 0
    assert capsys.readouterr().out.splitlines()[:4] == [
        "Stuck for 30 s: ranks disagree about collective 7 of the default group.",
        "  ranks 0-2   all_reduce   float32[4096, 512]   stuck.py:120 in other_collective",
        "  rank 3      all_gather   float32[1]           stuck.py:122 in other_collective   on node2",
        "Cause    Rank 3 took another branch than the others, at the test of the rank at stuck.py:121. "
        "The network is fine.",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":1', '"format":2', "has format 2.*Upgrade"),
        ("trainwire-stuck", "trainwire-run", "is not a whole stuck.json"),
        ('"stack":1', '"stack":99', "names a stack that is missing"),
        ("}]}\n", "", "is not a whole stuck.json.*truncated"),
    ],
)
def test_a_file_that_cannot_be_replayed_is_refused_with_the_cause(tmp_path, old, new, message):
    (tmp_path / "stuck.json").write_text((SAVED / "other_collective.json").read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "stuck.json")


@st.composite
def mixed_snapshots(draw):
    """Ranks of different jobs, in any state."""
    cases = draw(st.lists(st.sampled_from(list(SNAPSHOTS.values())), min_size=1, max_size=2))
    ranks = []
    for rank in range(draw(st.sampled_from([1, 4, 4, 4]))):
        one = draw(st.sampled_from(cases)).ranks[rank]
        changes = {"state": st.sampled_from(State.__args__), "records": st.none(), "frames": st.just(())}
        ranks.append(replace(one, **draw(st.fixed_dictionaries({}, optional=changes))))
    return replace(cases[0], ranks=tuple(ranks), has_crashed=draw(st.booleans()))


@settings(max_examples=300)
@given(mixed_snapshots())
def test_any_snapshot_gets_a_verdict(snapshot):
    verdict = analyse(snapshot)
    assert set(verdict.ranks) <= set(range(len(snapshot.ranks)))
    assert "\nCause    " in render(verdict)
