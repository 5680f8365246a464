"""Allocations of Slurm, PBS and LSF, and the tasks that their launchers or MPI's start."""

from __future__ import annotations

import contextlib
import re
import socket
from collections.abc import Mapping, Sequence

from trainwire._agent.protocol.events import MAX_RANKS
from trainwire._hosts.launchers.job import (
    ANY_RANK,
    LaunchedTask,
    Surroundings,
    TaskLauncher,
    check_rank,
    short_name,
    size_and_rank,
    whole_number,
)
from trainwire._run.config.checks import read_small_file

_HOST = r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"
_NODE_FILE_LIMIT = 16 << 20
Environ = Mapping[str, str]
_MPIRUN = ("mpirun", "mpiexec", "orterun", "prterun")
_OPEN_MPI_DAEMONS = ("orted", "prted", *_MPIRUN)
_HYDRA_PROXY = ("hydra_pmi_proxy",)


def first_host(node_list: str) -> str:
    """Of a Slurm node list such as gpu[01-03,07],cpu9."""
    text = re.sub(r"\s*,\s*|\s+", ",", node_list.strip().strip("\"'")).strip(",")
    match = re.fullmatch(rf"({_HOST})(?:,{_HOST})*", text)
    if not match:
        raise ValueError(f"Slurm's node list {node_list[:200]!r} is not of the form gpu[01-03,07],cpu9.")
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", match[1])


def first_allocated_hosts(environ: Environ) -> list[str]:
    """Where a launcher inside an allocation puts rank 0 by default."""
    lists = (environ.get("SLURM_JOB_NODELIST"), environ.get("SLURM_STEP_NODELIST"))
    hosts = [first_host(nodes) for nodes in lists if nodes] + _lsf_slots(environ)[:1]
    with contextlib.suppress(ValueError):  # only the job's first host is sure to have the file
        hosts += _pbs_slots(environ)[:1]
    return hosts


def allocation_id(environ: Environ) -> str:
    lsf = ".".join(filter(None, (environ.get("LSB_JOBID"), environ.get("LSB_JOBINDEX"))))
    return environ.get("SLURM_JOB_ID") or environ.get("PBS_JOBID") or lsf


