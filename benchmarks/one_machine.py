"""Start-up and memory on one machine."""

import contextlib
import functools
import time

import psutil

from benchmarks.cluster import FIRST_STEP, JOB, trainer
from benchmarks.harness import ONE_THREAD, Figures, compare, figures_in, output_of
from tests.lab import Host, Lab, networks
from tests.support import eventually, write

MANY_REPORTS = """
    import resource, sys, time, trainwire.torch

    def train(count):
        started = time.perf_counter()
        for step in range(count):
            trainwire.report({"step": step, "loss": 0.5, "accuracy": 0.9})
        print("REPORT", 1e6 * (time.perf_counter() - started) / count)

    trainwire.torch.TorchTrainer(train, train_loop_config=int(sys.argv[1])).fit()
    print("PEAK", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def launch(host: Host, launcher: str) -> Figures:
    (hold := host.folder / "hold").unlink(missing_ok=True)
    started = host.start(f"exec {launcher} {JOB} {time.time()}", STEPS="3", HOLD=str(hold), **ONE_THREAD)
    eventually(lambda: "FIGURES" in started.output, 300)
    memory = 0
    for process in psutil.Process(started.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            memory += process.memory_full_info().pss
    hold.touch()
    return {FIRST_STEP: figures_in(output_of(started), "FIGURES")[0], "memory of all processes (PSS), MB": memory / 1e6}


def run(repeats: int) -> None:
    with Lab() as lab:
        (host,) = networks.lan(lab, 1)
        for workers in (2, 8):
            launchers = {
                "trainwire run": f"trainwire run --workers {workers}",
                "torchrun": f"torchrun --nproc-per-node {workers}",
            }
            ways = {name: functools.partial(launch, host, launcher) for name, launcher in launchers.items()}
            compare(f"A script on one machine, {workers} workers", ways, repeats)


def local_trainer(repeats: int) -> None:
    with Lab() as lab:
        (host,) = networks.lan(lab, 1)
        host.allow_ray()
        ways = {
            name: lambda package=package: trainer(lab, package)
            for name, package in (("trainwire", "trainwire"), ("Ray Train", "ray.train"))
        }
        compare("A trainer on one machine with nothing running, 2 workers", ways, repeats)


def reports(repeats: int) -> None:
    with Lab() as lab:
        host = lab.host("node1")
        script = write(host.folder / "many.py", MANY_REPORTS)

        def peak(count: int) -> Figures:
            output = output_of(host.start(["python", script, count]))
            return {
                "driver's peak memory, MB": figures_in(output, "PEAK"),
                "report(), µs": figures_in(output, "REPORT"),
            }

        compare("Many reports", {f"{count:,}": functools.partial(peak, count) for count in (10**6, 10**5)}, repeats)
