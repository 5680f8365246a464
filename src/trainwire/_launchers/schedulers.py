"""Jobs that flags, Slurm, Open MPI or a Kubernetes operator describe."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from trainwire._launchers.job import (
    LaunchedJob,
    Placing,
    check_rank,
    default_port,
    numbered_terms,
    port_number,
    split_address,
    whole_number,
)
from trainwire._net.meeting.terms import Terms
from trainwire._net.pin import tf_config
from trainwire._net.report import endpoint

# Below the ports that Linux hands out, so that only another job can be in the way.
_DERIVED_PORTS = range(20000, 30000)
_BESIDE_TORCHRUN = 97  # not 1: people give their second job the next port
_HOST = r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"

Environ = Mapping[str, str]


@dataclass(frozen=True)
class Flags:
    nnodes: int | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None


def from_flags(flags: Flags, environ: Environ) -> LaunchedJob | None:
    if flags.nnodes is None and flags.node_rank is None:
        return None
    if flags.nnodes is None or flags.node_rank is None or flags.master_addr is None:
        raise ValueError("--nnodes, --node-rank and --master-addr go together.")
    size, rank = whole_number(flags.nnodes, "--nnodes", 1), whole_number(flags.node_rank, "--node-rank")
    check_rank(rank, size, "--node-rank", "--nnodes")
    return _job("the flags", numbered_terms(size, rank, *_master(flags, environ, "", default_port(environ))))


def from_rank_variables(flags: Flags, environ: Environ) -> LaunchedJob | None:
    if not all(environ.get(name) for name in ("RANK", "WORLD_SIZE")):
        return None
    size, rank = _size_and_rank(environ, "WORLD_SIZE", "RANK")
    host, port = _master(flags, environ, "" if size > 1 else "localhost", default_port(environ))
    # torchrun's own store holds the job's port already.
    taken = environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    meeting_port = flags.master_port or (_beside(port, environ) if taken else port)
    job_port = port_number(environ["MASTER_PORT"], "MASTER_PORT") if taken else meeting_port
    job = _job("RANK and MASTER_ADDR", numbered_terms(size, rank, host, meeting_port), job_port)

    def variables(placing: Placing) -> dict[str, str]:
        local = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK")
        return job.variables(placing) | {name: environ[name] for name in local if environ.get(name)}

    return replace(job, variables=variables)


def from_open_mpi(flags: Flags, environ: Environ) -> LaunchedJob | None:
    if "OMPI_COMM_WORLD_RANK" not in environ:
        return None
    size, rank = _size_and_rank(environ, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")
    job = environ.get("PMIX_NAMESPACE") or environ.get("OMPI_MCA_ess_base_jobid", "")
    # Open MPI does not say where rank 0 is. It says where mpirun is, which by default comes to the same.
    uri = environ.get("OMPI_MCA_orte_hnp_uri") or environ.get("PRTE_MCA_prte_hnp_uri", "")
    hosts = [
        ip.strip("[]") for ips in re.findall(r"tcp6?://([^;]+?):\d+(?::[\d,]+)?(?:;|$)", uri) for ip in ips.split(",")
    ]
    if environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size):
        hosts = ["localhost"]
    elif not hosts and (nodes := environ.get("SLURM_JOB_NODELIST")):
        hosts = [first_host(nodes)]
    host, port = _master(flags, environ, hosts[0] if hosts else "", _port_of(job, environ))
    advice = "If mpirun does not run on rank 0's host, pass that host to it with -x MASTER_ADDR=HOST."
    candidates = tuple(hosts) if host in hosts else (host,)
    return _job("Open MPI", Terms(size, rank, candidates, port, job=job, how_to_start=advice))


def from_slurm(flags: Flags, environ: Environ) -> LaunchedJob | None:
    def first_set(*names: str) -> str:
        return next((name for name in names if environ.get(name)), names[0])

    count = first_set("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
    if "SLURM_PROCID" not in environ or count not in environ:
        return None
    size, rank = _size_and_rank(environ, count, "SLURM_PROCID")
    nodes = environ.get(first_set("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"))
    job = ".".join(filter(None, (environ.get("SLURM_JOB_ID"), environ.get("SLURM_STEP_ID"))))
    host, port = _master(flags, environ, first_host(nodes) if nodes else "", _port_of(job, environ))
    advice = "Start the command with srun: a batch script by itself runs only once, on the first node."
    return _job("Slurm", numbered_terms(size, rank, host, port, job=job, how_to_start=advice))


def first_host(node_list: str) -> str:
    """Of a Slurm node list such as gpu[01-03,07],cpu9."""
    text = re.sub(r"\s*,\s*|\s+", ",", node_list.strip().strip("\"'")).strip(",")
    match = re.fullmatch(rf"({_HOST})(?:,{_HOST})*", text)
    if not match:
        raise ValueError(f"Slurm's node list {node_list[:200]!r} is not of the form gpu[01-03,07],cpu9.")
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", match[1])


def _size_and_rank(environ: Environ, size_name: str, rank_name: str) -> tuple[int, int]:
    size, rank = whole_number(environ.get(size_name, ""), size_name, 1), whole_number(environ[rank_name], rank_name)
    check_rank(rank, size, rank_name, size_name)
    return size, rank


def _master(flags: Flags, environ: Environ, host: str, port: int) -> tuple[str, int]:
    """The flags win over MASTER_ADDR and MASTER_PORT, and those over the launcher's hint."""
    if environ.get("MASTER_PORT"):
        port = port_number(environ["MASTER_PORT"], "MASTER_PORT")
    text = flags.master_addr or environ.get("MASTER_ADDR") or host
    if not text:
        raise ValueError("The launcher does not say where rank 0 runs. Set MASTER_ADDR, or pass --master-addr.")
    host, port = split_address(text, "--master-addr" if flags.master_addr else "MASTER_ADDR", port)
    return host, flags.master_port or port


def _port_of(job: str, environ: Environ) -> int:
    turn = zlib.crc32(job.encode())
    return default_port(environ, _DERIVED_PORTS[turn % len(_DERIVED_PORTS)], turn) if job else default_port(environ)


def _beside(port: int, environ: Environ) -> int:
    """Where to meet when torchrun holds `port`."""
    usual = port + _BESIDE_TORCHRUN * (1 if port < 65000 else -1)
    turn = usual - default_port(environ)  # keeps the usual port if the range has it
    near = (default_port(environ, usual, turn + step) for step in (0, 1))
    return next((other for other in near if other != port), usual)


def _job(source: str, terms: Terms, job_port: int | None = None) -> LaunchedJob:
    def variables(placing: Placing) -> dict[str, str]:
        workers = [endpoint(ip, port) for ip, port in zip(placing.ips, placing.ports, strict=True)]
        return placing.rank_variables() | {
            "MASTER_ADDR": placing.store_ip,
            "MASTER_PORT": str(job_port or terms.port),
            **({"TF_CONFIG": tf_config({"worker": workers}, "worker", placing.rank)} if workers else {}),
        }

    return LaunchedJob(source, terms, variables)
