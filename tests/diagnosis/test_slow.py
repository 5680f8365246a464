"""The verdict on a job's speed, from made-up samples on a made-up clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainwire._agent.protocol.events import Heartbeat, Sharding, TimeUse, Usage
from trainwire._diagnosis.speed import judge_speed
from trainwire._diagnosis.time_split import Observed
from trainwire._net.timing import TimedLink
from trainwire._supervisor.health.speed import SpeedWatch

HOSTS = ["a", "a", "b", "b"]
LINK = TimedLink("a", "b", "eth0", 940.0)


def second(host="a", compute=0.0, data=0.0, checkpoint=0.0, queued=0.0, **more):
    """One second of a rank with four CPUs to share with one other. What is left of the second, it waits."""
    asleep = {"data": data, "checkpoint": checkpoint, "wait": 1 - compute - data - checkpoint}
    fields = {
        "steps": 5,
        "awake": {"compute": round(100 * compute)},
        "asleep": {name: round(100 * share) for name, share in asleep.items()},
        "lines": {"data load.py:7": round(100 * data), "compute train.py:30": round(100 * compute)},
        "running_s": compute - queued,
        "queued_s": queued,
        "cpu_s": compute - queued,
        "cpus": "f",
        "machine": host,
    }
    return TimeUse(1.0, **fields | more)


def job(usual, last=None):
    return [second(host, **(last if last and rank == 3 else usual)) for rank, host in enumerate(HOSTS)]


def verdict_on(uses, mbit_in_use=10.0):
    return judge_speed(Observed(HOSTS, uses, LINK._replace(mbit_in_use=mbit_in_use)))


def test_a_full_link_is_named_with_its_speed_and_what_one_host_would_do():
    verdict = verdict_on(job({"compute": 0.24, "data": 0.05}), mbit_in_use=660)
    assert verdict.text().startswith(
        "A step takes 200 ms: 71% waiting for the network (eth0, 940 Mbit/s, full), 24% computing, 5% waiting for data."
    )
    assert verdict.cause.kind == "link"
    assert "One host alone would be 1.3 times as fast as these two." in verdict.text()


@pytest.mark.parametrize(
    ("setting", "advice"),
    [("", "--compress powersgd would make it about 2.2 times"), (None, "Larger batches"), ("--sync-every 9", "Larger")],
)
def test_a_full_link_gets_the_setting_that_fits_if_the_job_has_ddp_and_none_yet(setting, advice):
    assert advice in verdict_on(job({"compute": 0.29, "ddp_setting": setting}), mbit_in_use=660).text()


@pytest.mark.parametrize(
    ("uses", "kind", "ranks", "words"),
    [
        (job({"compute": 0.95}), "fine", (), "these two are 1.9 times as fast"),
        (job({"compute": 0.3, "all_reduces": 40, "ddp_setting": ""}), "accumulation", (), "averaged 8 times"),
        (job({"compute": 0.7, "collecting_s": 0.4}), "garbage", (), "gc.freeze()"),
        (job({"compute": 0.3, "asleep": {"sleep": 70}}), "sleep", (), "The job sleeps 70% of the time"),
        (job({"compute": 0.3}), "network", (), "eth0 carries 10 Mbit/s of 940 Mbit/s"),
        (job({"compute": 0.3}, {"compute": 0.3, "data": 0.65}), "data", (3,), "Rank 3 on b is steadily slower"),
        (
            job({"compute": 0.3, "data": 0.65}),
            "data",
            (),
            "the job waits for data 65% of the time, mostly at load.py:7",
        ),
        (job({"compute": 0.3}, {"compute": 0.95}), "compute", (3,), "computes 95% of the time, mostly at train.py:30"),
        (job({"compute": 0.3}, {"compute": 0.95, "queued": 0.65}), "compute", (3,), "waits for a CPU 65% of the time"),
        (job({"compute": 0.95, "queued": 0.6}), "compute", (), "The CPUs are oversubscribed: rank 0 on a waits"),
        (job({"compute": 0.9, "queued": 0.6, "busy_threads": 8, "cpu_s": 2.0}), "threads", (), "OMP_NUM_THREADS=2"),
        (job({"compute": 0.3}, {"compute": 0.3, "checkpoint": 0.65}), "checkpoints", (), "rank 3 on b spends 65%"),
    ],
)
def test_each_cause_is_told_from_the_others(uses, kind, ranks, words):
    verdict = verdict_on(uses)
    assert (verdict.cause.kind, verdict.cause.ranks) == (kind, ranks)
    assert words in verdict.text()


def test_a_whole_slow_host_is_named_though_it_is_half_of_the_job():
    uses = [second(host, compute=0.3 if host == "a" else 0.95) for host in HOSTS]
    assert "Ranks 2-3 on b are steadily slower" in verdict_on(uses).text()


def test_a_rank_that_nobody_waits_for_is_named_by_its_fewer_steps():
    verdict = verdict_on(job({"compute": 1.0, "steps": 20}, {"compute": 1.0, "steps": 8}))
    assert "Rank 3 on b is steadily slower than the rest: it makes 40% as many steps" in verdict.text()


def test_containers_on_one_machine_are_not_each_others_busy_neighbours():
    uses = [second("one machine", compute=0.7, queued=0.3, cpus="3") for _ in HOSTS]
    cause = verdict_on(uses).cause
    assert "4 workers share 2 CPUs" in cause.text
    assert not cause.is_avoidable


def test_on_gpus_the_waits_are_inferred_and_the_text_says_so():
    spinning = {"compute": 1.0, "on_gpu": True}
    assert verdict_on(job(spinning), mbit_in_use=700).cause.kind == "link"
    verdict = verdict_on(job(spinning, {"compute": 0.4, "data": 0.6, "on_gpu": True}))
    assert (verdict.cause.ranks, verdict.splits[0].peers) == ((3,), pytest.approx(0.6))
    assert "inferred" in verdict.text()


COUNTS = st.dictionaries(st.sampled_from(["compute", "data", "checkpoint", "wait"]), st.integers(1, 9))
SHARES = st.floats(0, 1)
USES = st.builds(
    TimeUse, st.floats(0.5, 2), st.integers(0, 50), COUNTS, COUNTS, running_s=SHARES, queued_s=SHARES, cpu_s=SHARES,
    busy_threads=st.integers(1, 9), cpus=st.sampled_from(["0", "1", "f"]), on_gpu=st.booleans(),
)  # fmt: skip


@given(st.lists(USES, min_size=4, max_size=4), st.none() | st.floats(0, 2000))
def test_whatever_was_sampled_the_shares_add_up(uses, mbit_in_use):
    verdict = verdict_on(uses, mbit_in_use)
    for split in verdict.splits:
        assert sum(split) == pytest.approx(1)
        assert min(split) > -1e-9
    assert verdict.fields()["text"]


class Watched:
    def __init__(self):
        self.notes, self.now = [], 0.0
        self.watch = SpeedWatch(HOSTS, lambda kind, **fields: self.notes.append((kind, fields)), set())
        self.watch.link = LINK

    def run(self, seconds, uses, mbit=10):
        for _ in range(seconds):
            self.now += 1
            self.watch.hear_usage("a", Usage(1, 4, 1, 2, {"eth0": (mbit * 1e6 / 8, 0)}), self.now)
            for rank, use in enumerate(uses):
                self.watch.hear_heartbeat(rank, Heartbeat(time_use=use), self.now)
        return self

    def said(self):
        return [(kind, fields["cause"]) for kind, fields in self.notes if kind != "steps"]


HEALTHY = job({"compute": 0.95})


def test_a_steady_loss_is_said_once_within_half_a_minute_and_the_log_thins_out():
    watched = Watched().run(25, job({"compute": 0.2}), mbit=750)
    assert watched.said() == [("slow", "link")]
    assert watched.run(7200, job({"compute": 0.2}), mbit=750).said() == [("slow", "link")]
    assert len(watched.notes) < 150


@pytest.mark.parametrize("pause", [{"compute": 1.0}, {"checkpoint": 1.0}, {"data": 1.0}])
def test_one_long_pause_on_one_rank_is_not_called_slow(pause):
    watched = Watched().run(15, HEALTHY).run(300, job({"steps": 0}, pause | {"steps": 0})).run(200, HEALTHY)
    assert watched.said() == []
    assert watched.notes[-1][1]["cause"] == "fine"


def test_checkpoints_that_keep_blocking_are_named_though_they_are_far_apart():
    watched = Watched()
    for _ in range(3):
        watched.run(30, HEALTHY).run(40, job({"steps": 0}, {"checkpoint": 1.0, "steps": 0}))
    assert watched.said() == [("slow", "checkpoints")]


def test_start_up_does_not_count_and_a_short_job_still_has_a_last_verdict():
    watched = Watched().run(60, job({"data": 1.0, "steps": 0})).run(6, HEALTHY)
    watched.watch.finish(watched.now)
    assert [(kind, fields["cause"], fields["step_s"]) for kind, fields in watched.notes] == [("steps", "fine", 0.2)]


def on_gpu(forward=0.2, idle=0.05, data=0.0):
    parts = {"forward": forward, "backward": 0.9 - forward - idle, "update": 0.1, "idle": idle}
    return {"compute": 1 - data, "data": data, "on_gpu": True, "gpu_s": parts}


def test_one_slow_gpu_is_found_with_the_reason_that_its_driver_gives():
    uses = job(on_gpu(), on_gpu(forward=0.3))
    verdict = judge_speed(Observed(HOSTS, uses, throttled={"b": ["GPU 1 (too hot)"]}))
    assert (verdict.cause.kind, verdict.cause.ranks) == ("gpu", (3,))
    for words in (
        "60 ms for a step's forward passes, and others 40 ms",
        "GPU 1 (too hot)",
        "idle between passes for 5%",
    ):
        assert words in verdict.text()


@pytest.mark.parametrize(
    ("uses", "kind"),
    [
        (job(on_gpu(data=0.6)), "fine"),  # the GPU works meanwhile
        (job(on_gpu(data=0.6, idle=0.5)), "data"),
        (job(on_gpu(), on_gpu(forward=0.22)), "fine"),
        (job(on_gpu(forward=0.5), on_gpu(idle=0.35, data=0.35)), "data"),  # the others wait in their forward pass
    ],
)
def test_on_gpus_loading_counts_only_as_far_as_the_gpu_is_idle(uses, kind):
    assert verdict_on(uses).cause.kind == kind


@pytest.mark.parametrize(
    ("stack", "capacity", "mbit_in_use", "words"),
    [
        ("fsdp2", 80, 846, "about 2.5 times as fast, and fits: each worker would need 4.00 GiB more"),
        ("fsdp2", 12, 846, "does not fit: each worker would need 4.00 GiB more, and has 0.7 GiB to spare"),
        ("accelerate", 80, 846, "parallelism_config_dp_replicate_size to 2"),
        ("deepspeed", 80, 846, "zero_hpz_partition_size to 2"),
        ("fsdp2", 80, 50, "no link is known to be full"),
    ],
)
def test_sharding_across_a_full_link_gets_the_better_layout_in_the_jobs_own_words(stack, capacity, mbit_in_use, words):
    sharding = Sharding(stack, 2 << 30, 2 << 30, 5 << 30, capacity << 30, gradient_bytes=7_050_000)
    assert words in verdict_on(job({"compute": 0.1, "sharding": sharding}), mbit_in_use).text()
