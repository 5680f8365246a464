"""What Slurm has given to the job in which this process runs."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trainwire._errors import ControllerError
from trainwire._run.config import ScalingConfig
from trainwire._run.config.hosts import parse_hosts

_ASK_S = 30
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # salloc's shell can be a step, with a number above this
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "LOCAL_RANK")
# srun reads these as options. They describe the job's tasks, or redirect their streams.
_SRUN_OPTIONS = re.compile(
    r"SRUN_(?!CONTAINER).*|SLURM_(NTASKS.*|NPROCS|CPUS_PER_.*|GPUS|GPUS_PER_.*|GRES|TRES_.*|MEM_PER_.*|(CPU|GPU|MEM)_BIND.*"
    r"|DISTRIBUTION|ARBITRARY_NODELIST|HOSTFILE|HINT|EXACT|EXCLUSIVE|LABELIO|STD(IN|OUT|ERR)MODE|BCAST|NO_KILL|SIGNAL)"
)
_SHARE = re.compile(r" Nodes=(\S+) CPU_IDs=\S* Mem=\d+ GRES=(\S*)")
_GRES = re.compile(r"(\w+)(?::[^:(),]+)?:(\d+)\([^)]*\)")


class SlurmError(ControllerError):
    """One of Slurm's commands has failed."""


@dataclass(frozen=True)
class NodeResources:
    """Of one node."""

    tasks: int = 0  # 0 where the user asked for no number
    gres: Mapping[str, int] = field(default_factory=dict)

    @property
    def gpus(self) -> int:
        return self.gres.get("gpu", 0)

    @property
    def workers(self) -> int:
        """A single task with several GPUs is how one asks for a launcher that starts a worker for each."""
        return self.tasks if self.tasks > 1 else max(1, self.gpus)


