"""Decides which source describes the job."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

from trainwire._hosts.launchers.accelerate import from_accelerate
from trainwire._hosts.launchers.ancestry import Ancestor, list_ancestors
from trainwire._hosts.launchers.job import LaunchedJob, Surroundings, UnmeasurableError
from trainwire._hosts.launchers.nesting import from_innermost, is_one_of_several
from trainwire._hosts.launchers.schedulers import Flags, from_flags
from trainwire._hosts.launchers.scripts import imported_frameworks, read_script
from trainwire._hosts.launchers.tf_config import assigns_tf_config, from_tf_config
from trainwire._hosts.launchers.torchrun import from_torchrun

TASK_LAUNCHERS = ("srun", "mpirun", "mpiexec", "jsrun", "blaunch", "pbsdsh")
_SETS_TF_CONFIG = "trainwire.connect(), called in the script after that, measures the network."


def discover(
    flags: Flags,
    command: Sequence[str],
    environ: Mapping[str, str],
    frameworks: Set[str] = frozenset(),
    ancestors: Sequence[Ancestor] | None = None,
) -> LaunchedJob | None:
    """Raises ValueError, with the cause, for a description that is broken."""
    around = Surroundings(environ, list_ancestors() if ancestors is None else ancestors)

    def launched() -> LaunchedJob | None:
        return from_innermost(flags, around)

    def around_launcher() -> LaunchedJob | None:
        return from_innermost(flags, replace(around, once_per_host=True))

    def numbered() -> LaunchedJob | None:
        # Only the process's number is wanted, since TF_CONFIG has the addresses.
        return from_innermost(replace(flags, master_addr="localhost"), around)

    flagged = from_flags(flags, environ)
    program = os.path.basename(command[0]).partition(".")[0] if command else ""
    if program in TASK_LAUNCHERS and not flagged and not is_one_of_several(environ):
        raise UnmeasurableError(
            f"{program} starts the job's processes, so it must come first: {program} ... trainwire exec -- ..."
        )
    if job := from_torchrun(command, environ, flagged, around_launcher) or from_accelerate(
        command, environ, flagged, around_launcher
    ):
        return job

    sources = {word: read_script(Path(word)) for word in command}
    frameworks = frameworks or {name for source in sources.values() for name in imported_frameworks(source)}
    # Some platforms set TF_CONFIG for every job.
    job = (
        flagged or (launched() if frameworks == {"torch"} else None) or from_tf_config(environ, numbered) or launched()
    )
    if script := next((word for word, source in sources.items() if assigns_tf_config(source)), None):
        if not job:
            raise UnmeasurableError(f"{script} sets TF_CONFIG itself, so only it knows its hosts. {_SETS_TF_CONFIG}")
        if "trainwire" not in sources[script]:
            job = replace(job, notice=f"if {script} sets TF_CONFIG itself, that is not measured. {_SETS_TF_CONFIG}")
    return replace(job, is_tensorflow=True) if job and frameworks == {"tensorflow"} else job
