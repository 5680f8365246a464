"""Decides which source describes the job, and which framework it uses."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trainwire._launchers.accelerate import from_accelerate
from trainwire._launchers.job import LaunchedJob
from trainwire._launchers.schedulers import Flags, from_flags, from_open_mpi, from_rank_variables, from_slurm
from trainwire._launchers.tf_config import from_tf_config
from trainwire._launchers.torchrun import from_torchrun

_SCRIPT_LIMIT = 1 << 20


def discover(flags: Flags, command: Sequence[str], environ: Mapping[str, str]) -> LaunchedJob | None:
    """Raises ValueError, with the cause, for a description that is broken."""

    def from_scheduler() -> LaunchedJob | None:
        # The innermost launcher first: torchrun may run under mpirun, and mpirun inside a Slurm job.
        return from_rank_variables(flags, environ) or from_open_mpi(flags, environ) or from_slurm(flags, environ)

    flagged = from_flags(flags, environ)
    job = (
        from_torchrun(command, environ, flagged, from_scheduler)
        or from_accelerate(command, environ, flagged, from_scheduler)
        or flagged
        or from_tf_config(environ)
        or from_scheduler()
    )
    if job and not job.command and any(imported_framework(Path(word)) == "tensorflow" for word in command):
        return replace(job, is_tensorflow=True)
    return job


def imported_framework(script: Path) -> str | None:
    """By the script's own import lines; None if they show neither framework. PyTorch wins a tie."""
    if script.suffix != ".py":
        return None
    try:
        with script.open("rb") as file:
            source = file.read(_SCRIPT_LIMIT)
    except OSError:
        return None
    imported = set(
        re.findall(
            rb"(?:^|;)[ \t]*(?:from|import)[ \t]+(?:\w+[ \t]*,[ \t]*)*?(torch|tensorflow|tf_keras)\b",
            source,
            re.MULTILINE,
        )
    )
    return "torch" if b"torch" in imported else "tensorflow" if imported else None