@dataclass(frozen=True)
class Allocation:
    job_id: str
    shares: Mapping[str, NodeResources]  # by node, in Slurm's order
    cpus_per_task: int = 0

    def fill_in(self, scaling: ScalingConfig, unspecified: Collection[str]) -> ScalingConfig:
        """The size that takes the whole allocation. A size that the user gave stays."""
        if "workers" not in unspecified or scaling.workers_per_host:
            return scaling
        resources, shares = dict(scaling.resources_per_worker or {}), self.shares.values()
        if "gpus" in unspecified and (gpus := min(share.gpus // share.workers for share in shares)):
            resources["GPU"] = gpus
        sizes = self.workers_by_node(resources.get("GPU", 0)).values()
        if self.cpus_per_task and "CPU" not in resources:
            cpus = [self.cpus_per_task * (one.tasks or 1) // max(1, n) for one, n in zip(shares, sizes, strict=True)]
            resources["CPU"] = max(1, min(cpus))
        use_gpu = bool(resources.get("GPU"))
        return replace(scaling, num_workers=max(1, sum(sizes)), use_gpu=use_gpu, resources_per_worker=resources)

    def workers_by_node(self, gpus_each: float) -> dict[str, int]:
        return {
            node: int(share.gpus / gpus_each + 1e-9) if gpus_each and share.tasks <= 1 else share.workers
            for node, share in self.shares.items()
        }


def allocating_job() -> str:
    """The job's id, in a batch script or salloc's shell. Empty in a task that srun or another launcher has started."""
    return "" if _is_in_step() or any(map(os.environ.get, _RANK_VARIABLES)) else surrounding_job()


def is_task() -> bool:
    """Whether srun has started this process. In the shell of `srun --pty`, signals come from the user."""
    return _is_in_step() and bool(surrounding_job()) and "SLURM_PTY_PORT" not in os.environ


def _is_in_step() -> bool:
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def surrounding_job() -> str:
    return os.environ.get("SLURM_JOB_ID", "") if os.environ.get("SLURM_JOB_NODELIST") else ""


def is_batch_script() -> bool:
    return os.environ.get("ENVIRONMENT") == "BATCH"


def node_of_batch_script() -> str:
    """Empty unless this process is a command of that script."""
    return os.environ.get("SLURMD_NODENAME", "") if is_batch_script() and allocating_job() else ""


def is_on_only_node() -> bool:
    return os.environ.get("SLURM_JOB_NODELIST") == os.environ.get("SLURMD_NODENAME")


def allocation_of_this_node(gpus: int) -> Allocation:
    """For a job of one node, without a question to Slurm."""
    share = NodeResources(_task_counts()[0] if _task_counts() else 0, {"gpu": gpus})
    return Allocation(surrounding_job(), {os.environ["SLURMD_NODENAME"]: share}, _number("SLURM_CPUS_PER_TASK"))


def read_allocation(job_id: str) -> Allocation:
    """Only the controller knows each node's GPUs, which `--gpus` may spread unevenly."""
    gres = {name: _count_gres(text) for nodes, text in _SHARE.findall(job_record(job_id)) for name in _names(nodes)}
    if not gres:
        raise SlurmError(f"job {job_id} has no nodes")
    tasks = dict(zip(_names(os.environ["SLURM_JOB_NODELIST"]), _task_counts(), strict=False))
    shares = {node: NodeResources(tasks.get(node, 0), counts) for node, counts in gres.items()}
    return Allocation(job_id, shares, _number("SLURM_CPUS_PER_TASK"))


def job_record(job_id: str) -> str:
    """Slurm also lists the other members of an array, or of a heterogeneous job."""
    for record in scontrol("--details", "show", "job", job_id).splitlines():
        if field_of(record, "JobId") == job_id and field_of(record, "JobState") == "RUNNING":
            return record
    raise SlurmError(f"job {job_id} is not running")


def field_of(record: str, name: str) -> str:
    found = re.search(rf"(?:^|\s){name} *= *(\S*)", record)
    return found[1] if found else ""


def scontrol(*words: str) -> str:
    """A record a line, with times in Unix seconds."""
    try:
        done = subprocess.run(
            ["scontrol", "--oneliner", *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env={**os.environ, "SLURM_TIME_FORMAT": "%s"},
            timeout=_ASK_S,
        )
    except OSError as error:
        raise SlurmError(f"cannot run scontrol: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"scontrol gave no answer in {_ASK_S} s") from None
    if done.returncode:
        raise SlurmError((done.stderr or done.stdout).strip().rpartition("\n")[2] or "scontrol failed")
    return done.stdout


def srun(nodes: Sequence[str], name: str, gres: Mapping[str, int]) -> list[str]:
    """Starts one task on each node, with all of the job's CPUs and memory there, beside any other steps.

    Unbuffered, its standard output is a pseudo-terminal on which Slurm has turned all translation off.
    """
    place = [f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", "--overlap", "--mem=0"]
    if gres.get("gpu"):  # --gres would be refused on all but the smallest share of a job whose shares differ
        place.append(f"--gpus={gres['gpu']}")
    if others := ",".join(f"{kind}:{count}" for kind, count in gres.items() if count and kind != "gpu"):
        place.append(f"--gres={others}")
    elif not gres.get("gpu"):
        place.append("--gres=none")
    return ["srun", f"--job-name={name}", *place, "--cpu-bind=none", "--mpi=none", "--export=ALL", "--unbuffered"]


def srun_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _SRUN_OPTIONS.fullmatch(name)}


def _names(node_list: str) -> list[str]:
    return [host.name for host in parse_hosts(node_list, "Slurm's node list")]


def _count_gres(text: str) -> dict[str, int]:
    """As in gpu:a100:2(IDX:0-1),nic:1(IDX:0)."""
    counts: dict[str, int] = {}
    for kind, count in _GRES.findall(text):
        counts[kind] = counts.get(kind, 0) + int(count)
    return counts


def _task_counts() -> list[int]:
    """By node, from a text such as 4(x2),3. Where no number was asked for, Slurm counts CPUs there."""
    if not (_number("SLURM_NTASKS") or _number("SLURM_NTASKS_PER_NODE")):
        return []
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_TASKS_PER_NODE", ""))
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
