"""Reads a torchrun command line or its variables, and points it at the measured addresses."""

from __future__ import annotations

import multiprocessing
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from trainwire._hosts.launchers.job import (
    ANY_RANK,
    DEFAULT_PORT,
    LaunchedJob,
    Placing,
    Rendezvous,
    Surroundings,
    UnmeasurableError,
    check_rank,
    default_port,
    numbered_rendezvous,
    port_number,
    split_address,
    whole_number,
)
from trainwire._hosts.launchers.schedulers import Flags, from_rank_variables
from trainwire._net.report import endpoint

NO_SHARED_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"

_C10D_PORT = 29400
_MODULES = ("torch.distributed.run", "torch.distributed.launch")
_SWITCHES = ("standalone", "module", "no-python", "run-path", "virtual-local-rank", "use-env", "help")
_READ = ("nnodes", "node-rank", "master-addr", "master-port", "rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf")


def _options_start(command: Sequence[str]) -> int | None:
    """Where torchrun's options begin, after any wrapper such as `uv run` or `python -m`."""
    for index, word in enumerate(command):
        if os.path.basename(word) == "torchrun" or word in _MODULES:
            return index + 1
        if word.endswith((".py", ".sh")):
            break
    return None


def from_torchrun(
    command: Sequence[str],
    environ: Mapping[str, str],
    flagged: LaunchedJob | None,
    scheduled: Callable[[], LaunchedJob | None],
) -> LaunchedJob | None:
    """trainwire's own flags win. A scheduler's job serves where torchrun is given no hosts."""
    start = _options_start(command)
    if start is None:
        return None
    options, script = _parse(command, start, environ)
    backend, alone = options.get("rdzv-backend", "static"), options.get("nnodes") in ("1", "1:1")
    names_hosts = alone or options.keys() & {"master-addr", "rdzv-endpoint", "standalone"}
    if flagged and flagged.rendezvous.size > 1 and "standalone" in options:
        raise ValueError(f"torchrun --standalone means one host, but --nnodes is {flagged.rendezvous.size}.")
    if outer := flagged or (None if names_hosts else scheduled()):
        size = str(outer.rendezvous.size)
        if options.get("nnodes", size).rpartition(":")[2] != size:
            raise ValueError(f"torchrun is given --nnodes {options['nnodes']}, but by {outer.source} there are {size}.")
        rendezvous, backend = outer.rendezvous, "static"
    elif "standalone" in options or alone or "nnodes" not in options:
        rendezvous, backend = Rendezvous(1, 0, ("localhost",), DEFAULT_PORT), "alone"
    elif backend in ("static", "c10d"):
        rendezvous = (_static_rendezvous if backend == "static" else _c10d_rendezvous)(options, environ)
    else:
        raise ValueError(f"torchrun --rdzv-backend {backend} is not supported. Use c10d or static.")

    def rewrite(placing: Placing) -> list[str]:
        # Of a repeated option the last counts, so the user's own need not be removed.
        added = [f"--local-addr={placing.pin.ips[0]}"]
        # c10d tells hosts apart by their address and process id, which containers may have in common.
        kind = "static" if placing.pin.confinement and placing.pin.confinement.has_lookalikes else backend
        if kind != "alone":
            added += [f"--rdzv-backend={kind}", f"--rdzv-endpoint={endpoint(placing.store_ip, rendezvous.port)}"]
        if kind == "static":
            added += [f"--nnodes={placing.size}", f"--node-rank={placing.rank}"]
        if kind == "c10d":
            added.append(f"--rdzv-conf={_c10d_conf(options, rendezvous, placing)}")
        return [*command[:script], *added, *command[script:]]

    variables, notice = _elastic_variables(rendezvous, environ), outer.notice if outer else ""
    return LaunchedJob("torchrun's arguments", rendezvous, lambda placing: dict(variables), rewrite, notice=notice)


def host_options(command: Sequence[str], environ: Mapping[str, str]) -> dict[str, str] | None:
    """What torchrun is told of hosts, workers and restarts. None for any other command."""
    if (start := _options_start(command)) is None:
        return None
    options, _ = _parse(command, start, environ)
    known = {name: options.get(name, "") for name in (*_READ, "max-restarts")}
    known["nproc-per-node"] = next((value for name, value in options.items() if name.startswith("nproc")), "")
    return {name: known[name] for name in ("nproc-per-node", "max-restarts")} if "standalone" in options else known


def patience_s(rdzv_conf: str) -> float | None:
    """How long torchrun would wait for hosts, where --rdzv-conf says."""
    return max(map(float, re.findall(r"(?:^|[,;])\s*(?:join_)?timeout\s*=\s*(\d+)", rdzv_conf)), default=None)


