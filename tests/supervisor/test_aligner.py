"""Which reports make a checkpoint, in made-up orders of arrival."""

import random

import pytest

from trainwire._agent.protocol.events import Exited, Heartbeat, Raised, Reported, TimeUse
from trainwire._run.storage.index import Entry
from trainwire._supervisor.checkpoints.aligner import ReportAligner

LOG, SAVE, ELSE = ("train.py", 1), ("train.py", 2), ("train.py", 3)


class Ranks:
    def __init__(self, size=2, earlier_savers=()):
        resumed = Entry("last", {}, ranks=earlier_savers, workers=size) if earlier_savers else None
        self.aligner = ReportAligner(size, resumed)
        self.rows = []

    def report(self, rank, step, site=LOG, collectives=None, file=None, index=None, after_notice=False):
        number = self.aligner.made[rank] if index is None else index
        report = Reported(
            number, 0.0, {"step": step}, bool(file), None, collectives, site, after_notice, "", index is not None
        )
        self.aligner.add(rank, report)
        if file:
            self.aligner.receive(rank, number, {file: (1, 1)})
        self.rows += self.aligner.take_whole()

    def save(self, rank, step, file="model.pt", **more):
        self.report(rank, step, SAVE, file=file, **more)

    def beat(self, rank, times=3, **fields):
        for _ in range(times):
            self.aligner.hear_heartbeat(rank, Heartbeat(**fields))
            self.rows += self.aligner.take_whole()

    def end(self):
        self.rows += self.aligner.take_rest()

    @property
    def whole(self):
        """For each checkpoint that counts, the step of each rank's share."""
        withdrawn = [row.withdrawn for row in self.rows]
        drafts = [row.checkpoint for row in self.rows if row.checkpoint and not row.lacks]
        return [
            {rank: report.metrics["step"] for rank, report in draft.reports.items()}
            for draft in drafts
            if draft not in withdrawn
        ]


def test_a_rank_that_never_reports_is_waited_for_once():
    ranks = Ranks()
    ranks.save(0, 0)
    assert (ranks.whole, ranks.aligner.awaits_unknown_rank) == ([], True)
    ranks.beat(1)
    ranks.save(0, 1)
    assert ranks.whole == [{0: 0}, {0: 1}]


def test_a_rank_that_has_given_a_share_is_always_waited_for():
    ranks = Ranks()
    ranks.save(1, 0)
    for step in range(3):
        ranks.save(0, step)
    ranks.beat(1, 100, waits_in="barrier")
    ranks.end()
    assert ranks.whole == [{0: 0, 1: 0}]


@pytest.mark.parametrize(
    ("file", "earlier_savers", "collectives"),
    [("shard0.pt", (), None), ("__0_0.distcp", (), None), ("state.pt", (0, 1), None), ("state.pt", (), 7)],
)
def test_what_may_be_a_shard_counts_only_once_the_other_rank_is_seen_with_its_peers(file, earlier_savers, collectives):
    crashed, went_on = Ranks(2, earlier_savers), Ranks(2, earlier_savers)
    for ranks in (crashed, went_on):
        ranks.save(0, 0, file, collectives=collectives)
        ranks.beat(1, 100, collectives=collectives)
    crashed.end()
    assert (crashed.whole, crashed.rows[-1].lacks) == ([], [1])
    went_on.beat(1, collectives=collectives, waits_in="all_reduce")
    assert went_on.whole == [{0: 0}]


def test_files_that_are_numbered_by_epoch_are_no_shards():
    ranks = Ranks()
    ranks.save(0, 0, "epoch0.pt")
    ranks.beat(1)
    ranks.save(0, 1, "epoch1.pt")
    assert ranks.whole == [{0: 0}, {0: 1}]


def test_the_death_of_a_rank_costs_a_checkpoint_only_if_it_may_have_had_a_share():
    unknown, known = Ranks(), Ranks()
    known.report(1, 0, ELSE)
    known.save(0, 0)
    for ranks in (unknown, known):
        ranks.aligner.fail(1, Exited(-9, False))
        ranks.save(0, 1)
        ranks.beat(1)
        ranks.end()
    assert (unknown.whole, known.whole) == ([], [{0: 0}, {0: 1}])


