"""Decides which source describes the job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

from trainwire._launchers.accelerate import from_accelerate
from trainwire._launchers.job import LaunchedJob
from trainwire._launchers.schedulers import Flags, from_flags, from_open_mpi, from_rank_variables, from_slurm
from trainwire._launchers.scripts import imported_frameworks, read_script
from trainwire._launchers.tf_config import from_tf_config
from trainwire._launchers.torchrun import from_torchrun


def discover(
    flags: Flags, command: Sequence[str], environ: Mapping[str, str], frameworks: Set[str] = frozenset()
) -> LaunchedJob | None:
    """Raises ValueError, with the cause, for a description that is broken."""

    def from_scheduler() -> LaunchedJob | None:
        # The innermost launcher first: torchrun may run under mpirun, and mpirun inside a Slurm job.
        return from_rank_variables(flags, environ) or from_open_mpi(flags, environ) or from_slurm(flags, environ)

    def around_launcher() -> LaunchedJob | None:
        # A one-node batch script has Slurm's task count, but its launcher starts all of the tasks.
        in_batch_script = "SLURM_STEP_NUM_TASKS" not in environ and environ.get("SLURM_JOB_NUM_NODES") == "1"
        return None if in_batch_script else from_scheduler()

    flagged = from_flags(flags, environ)
    if job := from_torchrun(command, environ, flagged, around_launcher) or from_accelerate(
        command, environ, flagged, around_launcher
    ):
        return job
    frameworks = frameworks or {name for word in command for name in imported_frameworks(read_script(Path(word)))}
    # Some platforms set TF_CONFIG for every job.
    job = (
        flagged
        or (from_scheduler() if frameworks == {"torch"} else None)
        or from_tf_config(environ)
        or from_scheduler()
    )
    return replace(job, is_tensorflow=True) if job and frameworks == {"tensorflow"} else job
