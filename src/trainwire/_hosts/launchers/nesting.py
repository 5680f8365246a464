"""Of launchers that run inside each other, finds the one that started this process, and reads the job from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainwire._hosts.launchers import batch
from trainwire._hosts.launchers.ancestry import Ancestor, list_ancestors
from trainwire._hosts.launchers.job import LaunchedJob, Surroundings, TaskLauncher, size_and_rank
from trainwire._hosts.launchers.schedulers import (
    AGENT_STORE,
    Flags,
    from_rank_variables,
    from_task,
    keeping_local_variables,
)
from trainwire._hosts.launchers.torchrun import from_node_variables

_RANK = TaskLauncher("RANK", ("RANK", "WORLD_SIZE"), (), "WORLD_SIZE", lambda around: None)
# From the inside out, as they usually nest. That decides where the processes above this one cannot be seen.
_LAUNCHERS = (batch.JSRUN, batch.OPEN_MPI, batch.PALS, batch.PMI, batch.PMI_PORT, batch.SLURM, batch.PBS, batch.BLAUNCH)
# By these, RANK is known to come from torchrun or deepspeed, and not from a line in a shell script.
_WORKER_MARKS = ("TORCHELASTIC_RUN_ID", "CROSS_RANK")
_WORKER = replace(_RANK, variables=(*_RANK.variables, "LOCAL_RANK", "MASTER_PORT", *_WORKER_MARKS))


def from_innermost(flags: Flags, around: Surroundings) -> LaunchedJob | None:
    environ = around.environ
    present = [launcher for launcher in _LAUNCHERS if _is_present(launcher, environ)]
    if present and _is_present(_RANK, environ):
        if any(name in environ for name in _WORKER_MARKS):
            return _beside_worker_variables(flags, around, present)
        return _beside_rank_variables(flags, around, present)
    job = _from_launcher(flags, around, _innermost(present, around)) if present else None
    return job or _from_variables(flags, around)


def is_one_of_several(environ: Mapping[str, str]) -> bool:
    """Whether some launcher has started more than one copy of this command."""
    return any(_task_count(launcher, environ) > 1 for launcher in (_RANK, *_LAUNCHERS))


def innermost_launcher(environ: Mapping[str, str]) -> TaskLauncher | None:
    present = [launcher for launcher in _LAUNCHERS if _is_present(launcher, environ)]
    return _innermost(present, Surroundings(environ, list_ancestors())) if present else None


def _is_present(launcher: TaskLauncher, environ: Mapping[str, str]) -> bool:
    return all(environ.get(name) for name in launcher.variables)


def _task_count(launcher: TaskLauncher, environ: Mapping[str, str]) -> int:
    """0 where it is not known."""
    text = environ.get(launcher.size_variable, "").strip()
    return int(text) if _is_present(launcher, environ) and text.isdecimal() else 0


def _innermost(launchers: Sequence[TaskLauncher], around: Surroundings) -> TaskLauncher:
    """Going up from this process, the first whose daemon turns up, or whose variables were not yet set."""
    for ancestor in around.ancestors:
        found = [launcher for launcher in launchers if ancestor.name in launcher.daemons]
        if ancestor.environ is not None:
            found += [launcher for launcher in launchers if not _has_same(ancestor, launcher, around.environ)]
        if found:
            return found[0]
    return launchers[0]


def _has_same(ancestor: Ancestor, launcher: TaskLauncher, environ: Mapping[str, str]) -> bool:
    return all((ancestor.environ or {}).get(name) == environ.get(name) for name in launcher.variables)


def _from_launcher(flags: Flags, around: Surroundings, launcher: TaskLauncher) -> LaunchedJob | None:
    task = launcher.read(around)
    return from_task(flags, around.environ, task) if task else None


def _from_variables(flags: Flags, around: Surroundings) -> LaunchedJob | None:
    return from_node_variables(flags, around.environ) or from_rank_variables(flags, around)


def _beside_worker_variables(flags: Flags, around: Surroundings, present: list[TaskLauncher]) -> LaunchedJob | None:
    launcher = _innermost([_WORKER, *present], around)
    if launcher is _WORKER or not _task_count(launcher, around.environ):
        return from_rank_variables(flags, around)
    # A worker of torchrun has started another job. The address and the store that it inherits are the outer job's.
    environ = {name: value for name, value in around.environ.items() if name not in ("MASTER_ADDR", "MASTER_PORT")}
    if job := _from_launcher(flags, replace(around, environ=environ), launcher):
        return replace(job, variables=lambda placing: job.variables(placing) | {AGENT_STORE: "False"})
    return None


def _beside_rank_variables(flags: Flags, around: Surroundings, present: list[TaskLauncher]) -> LaunchedJob | None:
    """RANK may be left over from the batch script or the image, or set for this very task by a wrapper."""
    environ, launcher = around.environ, _innermost(present, around)
    count = _task_count(launcher, environ)
    if count <= 1 or not (task := launcher.read(around)):
        return _from_variables(flags, around)

    size, rank = size_and_rank(environ, "WORLD_SIZE", "RANK")
    # A command such as torchrun sets RANK anew, and scripts for it often count its workers in WORLD_SIZE.
    set_inside = not around.once_per_host and _innermost([_RANK, launcher], around) is _RANK
    set_outside = not set_inside and _has_same(around.nearest(launcher.daemons), _RANK, environ)
    if size == count and (set_inside or rank == task.rank):
        return keeping_local_variables(from_task(flags, environ, replace(task, rank=rank)), environ)
    if set_inside:
        return _from_variables(flags, around)

    ours, theirs = f"rank {task.rank} of {count} by {task.source}", f"RANK={rank} and WORLD_SIZE={size}"
    if set_outside or around.once_per_host or size in (1, count):
        return replace(from_task(flags, environ, task), notice=f"this is {ours}, so {theirs} are replaced")
    job = _from_variables(flags, around)
    return job and replace(job, notice=f"going by {theirs}, though this is {ours}; if they are left over, unset them")