def from_node_variables(flags: Flags, environ: Mapping[str, str]) -> LaunchedJob | None:
    """Kubeflow describes the hosts in torchrun's PET_* variables, for a torchrun somewhere inside the command.

    Its PyTorchJob also sets RANK to the host's number, and WORLD_SIZE to the count of all hosts' workers.
    """
    options, _ = _parse((), 0, environ)
    if not options.keys() & {"master-addr", "rdzv-endpoint"} or "nnodes" not in options or _is_worker(environ):
        return None
    backend = options.get("rdzv-backend", "static")
    if backend not in ("static", "c10d"):
        raise UnmeasurableError(f"PET_RDZV_BACKEND is {backend}, and only c10d and static are supported.")
    rendezvous = (_static_rendezvous if backend == "static" else _c10d_rendezvous)(options, environ)
    hosts = (flags.master_addr,) if flags.master_addr else rendezvous.leader_hosts
    rendezvous = replace(rendezvous, leader_hosts=hosts, port=flags.master_port or rendezvous.port)
    # With one worker for each host, there may be no torchrun inside.
    is_rank = environ.get("WORLD_SIZE") == options["nnodes"] and backend == "static"
    ranked = from_rank_variables(replace(flags, master_addr=hosts[0]), Surroundings(environ, ())) if is_rank else None

    def variables(placing: Placing) -> dict[str, str]:
        # Only those that were set: any other would override an option of the torchrun inside.
        given = {
            "MASTER_ADDR": placing.store_ip,
            "PET_MASTER_ADDR": placing.store_ip,
            "PET_RDZV_ENDPOINT": endpoint(placing.store_ip, rendezvous.port),
        }
        found = {name: value for name, value in given.items() if environ.get(name)}
        found["PET_LOCAL_ADDR"] = placing.pin.ips[0]
        if "rdzv-endpoint" not in options:
            found["PET_MASTER_PORT"] = str(rendezvous.port)
        if backend == "c10d":
            found["PET_RDZV_CONF"] = _c10d_conf(options, rendezvous, placing)
        return (ranked.variables(placing) if ranked else {}) | found | _elastic_variables(rendezvous, environ)

    return LaunchedJob("the PET_* variables", rendezvous, variables)


def _is_worker(environ: Mapping[str, str]) -> bool:
    """Whether something inside the pod has given this process a rank of its own."""
    if "RANK" not in environ or "WORLD_SIZE" not in environ:
        return False
    if "LOCAL_RANK" in environ or multiprocessing.parent_process():
        return True
    return environ["RANK"] != environ.get("PET_NODE_RANK")


def _c10d_conf(options: Mapping[str, str], rendezvous: Rendezvous, placing: Placing) -> str:
    conf = [options.get("rdzv-conf", ""), f"is_host={int(placing.rank == 0)}"]
    if placing.size < rendezvous.size:  # the rendezvous has made that call
        conf.append("last_call_timeout=1")
    return ",".join(filter(None, conf))


def _elastic_variables(rendezvous: Rendezvous, environ: Mapping[str, str]) -> dict[str, str]:
    # With a shared store, torchrun publishes the master's address only once, and a latecomer waits for it in vain.
    return {NO_SHARED_STORE: environ.get(NO_SHARED_STORE, "1")} if rendezvous.is_elastic else {}


def _parse(command: Sequence[str], start: int, environ: Mapping[str, str]) -> tuple[dict[str, str], int]:
    """The options that matter here, and the position of the script."""
    from_environment = {name: environ.get("PET_" + name.upper().replace("-", "_")) for name in _READ}
    options = {name: value for name, value in from_environment.items() if value}
    index = start
    while index < len(command) and command[index].startswith("-") and command[index] != "--":
        flag, has_value, value = command[index].partition("=")
        typed = flag.lstrip("-").replace("_", "-")
        # argparse takes any unique beginning of an option's name.
        matches = [name for name in (*_SWITCHES, *_READ) if flag.startswith("--") and name.startswith(typed)]
        name = matches[0] if len(matches) == 1 else typed
        is_joined_short = re.fullmatch(r"-[rt].+", flag) is not None
        if name not in _SWITCHES and flag not in ("-m", "-h") and not has_value and not is_joined_short:
            index += 1
            value = command[index] if index < len(command) else ""
        options[name] = value
        index += 1
    return options, index


def _static_rendezvous(options: Mapping[str, str], environ: Mapping[str, str]) -> Rendezvous:
    size = whole_number(options["nnodes"].rpartition(":")[2], "torchrun --nnodes", 1)
    rank = whole_number(options.get("node-rank", 0), "torchrun --node-rank")
    check_rank(rank, size, "torchrun --node-rank", "--nnodes")
    port = port_number(options.get("master-port", default_port(environ)), "torchrun --master-port")
    where = options.get("rdzv-endpoint") or options.get("master-addr", "127.0.0.1")
    host, port = split_address(where, "torchrun --master-addr or --rdzv-endpoint", port)
    advice = "Run the same command on every host, each with its own --node-rank."
    return numbered_rendezvous(size, rank, host, port, job=options.get("rdzv-id", ""), how_to_start=advice)


def _c10d_rendezvous(options: Mapping[str, str], environ: Mapping[str, str]) -> Rendezvous:
    low, _, high = options["nnodes"].partition(":")
    enough, size = (whole_number(text, "torchrun --nnodes", 1) for text in (low, high or low))
    where = options.get("rdzv-endpoint") or "localhost"
    host, port = split_address(where, "torchrun --rdzv-endpoint", default_port(environ, _C10D_PORT))
    is_host = re.search(r"\bis_host=(1|true|t|yes|y)\b", options.get("rdzv-conf", ""), re.IGNORECASE)
    advice = f"Run the same command on {size} hosts, one of which is {host}."
    rank = 0 if is_host else ANY_RANK
    return numbered_rendezvous(
        size, rank, host, port, job=options.get("rdzv-id", ""), enough=enough, how_to_start=advice
    )
