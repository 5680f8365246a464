"""Names the unnamed runs of a Slurm batch job, so that each finds its own checkpoints after a requeue.

A script may start several runs, and Slurm reuses job ids. So the id alone will not do: each run gets a new name, which
is kept under its command, its config and its place among the runs that are alike in both.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import secrets
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainwire._background import Notify
from trainwire._hosts import slurm_allocation as slurm

_ONE_START = ("SLURM_RESTART_COUNT", "SLURM_JOB_START_TIME", "SLURMD_NODENAME", "SLURM_TASK_PID")


def name_in_job(job_id: str, train_loop_config: Mapping[str, Any] | None, notify: Notify) -> str:
    name = f"slurm-{job_id}-{secrets.token_hex(3)}"
    try:
        task = [os.environ["SLURM_STEP_ID"], os.environ.get("SLURM_PROCID")] if slurm.is_task() else []
        record = _claim_record(job_id, _digest([os.getcwd(), sys.argv, _plain(train_loop_config), *task]))
        if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and record.exists():
            return record.read_text(encoding="utf-8").strip() or name
        record.write_text(name, encoding="utf-8")
    except OSError as error:
        notify(f"warning: if the job is requeued, this run resumes only if you give it a name: {error}")
    return name


def _claim_record(job_id: str, kind: str) -> Path:
    """The first of its kind that no other run has taken since the batch script began."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "trainwire" / "slurm" / f"{os.environ.get('SLURM_CLUSTER_NAME', 'cluster')}-{job_id}"
    folder.mkdir(parents=True, exist_ok=True)
    start = _digest([os.environ.get(name) for name in _ONE_START])
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (folder / f"{kind}-{number}.taken-{start}").touch(exist_ok=False)
            break
    return folder / f"{kind}-{number}"


def _plain(config: Mapping[str, Any] | None) -> str:
    """Other objects count by their type, since their text may hold an address."""
    try:
        return json.dumps(config, skipkeys=True, default=lambda value: type(value).__name__)
    except ValueError:  # it contains itself
        return ""


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
