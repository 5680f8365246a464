"""Tasks of mpirun and mpiexec.

None of them says where rank 0 is. By default it is on mpirun's own host, or else on the allocation's first.
"""

from __future__ import annotations

import re

from trainwire._launchers.batch import allocation_id, first_allocated_hosts
from trainwire._launchers.tasks import LaunchedTask, Surroundings, TaskLauncher, size_and_rank

_MPIRUN = ("mpirun", "mpiexec", "orterun", "prterun")
_OPEN_MPI_DAEMONS = ("orted", "prted", *_MPIRUN)
_HYDRA_PROXY = ("hydra_pmi_proxy",)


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
