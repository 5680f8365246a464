"""Gives torchrun, Accelerate and DeepSpeed the run's hosts, once their own code has read their options and files.

A launcher that lacks the function to be wrapped is left alone. If the hosts then train alone, the run says so.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from ._trainwire_hooks import when_imported

HOSTS_VARIABLE = "TRAINWIRE_COMMAND_HOSTS"
# Set beside RANK and the like where they come from us and not from a launcher, so the job may not heed them.
OFFERED_VARIABLE = "TRAINWIRE_OFFERED_RANK"
CERTAIN, UNCERTAIN = "certain", "uncertain"  # whether the process is a worker, or may start some itself
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_STANDALONE = "localhost:0"


class CommandHosts(NamedTuple):
    rank: int  # of this host
    workers: list[int]  # by host, as they were placed
    on_gpus: bool
    visible_gpus: str  # CUDA_VISIBLE_DEVICES, as the command was given it
    address: str  # of the first host
    port: int
    own_address: str
    were_given: bool  # or else the run is on this machine for want of any
    replace_any: bool  # the command is the launcher itself, so even one that is told to use one host gets all
    restarts: int  # so far

    @property
    def size(self) -> int:
        return len(self.workers)

    def usual_workers(self) -> list[int]:
        """By host. The command may since have left this launcher fewer GPUs, and then does so on every host."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        if not visible or visible == self.visible_gpus:
            return self.workers
        return [min(count, len(visible.split(","))) for count in self.workers]

    def are_for(self, launcher: str, named: int, is_told_one: bool) -> bool:
        """Whether they replace the `named` hosts. A script may run a step on each host apart."""
        if named > 1 and self.size == 1 and not self.were_given:
            sys.exit(
                f"ValueError: {launcher} is told of {named} hosts, and trainwire of none. Give trainwire --hosts or, "
                "if you start it on each host, --nnodes, --node-rank and --master-addr."
            )
        return self.size > 1 and (self.replace_any or not is_told_one)


def read_hosts() -> CommandHosts:
    return CommandHosts(*json.loads(os.environ[HOSTS_VARIABLE]))


def offered_rank(hosts: CommandHosts, is_certain: bool) -> dict[str, str]:
    """For one process on each host."""
    numbers = dict(zip(RANK_VARIABLES, map(str, (hosts.rank, hosts.size, 0, 1))))  # noqa: B905 - Python 3.9
    return {**numbers, OFFERED_VARIABLE: CERTAIN if is_certain else UNCERTAIN}


def forget_torchrun_variables() -> None:
    for name in ("NNODES", "NODE_RANK", "NPROC_PER_NODE", "MASTER_ADDR", "MASTER_PORT"):
        os.environ.pop(f"PET_{name}", None)


def give_hosts_to_launchers(hosts: CommandHosts) -> None:
    def wrap(module: str, name: str, wrapper: Callable[..., Any]) -> None:
        def replace(found: Any) -> None:
            if real := getattr(found, name, None):
                setattr(found, name, functools.wraps(real)(functools.partial(wrapper, hosts, real)))

        when_imported(module, replace)

    wrap("torch.distributed.launcher.api", "launch_agent", _launch_torchrun)
    wrap("accelerate.utils.launch", "prepare_multi_gpu_env", _prepare_accelerate)
    wrap("accelerate.utils.launch", "prepare_deepspeed_cmd_env", _prepare_accelerate)
    wrap("accelerate.utils.launch", "prepare_simple_launcher_cmd_env", _prepare_one_process)
    wrap("deepspeed.launcher.runner", "parse_args", _parse_deepspeed)


def forget_offer() -> None:
    """A Python that launches workers is none itself."""
    if os.environ.get(OFFERED_VARIABLE) == UNCERTAIN:
        for name in (*RANK_VARIABLES, OFFERED_VARIABLE):
            os.environ.pop(name, None)


def _launch_torchrun(hosts: CommandHosts, launch: Callable[..., Any], config: Any, *rest: Any, **more: Any) -> Any:
    forget_offer()
    named = 1 if config.rdzv_endpoint == _STANDALONE else config.min_nodes
    config.local_addr = hosts.own_address
    if config.nproc_per_node == hosts.workers[hosts.rank]:
        config.nproc_per_node = hosts.usual_workers()[hosts.rank]
    config.rdzv_configs.pop("is_host", None)
    if hosts.are_for("torchrun", named, is_told_one=config.rdzv_endpoint == _STANDALONE or config.max_nodes == 1):
        # Static, since c10d would choose the first host by its name, and number the others by chance.
        address = f"[{hosts.address}]" if ":" in hosts.address else hosts.address
        config.rdzv_backend, config.rdzv_endpoint = "static", f"{address}:{hosts.port}"
        config.min_nodes = config.max_nodes = hosts.size
        patience = [int(config.rdzv_configs.get(name, 0)) for name in ("timeout", "join_timeout")]
        config.rdzv_configs.update(rank=hosts.rank, timeout=max(*patience, 900))
        if config.run_id != "none":  # a random one may differ by host, and prefixes the store's keys
            config.run_id = "trainwire"
    else:
        config.rdzv_backend, config.rdzv_endpoint, config.min_nodes, config.max_nodes = "c10d", _STANDALONE, 1, 1
    if hosts.replace_any:  # the run makes those restarts
        config.max_restarts = 0
    return launch(config, *rest, **more)


