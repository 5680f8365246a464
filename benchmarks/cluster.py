"""Start-up, steps and report() on two hosts, with Ray running under every rival."""

import json
import time

from benchmarks.harness import HERE, ONE_THREAD, Figures, compare, figures_in, output_of
from tests.lab import Lab, networks
from tests.support import FLAGS

JOB = HERE / "ddp_job.py"
FIRST_STEP, RATE, REPORT = "launch to first step, s", "steps per second", "report(), microseconds"


def measures_in(output: str) -> Figures:
    first_step, rate = figures_in(output, "FIGURES")
    return {FIRST_STEP: first_step, RATE: rate} | (
        {REPORT: max(figures_in(output, "REPORT"))} if "REPORT" in output else {}
    )


def trainer(lab: Lab, package: str, **env: str) -> Figures:
    return measures_in(output_of(lab.hosts[0].start(["python", JOB, time.time(), package], **ONE_THREAD, **env)))


def torchrun(lab: Lab, **env: str) -> Figures:
    return measures_in(output_of(*lab.start_each(f"torchrun {FLAGS} {JOB} {time.time()}", **ONE_THREAD, **env)))


def clean(repeats: int) -> None:
    with Lab() as lab:
        networks.lan(lab)
        lab.start_ray()
        ways = {
            "trainwire": lambda: trainer(lab, "trainwire", REPORTS="20000"),
            "torchrun": lambda: torchrun(lab),
            "Ray Train": lambda: trainer(lab, "ray.train", REPORTS="3"),  # each takes seconds
        }
        compare("PyTorch on two clean hosts", ways, repeats)


def tensorflow(repeats: int) -> None:
    job = HERE / "tensorflow_job.py"
    with Lab() as lab:
        hosts = networks.lan(lab)
        lab.start_ray()

        def plain() -> str:
            cluster = {"worker": [f"{host.address}:2222" for host in hosts]}
            configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in (0, 1)]
            return output_of(
                *(h.start(["python", job], TF_CONFIG=c, **ONE_THREAD) for h, c in zip(hosts, configs, strict=True))
            )

        def ours() -> str:
            return output_of(hosts[0].start(["python", job, "trainwire"], **ONE_THREAD))

        ways = {"trainwire": ours, "TF_CONFIG by hand": plain}
        rates = {name: lambda run=run: {RATE: min(figures_in(run(), "RATE"))} for name, run in ways.items()}
        compare("TensorFlow on two clean hosts", rates, repeats)


def slow_and_fast(repeats: int) -> None:
    with Lab() as lab:
        networks.lan(lab, mbit=200)
        networks.second_network(lab, mbit=5000)
        lab.start_ray()
        ways = {
            "trainwire": lambda: trainer(lab, "trainwire"),
            "torchrun, pinned by hand": lambda: torchrun(lab, GLOO_SOCKET_IFNAME="data0"),
            "torchrun, as it comes": lambda: torchrun(lab, STEPS="15"),
        }
        compare("Names lead to 200 Mbit/s, and 5 Gbit/s lies beside it", ways, repeats)
