"""How soon `run --check` names the one bad host of six, over SSH, and that it names none among sound ones."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import output_of, print_row
from tests.lab import Lab, defects, networks
from tests.lab.hosts import Host
from tests.lab.ssh import start_sshd
from tests.support import JOBS, events_of

DEFECTS: dict[str, Callable[[Host], None] | None] = {
    "none": None,
    "a link of 200 Mbit/s": lambda host: defects.throttle(host, 200),
    "wrong sums": defects.corrupt,
}


def seconds_to_verdict(defect: Callable[[Host], None] | None, bad: int) -> float:
    with Lab() as lab, tempfile.TemporaryDirectory() as storage:
        hosts = networks.lan(lab, 6)
        if defect:
            defect(hosts[bad])
        options = ["--check", "--hosts", start_sshd(lab), "--name=run", "--storage-path", storage]
        began = time.time()
        output = output_of(hosts[0].start(["trainwire", "run", *options, JOBS / "torch_sum.py"]))
        run = Path(storage, "run")
        assert [event["host"] for event in events_of(run, "host_set_aside")] == ([hosts[bad].name] if defect else [])
        assert ("SUM 15 of 5" if defect else "SUM 21 of 6") in output, output
        return next(event["time"] for event in events_of(run, "notice") if "passed the check" in event["text"]) - began


def main(repeats: int) -> None:
    print("From the command to the check's verdict on six hosts, by defect, s")
    for name, defect in DEFECTS.items():
        print_row(name, [seconds_to_verdict(defect, (5 * turn + 1) % 6) for turn in range(repeats)], "")