def test_a_late_share_opens_again_what_was_taken_without_it():
    ranks = Ranks(3)
    ranks.save(0, 0)
    ranks.beat(1)
    ranks.beat(2)
    ranks.save(0, 1)
    ranks.save(1, 0)
    assert ranks.whole == []
    for rank, step in [(2, 0), (2, 1), (1, 1)]:
        ranks.save(rank, step)
    assert ranks.whole == [dict.fromkeys(range(3), step) for step in (0, 1)]


@pytest.mark.parametrize("order", ["0101", "1010", "0011", "1100"])
@pytest.mark.parametrize("has_collectives", [False, True])
def test_shards_line_up_when_rank_0_also_logs(order, has_collectives):
    ranks, steps = Ranks(), [0, 0]
    for rank in map(int, order):
        step, steps[rank] = steps[rank], steps[rank] + 1
        collectives = step if has_collectives else None
        if rank == 0:
            ranks.report(0, step, collectives=collectives)
        ranks.save(rank, step, f"shard{rank}", collectives=collectives)
    assert ranks.whole == [{0: 0, 1: 0}, {0: 1, 1: 1}]
    assert sum(len(row.reports) for row in ranks.rows) == 6


@pytest.mark.parametrize("order", ["0101", "1010", "0011", "1100"])
def test_ranks_may_take_turns_to_give_the_checkpoint(order):
    ranks = Ranks()
    for rank in map(int, order):
        step = ranks.aligner.made[rank]
        ranks.report(rank, step, SAVE, file="model.pt" if step == rank else None)
    assert ranks.whole == [{0: 0}, {1: 1}]


def test_a_skipped_shard_is_not_made_up_for_by_a_later_one():
    ranks = Ranks()
    for rank, step in [(0, 0), (1, 0), (0, 1), (1, 2), (0, 2)]:
        ranks.save(rank, step, f"shard{rank}", collectives=step)
    assert ranks.whole == [{0: 0, 1: 0}, {0: 2, 1: 2}]
    assert [row.lacks for row in ranks.rows] == [[], [1], []]


def test_a_checkpoint_of_progress_needs_every_rank_and_makes_none_a_saver():
    ranks = Ranks()
    ranks.save(0, 0)
    ranks.beat(1)
    ranks.save(0, 1, index=1)
    ranks.beat(1, 100, waits_in="barrier")
    assert ranks.whole == [{0: 0}]
    ranks.save(1, 1, index=1)
    ranks.save(0, 2)
    ranks.save(0, 3, index=3)
    ranks.end()
    assert ranks.whole == [{0: 0}, {0: 1, 1: 1}, {0: 2}]


def test_a_checkpoint_is_whole_only_when_every_rank_has_passed_it():
    aligner = ReportAligner(3)
    aligner.add(0, Reported(0, 0.0, {"from": 0}, False, None))
    aligner.add(1, Reported(0, 0.0, {"from": 1}, True, "best"))
    assert aligner.take_whole() == []
    aligner.finish(2)
    assert aligner.take_whole() == []
    aligner.receive(1, 0, {})
    (row,) = aligner.take_whole()
    assert (row.checkpoint.name, list(row.checkpoint.shares), row.metrics) == ("best", [1], {"from": 0})


def test_a_rank_far_ahead_costs_bounded_memory_and_no_checkpoint():
    aligner, taken = ReportAligner(2), []
    for one in (0, 1):
        for index in range(25_000):
            aligner.add(one, Reported(index, 0.0, {}, has_checkpoint=index == 3))
            aligner.receive(one, index, {})
            taken += aligner.take_whole()
            assert len(aligner._rows) <= 10_000
    assert sorted(row.index for row in taken) == list(range(25_000))
    assert [(row.index, list(row.checkpoint.shares)) for row in taken if row.checkpoint] == [(3, [0, 1])]


