"""Tells whether this command is one of several, one on each host, that should form one run."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainwire._hosts.launchers import batch
from trainwire._hosts.launchers.ancestry import list_ancestors
from trainwire._hosts.launchers.job import (
    SECRET_VARIABLE,
    Surroundings,
    check_rank,
    default_port,
    port_number,
    size_and_rank,
    split_address,
    whole_number,
)
from trainwire._hosts.launchers.nesting import innermost_launcher
from trainwire._hosts.launchers.schedulers import port_of_job
from trainwire._run.config.checks import read_small_file

Environ = Mapping[str, str]
Options = Mapping[str, str]  # torchrun's, by their names without the first dashes

OPTIONS = (
    *("nnodes", "node-rank", "nproc-per-node", "master-addr", "master-port"),
    *("rdzv-backend", "rdzv-endpoint", "rdzv-id"),
)
_C10D_PORT = 29400
_MAX_CONFIG = 1 << 20


@dataclass(frozen=True)
class HostGroup:
    """Hosts that each start the same command, as one of them knows it."""

    source: str  # who says so, as in: SkyPilot
    size: int = 1
    rank: int | None = 0  # None: the host that has the address leads, and numbers the others
    address: str = "localhost"  # of host 0
    port: int = 0
    enough: int = 0  # an elastic run starts with this many hosts
    workers: str = ""  # on this host: a number, "gpu", "cpu" or "auto", as in torchrun's --nproc-per-node
    job: str = ""  # the platform's id, which all hosts have in common
    names_run: bool = False  # no other job has that id, and it outlasts a restart of all hosts
    is_asked_for: bool = True  # by the user; otherwise hosts that run different commands are refused
    merges_output: bool = False  # the platform shows all hosts' output as one
    may_return: bool = True  # a command that has died may be started again
    secret: bytes = field(default=b"", repr=False)


def group_from_flags(flags: Options, environ: Environ) -> HostGroup:
    """What the flags leave out comes from torchrun's variables, or from the platform."""
    given = {**_torchrun_variables(environ), **flags}
    workers = given.get("nproc-per-node", "")
    if "standalone" in flags:
        if flags.get("nnodes", "1") not in ("1", "1:1"):
            raise ValueError(f"--standalone means one host, but --nnodes is {flags['nnodes']}.")
        return HostGroup("", workers=workers)
    if given.get("nnodes") in ("1", "1:1") and given.get("node-rank", "0") == "0":
        return HostGroup("", workers=workers)
    platform = _from_platform(environ)
    if "nnodes" not in given and not (platform and flags.keys() - {"nproc-per-node", "master-port"}):
        if given.get("node-rank", "0") != "0":
            raise ValueError("--node-rank needs --nnodes, the number of hosts.")
        return replace(group_from_variables(environ) or HostGroup(""), workers=workers)
    group = _described(given, environ, platform or HostGroup("", rank=_own_index(environ), address=""))
    return replace(group, is_asked_for=True)


def group_from_variables(environ: Environ) -> HostGroup | None:
    """None unless the platform starts one command on each host, and this is that command."""
    if _is_worker(environ):
        return None
    if "LOCAL_RANK" in environ and not environ.get("SLURM_STEP_NUM_TASKS"):
        return None
    if innermost_launcher(environ) not in (None, batch.SLURM):
        return None
    given = _torchrun_variables(environ)
    if given.get("nnodes") in ("1", "1:1"):
        return HostGroup("", workers=given["nproc-per-node"]) if "nproc-per-node" in given else None
    if "nnodes" in given and (given.keys() & {"master-addr", "rdzv-endpoint"} or environ.get("MASTER_ADDR")):
        base = HostGroup("the PET_* variables", rank=_own_index(environ), address="")
        group = _described(given, environ, base)
    elif platform := _from_platform(environ):
        group = _described({}, environ, platform)
    else:
        return None
    return replace(group, is_asked_for=bool(group.secret))


