"""A worker that the Slurm engine has started looks like one of srun's own tasks."""

from __future__ import annotations

import os
import signal

from trainwire._worker.specs import WorkerSpec

AS_TASKS_VARIABLE = "TRAINWIRE_SLURM_TASKS"
# What `sbatch --signal` may name. Workers inherit that the first two are ignored, since some sites signal them too.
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
    if not os.environ.pop(AS_TASKS_VARIABLE, ""):
        return
    numbers = {"PROCID": spec.rank, "LOCALID": spec.local_rank, "NODEID": spec.node_rank}
    numbers |= dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), spec.world_size)
    numbers |= dict.fromkeys(("NNODES", "STEP_NUM_NODES"), spec.node_count)
    numbers["NTASKS_PER_NODE"] = spec.local_world_size
    os.environ.update({f"SLURM_{name}": str(number) for name, number in numbers.items()})