@pytest.mark.parametrize("file", ["loss=0.31.ckpt", "step_0.pt", "variables.data-00000-of-00001"])
def test_a_zero_in_a_name_need_not_be_a_rank(file):
    ranks = Ranks()
    ranks.save(0, 0, file)
    ranks.beat(1)
    assert ranks.whole == [{0: 0}]


def test_a_rank_that_is_seen_saving_is_not_at_other_work():
    ranks = Ranks()
    ranks.save(0, 0, "state.pt")
    ranks.beat(1, 100, time_use=TimeUse(1.0, awake={"checkpoint": 5}))
    ranks.end()
    assert ranks.whole == []


def test_a_rank_that_waits_on_a_gpu_in_the_next_collective_has_no_share_to_give():
    ranks = Ranks()
    ranks.save(0, 0, collectives=7)
    ranks.beat(0, collectives=7)
    ranks.beat(1, collectives=8)
    assert ranks.whole == [{0: 0}]


@pytest.mark.parametrize(
    ("end", "file", "is_whole"),
    [
        (Exited(-15, False), "model.pt", True),
        (Raised("SystemExit: 143", "", None, False), "model.pt", True),
        (Raised("KeyboardInterrupt", "", None, False), "model.pt", True),
        (Exited(-15, False), "shard0.pt", False),
        (Exited(-9, False), "model.pt", False),
        (Raised("OSError: No space left on device", "", None, False), "model.pt", False),
    ],
)
def test_rank_0s_save_after_a_signal_counts_if_the_other_rank_only_left(end, file, is_whole):
    ranks = Ranks()
    ranks.aligner.fail(1, end)
    ranks.aligner.fail(1, Exited(1, False))
    ranks.save(0, 0, file, after_notice=True)
    ranks.end()
    assert ranks.whole == [{0: 0}] * is_whole


def test_a_rank_that_gave_nothing_before_the_restart_takes_no_checkpoint_with_it():
    ranks = Ranks(2, earlier_savers=(0,))
    ranks.save(0, 0)
    ranks.aligner.fail(1, Exited(-9, False))
    ranks.end()
    assert ranks.whole == [{0: 0}]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("shard", ["shard{}.pt", "state.pt"])
@pytest.mark.parametrize("has_collectives", [False, True])
@pytest.mark.parametrize("best_at", [(0, 0), (0, 1), (1, 0), (2, 1)], ids=str)
def test_what_rank_0_saves_alone_among_shards_is_a_checkpoint_of_its_own(size, shard, has_collectives, best_at):
    """`best_at`: the step, and whether it follows that step's shard."""
    for seed in range(12):
        ranks, chance = Ranks(size), random.Random(seed)
        saves = {rank: [(step, shard.format(rank), step) for step in range(3)] for rank in range(size)}
        saves[0].insert(sum(best_at), ("best", "best.pt", best_at[0]))
        while waiting := [rank for rank in saves if saves[rank]]:
            if has_collectives:  # no rank gets past them without the others
                waiting = [rank for rank in waiting if saves[rank][0][2] == min(saves[one][0][2] for one in waiting)]
            step, file, collectives = saves[rank := chance.choice(waiting)].pop(0)
            ranks.save(rank, step, file, collectives=10 * collectives if has_collectives else None)
        for rank in saves:
            ranks.aligner.finish(rank)
        ranks.end()
        expected = [dict.fromkeys(range(size), step) for step in range(3)]
        expected.insert(sum(best_at), {0: "best"})
        assert ranks.whole == expected, seed


def test_ranks_whose_files_always_differ_in_name_are_held_back_once():
    ranks = Ranks()
    for step in range(2):
        ranks.save(0, step, "model.pt")
        ranks.save(1, step, "optimizer.pt")
        assert len(ranks.whole) == 2 * step
    assert ranks.whole == [{0: 0, 1: 0}, {0: 1, 1: 1}]
