"""What `trainwire exec` adds to a command's start, and to a DDP step, on two clean hosts."""

import argparse
import re
import statistics
import time
from pathlib import Path

from tests.lab import Lab, networks
from tests.support import FLAGS

JOB = Path(__file__).with_name("ddp_job.py")


def timed(lab: Lab, command: str) -> tuple[float, str]:
    started = time.time()
    results = [
        process.process.wait() == 0 and process.output for process in lab.start_each(command, OMP_NUM_THREADS="1")
    ]
    assert False not in results, command
    return time.time() - started, results[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    torchrun = f"torchrun {FLAGS} {JOB} $(date +%s.%N)"
    samples: dict[str, dict[str, list[float]]] = {}

    def note(measure: str, way: str, figure: float) -> None:
        samples.setdefault(measure, {}).setdefault(way, []).append(figure)

    with Lab() as lab:
        networks.lan(lab)
        for way in ("exec", "plain") * parser.parse_args().repeats:
            prefix = f"trainwire exec {FLAGS} -- " if way == "exec" else ""
            note("an empty Python program, s", way, timed(lab, f"{prefix}python -c pass")[0])
            first_step, rate = re.findall(r"FIGURES (\S+) (\S+)", timed(lab, prefix + torchrun)[1])[0]
            note("torchrun, launch to first step, s", way, float(first_step))
            note("torchrun, steps per second", way, float(rate))
    for measure, ways in samples.items():
        figures = [
            f"{way} {statistics.median(runs):.2f} ({min(runs):.2f}-{max(runs):.2f})" for way, runs in ways.items()
        ]
        print(f"{measure}: {', '.join(figures)}")


if __name__ == "__main__":
    main()
