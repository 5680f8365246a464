"""Times the event log and its readers over a million reports, with each one's peak memory."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

WRITE = """
import pathlib, sys
from tests.view.runs import MadeUpRun
from trainwire._run.view.console import Console
run = MadeUpRun(pathlib.Path(sys.argv[1]), each=4, follower=Console().follow).start()
run.train(range(int(sys.argv[2]) // 8), lambda step: {"loss": 1 / (1 + step), "step": step}).end()
"""


def measure(*arguments: str) -> str:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1000:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reports", type=int, nargs="+", default=[1000, 1_000_000], help="of 8 ranks together")
    for reports in parser.parse_args().reports:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{reports:,} reports")
            print("  append, with the live view's state:", measure("-c", WRITE, folder, str(reports)))
            print("  status:", measure("-m", "trainwire", "status", folder))
            print("  show --html:", measure("-m", "trainwire", "show", folder, "--html", f"{folder}/page.html"))


if __name__ == "__main__":
    main()
