"""The detector's decisions, on a made-up clock."""

from trainwire import FailureConfig
from trainwire._agent.protocol.events import Exited, Frame, Heartbeat, Recorded, Returned
from trainwire._agent.protocol.records import Records
from trainwire._supervisor.health.hangs import Controls, HangDetector


def at(line, function="train"):
    return (Frame("train.py", line, function, True),)


class Job:
    """Two ranks on two hosts, whose links work."""

    def __init__(self, ends_on_proof=True, **config):
        self.entries, self.faults, self.now = [], [], 0
        controls = Controls(
            note=lambda kind, **fields: self.entries.append({"kind": kind, "time": self.now, **fields}),
            save=lambda name, data: None,
            examine=lambda ranks, then: then({}),
            check_links=lambda: self.detector.hear_links(""),
            fail=self.faults.append,
        )
        self.detector = HangDetector(
            ["a", "b"], FailureConfig(**config), controls, output_is_progress=False, ends_on_proof=ends_on_proof
        )
        self._collectives = 0

    def stand(self, seconds, *ranks, **conditions):
        """Each of `ranks` is the fields of its heartbeats, or None for one that sends none."""
        for still_s in range(seconds):
            self.detector.now = self.now = self.now + 1
            for rank, fields in enumerate(ranks):
                if fields is not None:
                    blocked_s = still_s if "waits_in" in fields else 0
                    beat = Heartbeat(collectives=self._collectives, still_s=still_s, blocked_s=blocked_s, **fields)
                    self.detector.hear(rank, beat)
            if not self.faults:
                self.detector.tick(self.now, **conditions)
        return self

    def step(self):
        self._collectives += 1
        return self.stand(1, WORKS, WORKS)

    def said(self):
        return [
            (entry["time"], entry.get("cause", entry["kind"])) for entry in self.entries if entry["kind"] != "stacks"
        ]


WORKS = {"frames": at(5)}
WAITS = {"frames": at(9), "waits_in": "barrier"}


def test_a_pause_is_mentioned_again_only_when_it_lasts_three_times_as_long():
    job = Job().step().stand(40, WORKS, WAITS).step().stand(40, WORKS, WAITS).step().stand(100, WORKS, WAITS)
    assert job.said() == [(32, "never-arrived"), (42, "unstuck"), (176, "never-arrived")]
    assert not job.faults


def test_a_job_is_ended_on_proof_unless_it_is_only_watched_or_has_another_thread():
    def faults(job, records=None):
        job.step().detector.hear(0, Returned(None))
        if records:
            job.detector.hear(1, Recorded(records))
        return [(fault.rank, fault.host) for fault in job.stand(100, None, WAITS).faults]

    assert faults(Job()) == [(0, "a")]
    assert faults(Job(ends_on_proof=False)) == []
    assert faults(Job(), Records("still", has_other_threads=True)) == []


def test_an_outage_is_explained_but_does_not_count_towards_the_users_limit():
    job = Job(hang_timeout_s=40).step().stand(60, WAITS, None, is_in_outage=True)
    assert [cause for _, cause in job.said()] == ["broken-link"]
    assert not job.stand(39, WAITS, WORKS).faults
    assert job.stand(2, WAITS, WORKS).faults


def test_after_a_crash_the_rank_that_died_is_named_and_not_those_that_the_launcher_ended():
    def blamed(*exits):
        job = Job().step()
        for rank, code in exits:
            job.detector.hear(rank, Exited(code, False))
        job.detector.explain_crash()
        return [(entry["cause"], entry["ranks"], entry["place"]) for entry in job.entries]

    assert blamed((1, -9), (0, -9)) == [("dead", [1], "train.py:5")]
    assert blamed((0, -15), (1, -15)) == []
