"""Start-up, steps and report() on two hosts, with Ray running under every rival."""

import time

from benchmarks import step_rates
from benchmarks.harness import HERE, ONE_THREAD, Figures, compare, figures_in, output_of
from tests.lab import Lab, networks
from tests.lab.ssh import start_sshd
from tests.support import FLAGS

JOB = HERE / "ddp_job.py"
FIRST_STEP = "launch to first step, s"
RUN = "trainwire run --workers 2 --strategy SPREAD"
TURNS_PER_REPEAT = 5  # a difference of 1% shows only over many


def trainer(lab: Lab, package: str, **env: str) -> Figures:
    output = output_of(
        lab.hosts[0].start(["python", HERE / "ddp_trainer.py", time.time(), package], STEPS="3", **ONE_THREAD, **env)
    )
    reports = {"report(), microseconds": max(figures_in(output, "REPORT"))} if "REPORTS" in env else {}
    return {FIRST_STEP: figures_in(output, "FIGURES")[0], **reports}


def start_up(repeats: int) -> None:
    with Lab() as lab:
        networks.lan(lab)
        lab.start_ray()
        ways = {
            "trainwire": lambda: trainer(lab, "trainwire", REPORTS="20000"),
            "Ray Train": lambda: trainer(lab, "ray.train", REPORTS="2"),  # each takes seconds
        }
        compare("A trainer on two clean hosts", ways, repeats)


def over_ssh(repeats: int) -> None:
    with Lab() as lab:
        networks.lan(lab)
        hosts = start_sshd(lab)
        env = {"STEPS": "3", **ONE_THREAD}

        def ours() -> Figures:
            passed = [f"--env={name}={value}" for name, value in env.items()]
            output = output_of(lab.hosts[0].start(["trainwire", "run", f"--hosts={hosts}", *passed, JOB, time.time()]))
            return {FIRST_STEP: figures_in(output, "FIGURES")[0]}

        def by_hand() -> Figures:
            output = output_of(*lab.start_each(f"torchrun {FLAGS} {JOB} {time.time()}", **env))
            return {FIRST_STEP: figures_in(output, "FIGURES")[0]}

        ours()  # fills the hosts' caches
        compare("A script on two hosts over SSH", {"trainwire": ours, "torchrun, started on each": by_hand}, repeats)


def steps(repeats: int) -> None:
    with Lab() as lab:
        networks.lan(lab)
        lab.start_ray()
        natives = {"torch": f"torchrun {FLAGS}", "tensorflow": f"TF_CONFIG={step_rates.tf_config(lab)} python"}
        for framework, native in natives.items():
            job = f"{step_rates.JOB} {framework} 512 3 40"
            ways = {"native": (lab, f"{native} {job}"), "trainwire": (lab, f"{RUN} {job}")}
            step_rates.compare(f"{framework} on two clean hosts", ways, TURNS_PER_REPEAT * repeats)


def slow_and_fast(repeats: int) -> None:
    with Lab() as lab:
        networks.lan(lab, mbit=200)
        networks.second_network(lab, mbit=5000)
        lab.start_ray()
        job = f"{step_rates.JOB} torch 512 3 40"
        ways = {
            "torchrun, pinned by hand": (lab, f"GLOO_SOCKET_IFNAME=data0 torchrun {FLAGS} {job}"),
            "trainwire": (lab, f"{RUN} {job}"),
        }
        step_rates.compare("Names lead to 200 Mbit/s, and 5 Gbit/s lies beside it", ways, TURNS_PER_REPEAT * repeats)
