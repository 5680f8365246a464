"""From the death of a host to the next step on a spare, with each kind of host."""

import functools
import re
import time
from collections.abc import Callable, Sequence

from benchmarks.harness import Figures, compare
from tests.hosts.test_faults import in_a_slurm_job, on_ray, over_ssh
from tests.lab import Lab, networks
from tests.lab.hosts import Host
from tests.lab.joined import joined
from tests.support import eventually, write

PROVIDERS = {"ssh": over_ssh, "joined": joined, "slurm": in_a_slurm_job, "ray": on_ray}
SETTLE_S = 6  # a spare has as long as it likes in a real run
SCRIPT = """
    import socket, time, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    while True:
        model(torch.ones(8)).sum().backward()
        if dist.get_rank() == 1:
            print("STEP on", socket.gethostname(), "at", time.time(), flush=True)
        time.sleep(0.05)
"""


def replace_hosts(provider: Callable) -> Figures:
    with Lab() as lab:
        hosts = {host.name: host for host in networks.lan(lab, 4)}
        script = write(lab.hosts[0].folder / "train.py", SCRIPT)
        job = provider(lab)(["--workers=2", "--max-restarts=2", "--storage-path=/mnt/runs", script])

        def first_step() -> tuple[str, float] | None:
            assert job.process.poll() is None, job.output[-3000:]
            steps = re.findall(r"STEP on (\S+) at ([\d.]+)\n", job.output)
            return next(((host, float(at)) for host, at in steps if host in hosts), None)

        def gap_after(fault: Callable[[Host], None]) -> float:
            victim, _ = eventually(first_step)
            time.sleep(SETTLE_S)
            began = time.time()
            fault(hosts.pop(victim))
            return eventually(first_step)[1] - began

        return {
            "a host crashes, and its connections close: fault to next step, s": gap_after(Host.crash),
            "a host vanishes: fault to next step, s": gap_after(Host.power_off),
        }


def main(repeats: int, providers: Sequence[str] = tuple(PROVIDERS)) -> None:
    for name in providers:
        compare(
            f"A spare takes over: {name}", {"trainwire": functools.partial(replace_hosts, PROVIDERS[name])}, repeats
        )
