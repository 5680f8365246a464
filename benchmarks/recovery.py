"""From a fault to the next step, and the speed of a checkpoint between hosts."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.harness import HERE, ONE_THREAD, Figures, compare, figures_in, output_of
from tests.lab import Lab, networks
from tests.lab.faults import Site
from tests.support import eventually, write

GAP = "fault to next step, s"
LINK_MBIT = 5000
BIG_CHECKPOINT = """
    import os, tempfile, time, trainwire

    def train():
        with tempfile.TemporaryDirectory() as folder:
            has_files = trainwire.get_context().get_world_rank() == 1
            with open(f"{folder}/weights", "wb") as file:
                file.writelines([os.urandom(1_000_000)] * 2000 * has_files)
            trainwire.collective.barrier()
            if has_files:  # a virtual machine hands out untouched memory, and so a tmpfs, at only 300 MB/s
                with tempfile.TemporaryFile() as spare:
                    os.posix_fallocate(spare.fileno(), 0, 2_200_000_000)
            trainwire.collective.barrier()
            print("READY", flush=True)
            time.sleep(0.4)
            started = time.time()
            trainwire.report({}, trainwire.Checkpoint(folder) if has_files else None)
            if has_files:
                print("MBIT", 16_000 / (time.time() - started))

    scaling = trainwire.ScalingConfig(num_workers=2, placement_strategy="SPREAD")
    run = trainwire.RunConfig("big", "/mnt/runs")
    trainwire.torch.TorchTrainer(train, scaling_config=scaling, run_config=run).fit()
"""


def worker_death(repeats: int) -> None:
    """One run of each rival suffers all its deaths, since Ray Train takes half a minute to start. They take turns."""
    job = HERE / "dying_job.py"
    commands = {
        "trainwire": f"python {job} trainwire",
        "Ray Train": f"python {job} ray.train",
        # Its best case: one agent sees the death at once. Without the variable, Gloo meets the last attempt's keys.
        "torchrun, on one host": "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 "
        f"torchrun --standalone --nproc-per-node 2 --max-restarts 99 {job}",
    }
    with Lab() as lab, tempfile.TemporaryDirectory() as shared:
        networks.lan(lab)
        lab.start_ray(cpus=2)  # room for both trainers
        folders = {name: Path(shared, str(number)) for number, name in enumerate(commands)}
        jobs = {}

        def await_sleep(name: str) -> None:
            eventually(lambda: (folders[name] / "ready").exists() or jobs[name].process.poll() is not None, 300)
            assert jobs[name].process.poll() is None, jobs[name].output
            (folders[name] / "ready").unlink()

        def gap(name: str) -> Figures:
            (folders[name] / "die").touch()
            await_sleep(name)
            return {GAP: figures_in((folders[name] / "gaps").read_text(), "GAP")[-1]}

        for name, command in commands.items():
            folders[name].mkdir()
            jobs[name] = lab.hosts[0].start(f"cd {folders[name]}; {command}", **ONE_THREAD)
            await_sleep(name)
        compare("A worker is killed", {name: functools.partial(gap, name) for name in commands}, repeats)
        for folder in folders.values():
            (folder / "end").touch()
        output_of(*jobs.values())


def host_and_link(repeats: int) -> None:
    with Lab() as lab:
        site = Site(lab, workers=2)
        site.start()
        site.await_new_workers([])

        def gap_after(fault: Callable[[], object]) -> float:
            site.await_checkpoint()
            before, began = site.steps(), time.time()
            fault()
            return site.await_new_workers(before)[4] - began

        def both() -> Figures:
            site.add_host()
            lost = gap_after(lambda: site.power_off(1))
            host = site.seat(1)[0]
            cut = gap_after(lambda: host.sh("ip link set data0 down"))
            host.sh("ip link set data0 up")
            return {f"a host vanishes: {GAP} on a spare": lost, f"data0 is cut: {GAP} on eth0": cut}

        compare("Faults that no peer announces", {"trainwire": both}, repeats)


def checkpoint(repeats: int) -> None:
    with Lab() as lab:
        head, _ = networks.lan(lab, mbit=200)
        networks.second_network(lab, mbit=LINK_MBIT)
        lab.start_ray()
        script = write(head.folder / "big.py", BIG_CHECKPOINT)

        def memory() -> float:
            """Not PSS, which takes too long to read. The files themselves lie in a tmpfs, and are not counted."""
            total = 0
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    total += process.memory_info().rss
            return total / 1e6

        def send() -> Figures:
            head.sh("rm -rf /mnt/runs")
            driver = head.start(["python", script])
            eventually(lambda: "READY" in driver.output)
            before = peak = memory()
            while "MBIT" not in driver.output and driver.process.poll() is None:
                peak = max(peak, memory())
                time.sleep(0.3)
            (mbit,) = figures_in(output_of(driver), "MBIT")
            return {
                "Mbit/s": mbit,
                "share of the link's rate": mbit / LINK_MBIT,
                "extra memory, MB": peak - before,
            }

        compare("A 2 GB checkpoint goes to the driver's host", {"trainwire": send}, repeats)
