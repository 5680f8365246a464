"""Runs tests/jobs/trainers.py, and reads what became of it."""

import collections
import importlib.util
import json
import os
import random
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.support import JOBS, events_of
from tests.torch.progress.jobs import result_in

PLACES = ("begin", "forward", "averaged", "updated", "logged", "validation", "saved")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


class Ended(NamedTuple):
    output: str
    folder: object

    @property
    def result(self):
        return result_in(self.output)

    @property
    def resumptions(self):
        """But for the first start."""
        return events_of(self.folder / "runs" / "run", "resumed")[1:]

    @property
    def steps(self):
        """Those in which rank 0 has begun a forward pass, and how often."""
        return collections.Counter(map(int, re.findall(r"(?<!  )STEP 0 (\d+)", self.output)))


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def project_in(folder):
    (folder / "project").mkdir(parents=True, exist_ok=True)
    shutil.copy(JOBS / "trainers.py", folder / "project")
    return folder / "project"


def command(folder, flags, settings):
    return [
        "trainwire",
        "run",
        "--name=run",
        f"--storage-path={folder / 'runs'}",
        *flags,
        "trainers.py",
        json.dumps(settings),
    ]


def run_in(folder, words, code=0):
    ended = subprocess.run(
        words, cwd=project_in(folder), env=os.environ | ONE_THREAD, capture_output=True, text=True, timeout=900
    )
    assert ended.returncode == code, (ended.stdout + ended.stderr)[-8000:]
    assert "trainwire: Wrong" not in ended.stderr, ended.stderr[-8000:]
    return Ended(ended.stdout + ended.stderr, folder)


def run(folder, workers, *flags, code=0, **settings):
    restarts = f"--max-restarts={len(settings.get('faults', ()))}"
    return run_in(folder, command(folder, [f"--workers={workers}", restarts, *flags], settings), code)


def under_torchrun(folder, workers, **settings):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={workers}"]
    return run_in(folder, [*launcher, "trainers.py", json.dumps(settings)])


def kill(ranks, place, step, **more):
    return {"ranks": ranks, "at": place, "step": step, **more}


def seeded_faults(seed, count, ranks, apart=5):
    """One rank at a time, about every `apart` steps. Some come at a random moment soon after their place."""
    chance = random.Random(seed)
    faults = [
        kill([chance.randrange(ranks)], chance.choice(PLACES), apart * n + chance.randrange(1, apart))
        for n in range(count)
    ]
    return [fault | {"seconds": chance.uniform(0, 0.03)} if chance.random() < 0.4 else fault for fault in faults]
