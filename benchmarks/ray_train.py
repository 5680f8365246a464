"""Runs one DDP job through trainwire and through Ray Train, in turns, on hosts with a slow and a fast network."""

import argparse
import re
import statistics
import time
from pathlib import Path

from tests.lab import Lab, networks

JOB = Path(__file__).with_name("ddp_job.py")
PACKAGES = ("trainwire", "ray.train")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    samples: dict[str, list[list[float]]] = {package: [] for package in PACKAGES}
    with Lab() as lab:
        networks.lan(lab, mbit=200)
        networks.second_network(lab, mbit=5000)
        lab.start_ray()
        for package in PACKAGES * parser.parse_args().repeats:
            output = lab.hosts[0].sh(["python", JOB, time.time(), package])
            samples[package].append([float(figure) for figure in re.findall(r"FIGURES (\S+) (\S+)", output)[0]])
    for index, measure in enumerate(("launch to first step, s", "steps per second")):
        ours, theirs = ([sample[index] for sample in samples[package]] for package in PACKAGES)
        figures = [f"{statistics.median(runs):.1f} ({min(runs):.1f}-{max(runs):.1f})" for runs in (ours, theirs)]
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(f"{measure}: trainwire {figures[0]}, Ray Train {figures[1]}, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