def _read_slurm(around: Surroundings) -> LaunchedTask | None:
    environ = around.environ

    def first_set(*names: str) -> str:
        return next((name for name in names if environ.get(name)), names[0])

    count = first_set("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
    # A one-node batch script has Slurm's task count, but its launcher starts all of the tasks.
    in_batch_script = "SLURM_STEP_NUM_TASKS" not in environ and environ.get("SLURM_JOB_NUM_NODES") == "1"
    if count not in environ or (in_batch_script and around.once_per_host):
        return None
    size, rank = size_and_rank(environ, count, "SLURM_PROCID")
    nodes = environ.get(first_set("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"))
    job_id = ".".join(filter(None, (environ.get("SLURM_JOB_ID"), environ.get("SLURM_STEP_ID"))))
    advice = "Start the command with srun: a batch script by itself runs only once, on the first node."
    return LaunchedTask("Slurm", size, rank, [first_host(nodes)] if nodes else [], job_id, advice, "SLURM_LOCALID")


def _pbs_slots(environ: Environ) -> list[str]:
    """A host's name for each task."""
    if not (path := environ.get("PBS_NODEFILE")):
        return []
    text = read_small_file(path, "PBS_NODEFILE", _NODE_FILE_LIMIT)
    slots = [words[0] for line in text.splitlines() if (words := line.partition("#")[0].split())]
    if strange := next((name for name in slots if not re.fullmatch(r"[\w.:-]+", name)), None):
        raise ValueError(f"PBS_NODEFILE {path} lists {strange[:80]!r}, which is not a host's name.")
    return slots


def _read_pbs(around: Surroundings) -> LaunchedTask | None:
    environ = around.environ
    if (environ["PBS_NODENUM"], environ["PBS_TASKNUM"]) == ("0", "1"):
        return None
    if not (slots := _pbs_slots(environ)):
        raise ValueError(
            "PBS does not tell this task which hosts the job has. Copy $PBS_NODEFILE to a folder that all hosts "
            "share, and start the command as: pbsdsh -- env PBS_NODEFILE=COPY trainwire exec ..."
        )
    hosts = list(dict.fromkeys(slots))
    if around.once_per_host or len(hosts) == len(slots):
        size, origin = len(hosts), "PBS_NODENUM"
    else:
        size, origin = len(slots), "PBS_VNODENUM"
    # Torque numbers its tasks. OpenPBS numbers only its hosts.
    rank = whole_number(environ[origin], origin) if origin in environ else ANY_RANK
    check_rank(rank, size, origin, "the count in PBS_NODEFILE")
    advice = _one_task_each("pbsdsh", around, "line of PBS_NODEFILE")
    return LaunchedTask("PBS", size, rank, hosts[:1], allocation_id(environ), advice)


def _lsf_slots(environ: Environ) -> list[str]:
    """A host's name for each slot. LSF leaves LSB_HOSTS out of a large job, so that is not read."""
    words = environ.get("LSB_MCPU_HOSTS", "").split()
    if len(words) % 2:
        raise ValueError(f"LSB_MCPU_HOSTS is {' '.join(words)[:200]!r}, not of the form 'gpu1 8 gpu2 8'.")
    counts = [whole_number(count, "A count in LSB_MCPU_HOSTS") for count in words[1::2]]
    if sum(counts) > 100 * MAX_RANKS:
        raise ValueError(f"LSB_MCPU_HOSTS lists more than {100 * MAX_RANKS} slots.")
    return [host for host, count in zip(words[::2], counts, strict=True) for _ in range(count)]


def _read_blaunch(around: Surroundings) -> LaunchedTask:
    environ = around.environ
    slots = _lsf_slots(environ)
    size, rank = len(slots), whole_number(environ["LSF_PM_TASKID"], "LSF_PM_TASKID", 1) - 1
    if around.once_per_host:
        hosts = list(dict.fromkeys(slots))
        size, rank = len(hosts), _own_position(hosts, rank)
    if rank >= size:
        raise ValueError(f"LSF_PM_TASKID is {rank + 1}, but by LSB_MCPU_HOSTS the job has {size} tasks.")
    return LaunchedTask("LSF", size, rank, slots[:1], allocation_id(environ), _one_task_each("blaunch", around, "slot"))


def _read_jsrun(around: Surroundings) -> LaunchedTask:
    size, rank = size_and_rank(around.environ, "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK")
    hosts = list(dict.fromkeys(_lsf_slots(around.environ)))[:2]  # the first is usually a launch node, with no task
    advice = "If rank 0 does not run on the job's first compute node, set MASTER_ADDR to its host."
    return LaunchedTask("jsrun", size, rank, hosts[::-1], allocation_id(around.environ), advice)


def _own_position(hosts: Sequence[str], otherwise: int) -> int:
    own = short_name(socket.gethostname())
    return next((position for position, host in enumerate(hosts) if short_name(host) == own), otherwise)


def _one_task_each(launcher: str, around: Surroundings, unit: str) -> str:
    return (
        f"{launcher} does not say how many tasks it starts, so one for each {'host' if around.once_per_host else unit} "
        "is expected. For another number, pass --nnodes, --node-rank and --master-addr."
    )


SLURM = TaskLauncher("Slurm", ("SLURM_PROCID",), ("slurmstepd",), "SLURM_STEP_NUM_TASKS", _read_slurm)
PBS = TaskLauncher("PBS", ("PBS_TASKNUM", "PBS_NODENUM"), ("pbs_mom",), "", _read_pbs)
BLAUNCH = TaskLauncher("LSF", ("LSF_PM_TASKID", "LSB_MCPU_HOSTS"), ("res",), "", _read_blaunch)
JSRUN = TaskLauncher("jsrun", ("JSM_NAMESPACE_RANK",), ("jsmd",), "JSM_NAMESPACE_SIZE", _read_jsrun)


# Tasks of mpirun and mpiexec. None of them says where rank 0 is. By default it is on mpirun's own host, or else on the
# allocation's first.


def _read_open_mpi(around: Surroundings) -> LaunchedTask:
    environ, daemon = around.environ, around.nearest(_OPEN_MPI_DAEMONS)
    size, rank = size_and_rank(environ, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")
    job_id = environ.get("PMIX_NAMESPACE") or environ.get("OMPI_MCA_ess_base_jobid") or allocation_id(environ)
    # Open MPI 4 exports mpirun's addresses. Open MPI 5 gives them only to its daemon, but names the host in the id.
    uri = environ.get("OMPI_MCA_orte_hnp_uri") or environ.get("PRTE_MCA_prte_hnp_uri") or daemon.option("prte_hnp_uri")
    lists = re.findall(r"tcp6?://([^;]+?):\d+(?::[\d,]+)?(?:;|$)", uri)
    hosts = [ip.strip("[]") for ips in lists for ip in ips.split(",")]
    if not hosts and daemon.name in _MPIRUN:
        hosts = ["localhost"]
    hosts = hosts or re.findall(r"^[a-z]+-([\w.-]+)-\d+@\d+$", job_id)
    hosts = _with_allocation(around, hosts, environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size))
    advice = "If mpirun does not run on rank 0's host, pass that host to it with -x MASTER_ADDR=HOST."
    return LaunchedTask("Open MPI", size, rank, hosts, job_id, advice, "OMPI_COMM_WORLD_LOCAL_RANK")


def _read_pmi(around: Surroundings) -> LaunchedTask:
    """MPICH's and Intel's mpiexec, and any other launcher that sets the variables of MPICH's process manager."""
    environ, proxy = around.environ, around.nearest(_HYDRA_PROXY)
    size, rank = size_and_rank(environ, "PMI_SIZE", "PMI_RANK")
    if "I_MPI_HYDRA_UUID" in environ:
        source, job_id = "Intel MPI", environ["I_MPI_HYDRA_UUID"]
        host = proxy.peer_of(environ.get("HYDRA_BSTRAP_UPSTREAM_FD", ""))
    else:
        source, job_id = "MPICH" if "MPI_LOCALRANKID" in environ else "PMI_RANK", proxy.option("--control-port")
        host = job_id.rpartition(":")[0]
    hosts = _with_allocation(around, [host] if host else [], environ.get("MPI_LOCALNRANKS") == str(size))
    advice = "If mpiexec does not run on rank 0's host, export MASTER_ADDR=HOST before you start it."
    job_id = job_id or environ.get("PMI_JOBID") or allocation_id(environ)
    return LaunchedTask(source, size, rank, hosts, job_id, advice, "MPI_LOCALRANKID")


def _read_pals(around: Surroundings) -> LaunchedTask:
    """HPE's mpiexec, which is usual under PBS. It sets PMI_SIZE only in some of its modes."""
    environ = around.environ
    if not (count := next((name for name in ("PMI_SIZE", "WORLD_SIZE") if environ.get(name)), None)):
        raise ValueError("This mpiexec does not say how many ranks it has started. Export WORLD_SIZE before it.")
    size, rank = size_and_rank(environ, count, "PALS_RANKID")
    advice = "If rank 0 does not run on the job's first host, export MASTER_ADDR=HOST before you start mpiexec."
    job_id = environ.get("PALS_APID") or allocation_id(environ)
    return LaunchedTask("PALS", size, rank, first_allocated_hosts(environ), job_id, advice)


def _refuse_pmi_port(around: Surroundings) -> LaunchedTask:
    raise ValueError("With -pmi-port, mpiexec does not say how many ranks it has started. Leave that option out.")


def _with_allocation(around: Surroundings, hosts: list[str], all_are_here: bool) -> list[str]:
    return ["localhost"] if all_are_here else [*hosts, *first_allocated_hosts(around.environ)]


OPEN_MPI = TaskLauncher(
    "Open MPI", ("OMPI_COMM_WORLD_RANK",), _OPEN_MPI_DAEMONS, "OMPI_COMM_WORLD_SIZE", _read_open_mpi
)
PALS = TaskLauncher("PALS", ("PALS_RANKID",), ("palsd",), "PMI_SIZE", _read_pals)
PMI = TaskLauncher("mpiexec", ("PMI_RANK", "PMI_SIZE"), _HYDRA_PROXY, "PMI_SIZE", _read_pmi)
PMI_PORT = TaskLauncher("mpiexec", ("PMI_ID", "PMI_PORT"), _HYDRA_PROXY, "", _refuse_pmi_port)