def runs_on_each_host(flags: Options, environ: Environ) -> bool:
    """As under torchrun. Otherwise the flags are only sizes, and this one command may start all hosts."""
    given = {**_torchrun_variables(environ), **flags}
    if given.keys() & {"standalone", "node-rank", "master-addr", "rdzv-endpoint"} or given.get("nnodes") in (
        "1",
        "1:1",
    ):
        return True
    return bool(("nnodes" in given and environ.get("MASTER_ADDR")) or _from_platform(environ))


def refuse_separate_tasks(environ: Environ) -> None:
    """A launcher's tasks that do not join would each train a model of their own, and nothing would show it."""
    launcher = None if _is_worker(environ) else innermost_launcher(environ)
    size_variable = "SLURM_STEP_NUM_TASKS" if launcher is batch.SLURM else launcher and launcher.size_variable
    tasks = environ.get(size_variable or "", "")
    if tasks.isdecimal() and int(tasks) > 1 and "SLURM_PTY_PORT" not in environ:
        raise ValueError(
            f"this is one of {tasks} tasks, each of which would train alone. For one run, start this command once, or "
            "once on each node with `srun --ntasks-per-node=1`. For a run in each task, pass --standalone."
        )


def host_counts(nnodes: str) -> tuple[int, int]:
    """The least and the most."""
    low, _, high = nnodes.partition(":")
    least, most = (whole_number(text, "--nnodes", 1) for text in (low, high or low))
    if least > most:
        raise ValueError(f"--nnodes {nnodes} must name the lower number first.")
    return least, most


def _is_worker(environ: Environ) -> bool:
    """Of torchrun, of DeepSpeed or of our own."""
    return "TORCHELASTIC_RUN_ID" in environ or "CROSS_RANK" in environ


def _torchrun_variables(environ: Environ) -> dict[str, str]:
    found = {name: environ.get("PET_" + name.upper().replace("-", "_"), "").strip() for name in OPTIONS}
    return {name: value for name, value in found.items() if value}


def _own_index(environ: Environ) -> int | None:
    """An Indexed Job, and so a JobSet, gives a pod only its number."""
    name = next((name for name in ("NODE_RANK", "JOB_COMPLETION_INDEX") if environ.get(name)), None)
    return whole_number(environ[name], name) if name else None


def _described(given: Options, environ: Environ, base: HostGroup) -> HostGroup:
    backend = given.get("rdzv-backend", "static")
    if backend not in ("static", "c10d"):
        raise ValueError(
            f"--rdzv-backend {backend} is not supported: the hosts meet at one of them. Name it with --master-addr."
        )
    enough, size = host_counts(given.get("nnodes", str(base.size)))
    rank = whole_number(given["node-rank"], "--node-rank") if "node-rank" in given else base.rank
    if backend == "c10d" and "rdzv-endpoint" in given:  # as under torchrun, the host that has the address leads
        rank = None
    check_rank(rank or 0, size, "--node-rank", "--nnodes")
    if "master-port" in given:
        port = port_number(given["master-port"], "--master-port")
    elif environ.get("MASTER_PORT") and not base.address and "master-addr" not in given:
        port = port_number(environ["MASTER_PORT"], "MASTER_PORT")
    else:
        port = base.port or default_port(environ)
    where = given.get("rdzv-endpoint") or given.get("master-addr") or base.address or environ.get("MASTER_ADDR")
    if not where:
        raise ValueError(f"--nnodes {size} needs --master-addr, the address of the first host.")
    if backend == "c10d" and "rdzv-endpoint" in given:
        port = default_port(environ, _C10D_PORT)
    address, port = split_address(where, "--master-addr or --rdzv-endpoint", port)
    return replace(
        base,
        size=size,
        enough=enough,
        rank=rank,
        address=address,
        port=port,
        workers=given.get("nproc-per-node", ""),
        job=base.job or given.get("rdzv-id", ""),
        secret=os.fsencode(environ.get(SECRET_VARIABLE, "")),
    )


