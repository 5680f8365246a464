"""Real jobs that get stuck, and healthy ones that pause, on two hosts with four ranks."""

import contextlib
import re
import time

import pytest

from tests.lab import networks
from tests.lab.joined import SECRET
from tests.stuck_jobs import HEALTHY, SCRIPT, STUCK, found_in
from tests.support import FLAGS, events_of, eventually
from trainwire._diagnosis import stuck

LAUNCHERS = ("run", "exec")
AT_ONCE = 8


class Job:
    """Several can share a lab."""

    def __init__(self, lab, launcher, case, storage, port=29500):
        self.path = storage / case
        ours = f"--name {case} --storage-path {storage}"
        torchrun = f"{FLAGS} --master-port {port} --nproc-per-node 2 {SCRIPT} {case}"
        command = (
            f"trainwire run {ours} {torchrun}" if launcher == "run" else f"trainwire exec {ours} -- torchrun {torchrun}"
        )
        self.commands = lab.start_each(f"exec {command}", TRAINWIRE_SECRET=SECRET)

    @property
    def output(self):
        return "\n".join(command.output for command in self.commands)

    def entries(self, kind):
        with contextlib.suppress(FileNotFoundError, ValueError):  # the last line may be half written
            return events_of(self.path, kind)
        return []

    def await_verdict(self):
        try:
            return eventually(lambda: self.entries("stuck"), 200)[0]
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.output}") from None


def start_all(lab, launcher, cases, storage):
    networks.lan(lab)
    return {case: Job(lab, launcher, case, storage, 29500 + 20 * index) for index, case in enumerate(cases)}


def batches(cases):
    return [pytest.param(cases[at : at + AT_ONCE], id=cases[at]) for at in range(0, len(cases), AT_ONCE)]


def test_a_mismatch_that_aborts_gloo_is_explained_under_torchrun_and_can_be_replayed(lab, tmp_path):
    networks.lan(lab)
    job = Job(lab, "exec", "other_shape", tmp_path)
    verdict = job.await_verdict()
    assert found_in(verdict) == STUCK["other_shape"]
    assert re.search(r"rank 2 +all_reduce +float32\[40, 16\] +stuck.py:\d+ in other_shape +on node2", verdict["text"])
    assert all(command.wait().code for command in job.commands)
    assert "SIGABRT" in job.output
    assert stuck.render(stuck.analyse(stuck.load(job.path / "stuck.json"))) == verdict["text"]


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("cases", batches([case for case in STUCK if case != "broken_link"]))
def test_on_default_settings_each_stuck_job_is_explained_within_40_seconds(lab, tmp_path, launcher, cases):
    found, late = {}, {}
    for case, job in start_all(lab, launcher, cases, tmp_path).items():
        verdict = job.await_verdict()
        seconds = verdict["time"] - max(map(float, re.findall(r"FAULT at (\d+\.\d{3})", job.output)))
        print(f"{launcher} {case}, after {seconds:.1f} s:\n{verdict['text']}")
        found[case] = found_in(verdict)
        if seconds > 40:
            late[case] = seconds
    assert (found, late) == ({case: STUCK[case] for case in cases}, {})


@pytest.mark.timeout(400)
def test_on_default_settings_a_broken_link_is_explained_and_its_return_noted(lab, tmp_path):
    _, second = networks.lan(lab)
    jobs = [Job(lab, way, "broken_link", tmp_path / way, 29500 + 20 * index) for index, way in enumerate(LAUNCHERS)]
    eventually(lambda: all(job.output.count("FAULT") >= 4 for job in jobs), 120)
    time.sleep(2)
    second.firewall("drop")
    cut_at = time.time()
    for job in jobs:
        verdict = job.await_verdict()
        print(f"after {verdict['time'] - cut_at:.1f} s:\n{verdict['text']}")
        assert (verdict["cause"], verdict["ranks"], verdict["certain"]) == ("broken-link", [2, 3], False)
        assert verdict["place"] == STUCK["broken_link"].place
        assert verdict["time"] - cut_at < 40
    second.sh("nft flush ruleset")
    eventually(lambda: all(job.entries("unstuck") for job in jobs), 120)


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_healthy_but_uneven_job_is_never_called_stuck_for_certain_or_ended(lab, tmp_path, launcher):
    for case, job in start_all(lab, launcher, HEALTHY, tmp_path).items():
        assert [command.wait(300).code for command in job.commands] == [0, 0], job.output
        assert job.output.count("FINISHED") >= 4
        verdicts = job.entries("stuck")
        print(f"{launcher} {case}:", *(verdict["text"] for verdict in verdicts), sep="\n")
        assert not any(verdict["certain"] for verdict in verdicts)
