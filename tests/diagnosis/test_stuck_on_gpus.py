from tests.diagnosis.gpus import Gpu, snapshot_of
from trainwire._diagnosis.stuck import analyse, render


def verdict_on(gpus):
    return analyse(snapshot_of(gpus))


def test_a_mismatch_is_found_behind_the_calls_that_were_queued_after_it():
    gpus = [Gpu(rank, 4, tp=range(4)) for rank in range(4)]
    for gpu in gpus:
        for _ in range(411):
            gpu.call("all_reduce", group="tp")
        if gpu.rank == 3:
            gpu.call("all_gather", [1], line=17, group="tp", is_done=False)
        for _ in range(100):
            gpu.call("all_reduce", [4096, 512], line=88, group="tp", is_done=False)
    assert render(verdict_on(gpus)).splitlines()[:4] == [
        'Stuck for 30 s: ranks disagree about collective 412 of group "tp".',
        "  ranks 0-2   all_reduce   bfloat16[4096, 512]   train.py:88 in step",
        "  rank 3      all_gather   bfloat16[1]           train.py:17 in step   on gpu1",
        "Cause    Rank 3 took a branch that the others did not, or skipped a collective. The network is fine.",
    ]


def test_groups_called_in_two_orders_deadlock_though_every_rank_has_queued_both_calls():
    gpus = [Gpu(rank, 3, tp=range(3), dp=range(3)) for rank in range(3)]
    for gpu in gpus:
        for group, line in [("tp", 1), ("dp", 2)][:: -1 if gpu.rank == 1 else 1]:
            gpu.call("all_reduce", line=line, group=group, is_done=False)
    verdict = verdict_on(gpus)
    assert (verdict.cause, verdict.ranks, verdict.place) == ("group-deadlock", (1,), "train.py:2")


def test_a_batch_of_transfers_that_has_ended_is_not_taken_for_one_that_waits():
    gpus = [Gpu(rank, 4, pp=[1, 3]) if rank % 2 else Gpu(rank, 4) for rank in range(4)]
    for own, gpu in enumerate(gpus[1::2]):
        gpu.call(f"recv {own}<-{1 - own}", group="pp", is_done=False)
        gpu.call("coalesced", group="pp", is_part=True)
        gpu.call(f"send {own}->{1 - own}", line=7, group="pp", is_done=False)
    verdict = verdict_on(gpus)
    assert (verdict.cause, verdict.ranks, verdict.place) == ("send-receive-deadlock", (1, 3), "train.py:7")
    assert "send to rank 3" in render(verdict)


def test_a_rank_that_has_queued_nothing_is_named_and_nothing_is_certain():
    gpus = [Gpu(rank, 3).call("all_reduce") for rank in range(3)]
    for gpu in gpus[1:]:
        gpu.call("all_reduce_barrier", is_done=False)
    verdict = verdict_on(gpus)
    assert (verdict.cause, verdict.ranks, verdict.place, verdict.is_certain) == (
        "never-arrived",
        (0,),
        "train.py:99",
        False,
    )


def test_calls_that_agree_blame_no_rank():
    verdict = verdict_on([Gpu(rank, 16).call("all_to_all", [rank + 1], is_done=False) for rank in range(16)])
    assert (verdict.cause, verdict.ranks, verdict.is_certain) == ("broken-link", (), False)


def test_a_group_that_other_ranks_do_not_know_may_reach_outside_the_job():
    gpus = [Gpu(0, 2, server=[0, 1]).call("broadcast", group="server", is_done=False), Gpu(1, 2)]
    gpus[1].call("all_reduce", is_done=False)
    assert not verdict_on(gpus).is_certain