def _from_platform(environ: Environ) -> HostGroup | None:
    if environ.get("SLURM_STEP_NUM_TASKS"):
        group = _from_slurm_step(environ)
    else:
        group = _from_skypilot(environ) or _from_sagemaker(environ) or _from_pytorch_job(environ)
    return group if group and group.size > 1 else None


def _from_slurm_step(environ: Environ) -> HostGroup | None:
    is_one_a_node = environ["SLURM_STEP_NUM_TASKS"] == environ.get("SLURM_STEP_NUM_NODES")
    if not is_one_a_node or "SLURM_PROCID" not in environ or "SLURM_PTY_PORT" in environ:
        return None
    task = batch.SLURM.read(Surroundings(environ, list_ancestors()))
    if not task or not task.hosts:
        return None
    return HostGroup(
        "srun",
        task.size,
        whole_number(environ.get("SLURM_NODEID", task.rank), "SLURM_NODEID"),
        task.hosts[0],
        port_of_job(task.job_id, environ),
        job=f"slurm-{task.job_id}",
        names_run=True,
        merges_output=True,
        may_return=False,
    )


def _from_skypilot(environ: Environ) -> HostGroup | None:
    addresses = environ.get("SKYPILOT_NODE_IPS", "").split()
    if not addresses or not environ.get("SKYPILOT_NODE_RANK"):
        return None
    rank, job = whole_number(environ["SKYPILOT_NODE_RANK"], "SKYPILOT_NODE_RANK"), environ.get("SKYPILOT_TASK_ID", "")
    check_rank(rank, len(addresses), "SKYPILOT_NODE_RANK", "the count in SKYPILOT_NODE_IPS")
    return HostGroup(
        "SkyPilot",
        len(addresses),
        rank,
        addresses[0],
        port_of_job(job, environ),
        job=job,
        names_run=bool(job),
        merges_output=True,
    )


def _from_sagemaker(environ: Environ) -> HostGroup | None:
    """Its training toolkit sets the variables. A container without the toolkit has only the file."""
    job = environ.get("TRAINING_JOB_NAME", "")
    path = Path(environ.get("SAGEMAKER_BASE_DIR") or "/opt/ml", "input/config/resourceconfig.json")
    try:
        if environ.get("SM_HOSTS") and environ.get("SM_CURRENT_HOST"):
            origin = "SM_HOSTS"
            hosts, own = json.loads(environ["SM_HOSTS"]), environ["SM_CURRENT_HOST"]
        elif job and path.is_file():
            origin = str(path)
            config = json.loads(read_small_file(path, "SageMaker's list of hosts", _MAX_CONFIG))
            hosts, own = config["hosts"], config["current_host"]
        else:
            return None
        hosts = sorted(hosts)
        rank = hosts.index(own)
    except (ValueError, TypeError, KeyError):
        raise ValueError(f'{origin} must list the hosts, this one among them, as in ["algo-1", "algo-2"].') from None
    return HostGroup("SageMaker", len(hosts), rank, str(hosts[0]), job=job, names_run=bool(job))


def _from_pytorch_job(environ: Environ) -> HostGroup | None:
    """Before it set the PET_* variables, a PyTorchJob counted its pods in these. Many manifests do the same."""
    index = "RANK" if environ.get("RANK") else "JOB_COMPLETION_INDEX"
    if not all(environ.get(name) for name in ("KUBERNETES_SERVICE_HOST", index, "WORLD_SIZE", "MASTER_ADDR")):
        return None
    size, rank = size_and_rank(environ, "WORLD_SIZE", index)
    port = port_number(environ["MASTER_PORT"], "MASTER_PORT") if environ.get("MASTER_PORT") else 0
    return HostGroup("WORLD_SIZE and MASTER_ADDR", size, rank, environ["MASTER_ADDR"], port)
