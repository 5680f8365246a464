"""A worker that the Slurm engine has started looks like one of srun's own tasks."""

from __future__ import annotations

import ctypes
import os
import signal

from trainwire._agent.worker.specs import WorkerSpec

AS_TASKS_VARIABLE = "TRAINWIRE_SLURM_TASKS"
# What `sbatch --signal` may name. Workers ignore the first two, since some sites signal them too.
WARNING_SIGNALS = (
    *(signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGHUP, signal.SIGURG, signal.SIGXCPU, signal.SIGINT, signal.SIGQUIT, signal.SIGALRM, signal.SIGTERM),
)


def stop_handing_down_ignored_signals() -> None:
    """For an agent. A handler that does nothing, unlike SIG_IGN, is not passed to the programs that it starts."""
    for number in set(WARNING_SIGNALS) - {signal.SIGUSR1, signal.SIGUSR2}:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def number_as_task(spec: WorkerSpec) -> None:
    """Otherwise each would inherit from its agent that it is task 0 of 1."""
    _ignore_warnings()
    if os.environ.pop(AS_TASKS_VARIABLE, ""):
        os.environ.update(task_variables(spec), SLURM_TASK_PID=str(os.getpid()))


def task_variables(spec: WorkerSpec) -> dict[str, str]:
    numbers = {"PROCID": spec.rank, "LOCALID": spec.local_rank, "NODEID": spec.node_rank}
    numbers |= dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), spec.world_size)
    numbers |= dict.fromkeys(("NNODES", "STEP_NUM_NODES"), spec.node_count)
    numbers["NTASKS_PER_NODE"] = spec.local_world_size
    values = {name: str(number) for name, number in numbers.items()}
    first, each = spec.rank - spec.local_rank, spec.local_world_size
    values["GTIDS"] = ",".join(map(str, range(first, first + each)))
    if each * spec.node_count == spec.world_size:
        by_node = f"{each}(x{spec.node_count})" if spec.node_count > 1 else str(each)
    else:  # a worker knows only its own node, so the job's own counts are the best that there is
        by_node = os.environ.get("SLURM_TASKS_PER_NODE", "")
    values |= dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), by_node)
    return {f"SLURM_{name}": value for name, value in values.items()}


def _ignore_warnings() -> None:
    """Behind Python's back, since Lightning sets its handler for a requeue only where it finds the default."""
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        if "SLURM_JOB_ID" in os.environ and not callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
            ctypes.CDLL(None).signal(number, ctypes.c_void_p(signal.SIG_IGN))
