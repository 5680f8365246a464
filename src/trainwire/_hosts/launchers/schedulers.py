"""Jobs in which each process is one rank: by the flags, by RANK, or by what a launcher tells its tasks."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trainwire._hosts.launchers.deepspeed import first_listed_host
from trainwire._hosts.launchers.job import (
    LaunchedJob,
    LaunchedTask,
    Placing,
    Rendezvous,
    Surroundings,
    check_rank,
    default_port,
    numbered_rendezvous,
    port_number,
    size_and_rank,
    split_address,
    whole_number,
)
from trainwire._hosts.launchers.tf_config import for_workers
from trainwire._net.report import endpoint

AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"

# Below the ports that Linux hands out, so that only another job can be in the way.
_DERIVED_PORTS = range(20000, 30000)
_BESIDE_TORCHRUN = 97  # not 1: people give their second job the next port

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
    return _job("the flags", _rendezvous(flags, environ, size, rank, (), default_port(environ)), environ)


def from_rank_variables(flags: Flags, around: Surroundings) -> LaunchedJob | None:
    environ = around.environ
    if not all(environ.get(name) for name in ("RANK", "WORLD_SIZE")):
        return None
    size, rank = size_and_rank(environ, "WORLD_SIZE", "RANK")
    rendezvous = _rendezvous(flags, environ, size, rank, () if size > 1 else ("localhost",), default_port(environ))
    source, job_port = "RANK and MASTER_ADDR", rendezvous.port
    if environ.get(AGENT_STORE) == "True":  # torchrun's own store holds the job's port already
        job_port = port_number(environ.get("MASTER_PORT", ""), "MASTER_PORT")
        rendezvous = replace(rendezvous, port=flags.master_port or _beside(rendezvous.port, environ))
    elif "CROSS_RANK" in environ and (listed := first_listed_host(around.ancestors)):
        source, rendezvous = "deepspeed", replace(rendezvous, leader_hosts=(*rendezvous.leader_hosts, *listed))
    return keeping_local_variables(_job(source, rendezvous, environ, job_port), environ)


def from_task(flags: Flags, environ: Environ, task: LaunchedTask) -> LaunchedJob:
    rendezvous = _rendezvous(flags, environ, task.size, task.rank, task.hosts, port_of_job(task.job_id, environ))
    job = _job(task.source, replace(rendezvous, job=task.job_id, how_to_start=task.advice), environ)
    local_rank = environ.get(task.local_rank_variable, "")
    return replace(job, local_rank=int(local_rank)) if local_rank.isdecimal() else job


def keeping_local_variables(job: LaunchedJob, environ: Environ) -> LaunchedJob:
    """For a process whose RANK stands: whoever set that may have set its place on the host too."""
    local = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK")
    kept = {name: environ[name] for name in local if environ.get(name)}
    return replace(job, variables=lambda placing: job.variables(placing) | kept)


def _rendezvous(flags: Flags, environ: Environ, size: int, rank: int, hosts: Sequence[str], port: int) -> Rendezvous:
    """The flags win over MASTER_ADDR and MASTER_PORT, and those over the launcher's hints."""
    if environ.get("MASTER_PORT"):
        port = port_number(environ["MASTER_PORT"], "MASTER_PORT")
    if text := flags.master_addr or environ.get("MASTER_ADDR"):
        host, port = split_address(text, "--master-addr" if flags.master_addr else "MASTER_ADDR", port)
        return numbered_rendezvous(size, rank, host, flags.master_port or port)
    if not hosts:
        raise ValueError("The launcher does not say where rank 0 runs. Set MASTER_ADDR, or pass --master-addr.")
    return Rendezvous(size, rank, tuple(dict.fromkeys(hosts)), flags.master_port or port)


def port_of_job(job: str, environ: Environ) -> int:
    turn = zlib.crc32(job.encode())
    return default_port(environ, _DERIVED_PORTS[turn % len(_DERIVED_PORTS)], turn) if job else default_port(environ)


def _beside(port: int, environ: Environ) -> int:
    """Where to meet when torchrun holds `port`."""
    usual = port + _BESIDE_TORCHRUN * (1 if port < 65000 else -1)
    turn = usual - default_port(environ)  # keeps the usual port if the range has it
    near = (default_port(environ, usual, turn + step) for step in (0, 1))
    return next((other for other in near if other != port), usual)


def _job(source: str, rendezvous: Rendezvous, environ: Environ, job_port: int | None = None) -> LaunchedJob:
    def variables(placing: Placing) -> dict[str, str]:
        workers = [endpoint(ip, port) for ip, port in zip(placing.ips, placing.ports, strict=True)]
        return placing.rank_variables() | {
            "MASTER_ADDR": placing.store_ip,
            "MASTER_PORT": str(job_port or rendezvous.port),
            **({"TF_CONFIG": for_workers(workers, placing.rank, environ)} if workers else {}),
        }

    return LaunchedJob(source, rendezvous, variables)