def _prepare_accelerate(hosts: CommandHosts, prepare: Callable[[Any], Any], args: Any) -> Any:
    _give_to_accelerate(hosts, args)
    return prepare(args)


def _prepare_one_process(hosts: CommandHosts, prepare: Callable[[Any], Any], args: Any) -> Any:
    """On CPUs, Accelerate starts one process, and leaves the others and their ranks to MPI."""
    if not _give_to_accelerate(hosts, args):
        return prepare(args)
    command, environ = prepare(args)
    if (each := args.num_processes // hosts.size) == 1:
        return command, {**environ, **offered_rank(hosts, is_certain=True)}
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={hosts.size}", f"--nproc-per-node={each}"]
    return [*torchrun, "--no-python", *command], environ


def _give_to_accelerate(hosts: CommandHosts, args: Any) -> bool:
    """Returns whether the job now spans the hosts."""
    forget_offer()
    forget_torchrun_variables()  # they would be the defaults of the torchrun that it calls
    machines, processes = args.num_machines or 1, args.num_processes or 1
    typed = getattr(args, "nondefault", ())
    is_told_one = machines == 1 and ("num_machines" in typed or (processes == 1 and "num_processes" in typed))
    is_spread = hosts.are_for("accelerate", machines, is_told_one)
    if not is_spread and machines == 1:
        return False
    size = hosts.size if is_spread else 1
    each = max(processes // machines, 1)
    if machines != size and each > min(
        hosts.usual_workers()
    ):  # more than a host has room for, so it was meant as the total
        is_total = processes % size == 0 and not (hosts.on_gpus and processes // size > min(hosts.usual_workers()))
        each = processes // size if is_total else min(hosts.usual_workers())
    args.num_machines, args.machine_rank, args.num_processes = size, hosts.rank, each * size
    args.main_process_ip, args.main_process_port, args.same_network = hosts.address, hosts.port, True
    args.rdzv_backend, args.deepspeed_multinode_launcher, args.mpirun_hostfile = "static", "standard", None
    return is_spread


def _parse_deepspeed(hosts: CommandHosts, parse: Callable[..., Any], *words: Any, **more: Any) -> Any:
    forget_offer()
    runner: Any = sys.modules["deepspeed.launcher.runner"]
    args = parse(*words, **more)
    listed = runner.fetch_hostfile(args.hostfile) if os.path.isfile(args.hostfile) else None
    chosen = runner.parse_inclusion_exclusion(listed, args.include, args.exclude) if listed else {}
    named = args.num_nodes if args.num_nodes > 0 else len(chosen)
    is_spread = hosts.are_for("deepspeed", named, is_told_one=args.num_nodes == 1)
    if args.autotuning or not (is_spread or named > 1):
        args.master_port = hosts.port if args.master_port == 29500 and hosts.rank == 0 else args.master_port
        return args
    if args.num_gpus > 0:
        slots: list[int] = list(range(args.num_gpus))
    elif chosen:
        slots = next(iter(chosen.values()))
    else:  # as in --include localhost:0,1
        slots = [int(slot) for slot in args.include.partition("@")[0].partition(":")[2].split(",") if slot]
    fits = slots and not (hosts.on_gpus and args.num_gpus <= 0 and len(slots) > min(hosts.usual_workers()))
    by_host = [slots if fits else list(range(count)) for count in hosts.usual_workers()]
    # Its slots become CUDA_VISIBLE_DEVICES, so they must name the GPUs that this run was given.
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    own = [visible[slot] if slot < len(visible) else slot for slot in by_host[hosts.rank]]
    active = OrderedDict((f"host{rank}", own if rank == hosts.rank else some) for rank, some in enumerate(by_host))
    runner.fetch_hostfile = lambda path: {name: len(some) for name, some in active.items()}
    runner.parse_inclusion_exclusion = lambda *_: active
    args.no_ssh, args.node_rank, args.master_addr, args.master_port = True, hosts.rank, hosts.address, hosts.port
    args.num_nodes, args.num_gpus, args.include, args.exclude, args.launcher = -1, -1, "", "", "pdsh"
    _export_as_deepspeed_does(runner)
    return args


def _export_as_deepspeed_does(runner: Any) -> None:
    """It sets these only where it logs in to the hosts itself."""
    search_path = os.environ.get("PYTHONPATH", "")
    for folder in runner.DEEPSPEED_ENVIRONMENT_PATHS:
        if os.path.isfile(path := os.path.join(folder, runner.DEEPSPEED_ENVIRONMENT_NAME)):
            with open(path, encoding="utf-8-sig") as file:
                settings = [line.partition("=") for line in file if "=" in line and not line.lstrip().startswith("#")]
            os.environ.update({name.strip(): value.strip().strip("\"'") for name, _, value in settings})
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([search_path, os.getcwd(), os.environ["PYTHONPATH"]]))
