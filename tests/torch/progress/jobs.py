"""Runs tests/jobs/progress.py, and reads what became of it."""

import json
import os
import random
import re
import subprocess

from tests.jobs.progress import DATA
from tests.support import JOBS, events_of, require

PLAIN_SUMS = {"TRAINWIRE_FAST_DDP": "0"}  # so that it does not matter which ranks share a host
PLACES = ("start", "load", "forward", "backward", "update", "updated", "logged", "validation")


def words(storage, *flags, **settings):
    require(DATA.exists(), "needs dataset-fashion-mnist")
    script = [str(JOBS / "progress.py"), json.dumps(settings)]
    return ["--name=run", f"--storage-path={storage}", "--max-restarts=-1", *flags, *script]


def result_in(output):
    found = re.search(r"RESULT (.*)", output)
    assert found, output[-6000:]
    return json.loads(found[1])


def run_here(storage, workers, env=PLAIN_SUMS, **settings):
    command = ["trainwire", "run", *words(storage, f"--workers={workers}", **settings)]
    ended = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=1500)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return result_in(ended.stdout)


def run_on(lab, driver, arguments):
    """Ends the hosts that ask for it: silently, or with their connections closed."""
    started = driver.start(["trainwire", "run", *arguments], **PLAIN_SUMS)
    alive = {host.name: host for host in lab.hosts}
    while started.process.poll() is None:
        for how, name in re.findall(r"HOST (power_off|crash) (\w+)\n", started.output):
            if name in alive:
                getattr(alive.pop(name), how)()
        try:
            started.process.wait(0.05)
        except subprocess.TimeoutExpired:
            continue
    return result_in(started.wait().output)


def resumptions(run_path):
    """But for the first start."""
    return events_of(run_path, "resumed")[1:]


def seeded_faults(seed, count, ranks, hosts=()):
    """`hosts` says how each of the hosts dies that do. Faults at the start are faults during a recovery."""
    chance, faults = random.Random(seed), []
    for number in range(count):
        victims = chance.sample(range(ranks), chance.choice([1, 1, 1, 2]))
        place = chance.choice([*PLACES, "any", "any", "any"])
        fault = {"ranks": victims, "at": place, "after": chance.randint(1, 4)}
        if place == "start" and (number == 0 or faults[-1]["at"] == "start"):  # or the restarts would back off
            fault["at"] = "any"
        if fault["at"] == "start":
            fault |= {"after": 0, "seconds": chance.uniform(0, 0.05)}
        elif fault["at"] == "any":
            fault["seconds"] = chance.uniform(0, 0.03)
        faults.append(fault)
    later = [fault for fault in faults[1:] if fault["at"] != "start"]
    for fault, how in zip(chance.sample(later, len(hosts)), hosts, strict=True):
        fault |= {"ranks": fault["ranks"][:1], "host": how}
    return faults
