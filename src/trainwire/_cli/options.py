"""Options that several commands share."""

from __future__ import annotations

import argparse
import io
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainwire import _printing
from trainwire._boot._trainwire_ddp import settings
from trainwire._boot._trainwire_training.watch import ON_WRONG, ON_WRONG_VARIABLE, on_wrong
from trainwire._run.config import ENGINES, RENDEZVOUS_TIMEOUT_S, STRATEGIES, NetworkConfig, ScalingConfig
from trainwire._run.config.checks import read_small_file
from trainwire._run.config.hosts import read_hostfile

if TYPE_CHECKING:
    from trainwire._hosts.launchers.schedulers import Flags
    from trainwire._supervisor.project.snapshot import Selection

MAX_HOSTS = 100_000
_MAX_ENV_FILE = 1 << 20
_MEANINGS = {
    "nnodes": ("N", "the number of hosts, or MIN:MAX to take as many as come"),
    "node-rank": ("R", "this host's number, counting from 0"),
    "master-addr": ("HOST", "the name or address of host 0"),
    "master-port": ("PORT", "the port on which host 0 listens for the others (default: 29500)"),
    "nproc-per-node": ("N", "the number of workers on this host, or gpu, cpu or auto"),
    "rdzv-endpoint": ("HOST:PORT", "another way to give --master-addr and --master-port"),
    "rdzv-backend": ("NAME", "static, or c10d to number the hosts without --node-rank"),
    "rdzv-id": ("ID", "the job's id; a host that gives another is turned away"),
}
_IN_THE_LOG = "each rank's output is in the run's log; see `trainwire logs`"
_NOT_NEEDED = "trainwire supervises the workers in its own way"
_IGNORED = {
    "local-addr": "the addresses are measured; --use limits them",
    **dict.fromkeys(("log-dir", "redirects", "tee", "local-ranks-filter", "logs-specs"), _IN_THE_LOG),
    **dict.fromkeys(("duplicate-stdout-filters", "duplicate-stderr-filters", "event-log-handler"), _IN_THE_LOG),
    **dict.fromkeys(("monitor-interval", "start-method", "role"), _NOT_NEEDED),
    "numa-binding": "workers are not bound to NUMA nodes",
}
_SHORT = {"redirects": ["-r"], "tee": ["-t"], "nproc-per-node": ["--nproc"]}
_REFUSED = ("no-python", "run-path", "virtual-local-rank")


def notify(text: str) -> None:
    _printing.put(sys.stderr, f"trainwire: {text}\n")
    _printing.flush()


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return float(text)


def add_host_options(parser: argparse.ArgumentParser, timeout_s: float) -> None:
    group = parser.add_argument_group("hosts that no launcher describes (run the command on each of them)")
    group.add_argument("--nnodes", type=whole_number(1, MAX_HOSTS), metavar="N", help="the number of hosts")
    group.add_argument(
        "--node-rank",
        "--node_rank",
        type=whole_number(0, MAX_HOSTS),
        metavar="R",
        help="this host's number, counting from 0",
    )
    group.add_argument("--master-addr", "--master_addr", metavar="HOST", help="the name or address of host 0")
    group.add_argument(
        "--master-port",
        "--master_port",
        type=whole_number(1, 65535),
        metavar="PORT",
        help="the port on host 0 where the hosts meet (default: 29500, or the first of --ports)",
    )
    group.add_argument(
        "--timeout",
        type=seconds,
        default=timeout_s,
        metavar="SECONDS",
        help="how long to wait for the other hosts (default: %(default)g)",
    )


def add_network_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("network")
    group.add_argument(
        "--backend",
        choices=("gloo", "nccl", "grpc"),
        help="the library that will carry the training traffic (default: grpc for TensorFlow, nccl on GPUs, else gloo)",
    )
    for name, meaning in (("use", "use only"), ("avoid", "never use")):
        text = f"{meaning} these interfaces, patterns or subnets, as in eth0,ib*,10.0.0.0/8"
        group.add_argument(f"--{name}", action="append", default=[], metavar="LIST", help=text)
    group.add_argument(
        "--ports", metavar="LOW-HIGH", help="listen only on these TCP ports, to get through a firewall or NAT"
    )
    group.add_argument(
        "--outside-address",
        default="",
        metavar="IP",
        help="the address at which other hosts reach this one through NAT (default: the one that they see)",
    )


def add_tunnel_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tunnel",
        action="store_true",
        help="send the job's traffic through SSH if the --hosts cannot connect directly",
    )


def command_words(remainder: list[str]) -> list[str]:
    return remainder[1:] if remainder[:1] == ["--"] else remainder


def flags_of(arguments: argparse.Namespace) -> Flags:
    from trainwire._hosts.launchers.schedulers import Flags

    return Flags(arguments.nnodes, arguments.node_rank, arguments.master_addr, arguments.master_port)


def network_config(arguments: argparse.Namespace) -> NetworkConfig:
    from trainwire._net.settings import parse_outside, parse_ports

    return NetworkConfig(
        use=arguments.use,
        avoid=arguments.avoid,
        ports=parse_ports(arguments.ports, "--ports"),
        outside_address=parse_outside(arguments.outside_address, "--outside-address"),
        tunnel=getattr(arguments, "tunnel", False),
    )


def add_on_wrong_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--on-wrong",
        type=str.lower,
        choices=ON_WRONG,
        help=(
            "what to do if training is wrong, as when replicas drift apart: warn, end the job, "
            "or not look (default: warn)"
        ),
    )


def apply_on_wrong_option(arguments: argparse.Namespace) -> None:
    """It travels as a variable."""
    if arguments.on_wrong:
        os.environ[ON_WRONG_VARIABLE] = arguments.on_wrong
    on_wrong(os.environ)  # refuses a malformed one before anything starts


# The options for how DDP's gradients are added up.


def add_gradient_options(parser: argparse.ArgumentParser, is_on_by_default: bool) -> None:
    group = parser.add_argument_group("gradients of PyTorch's DDP and FSDP")
    group.add_argument(
        "--fast-ddp",
        action=argparse.BooleanOptionalAction,
        help="on Gloo, add gradients in shared memory within a host, and send one copy between hosts "
        f"(default: {'on' if is_on_by_default else 'off'})",
    )
    fewer_bytes = group.add_mutually_exclusive_group()
    fewer_bytes.add_argument(
        "--compress",
        type=str.lower,
        choices=settings.COMPRESSIONS,
        help="compress gradients between hosts, for a slow link; this changes the results (default: none)",
    )
    fewer_bytes.add_argument(
        "--sync-every",
        type=whole_number(1, 1_000_000),
        metavar="N",
        help="let each host train alone for N steps at a time, for a slow link; this changes the results (default: 1)",
    )
    group.add_argument(
        "--shard-within-host",
        action="store_true",
        help="have FSDP2 shard within each host and replicate across hosts, for a slow link; this needs more memory",
    )


def apply_gradient_options(arguments: argparse.Namespace) -> None:
    """They travel as variables."""
    os.environ.update(settings.as_variables(arguments.fast_ddp, arguments.compress, arguments.sync_every))
    if arguments.shard_within_host:
        os.environ[settings.SHARD_VARIABLE] = "1"
    settings.from_environment(os.environ)  # refuses a malformed one before anything starts


# The options that name hosts to log in to, and what runs on them.


def add_ssh_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("hosts over SSH")
    lists = group.add_mutually_exclusive_group()
    lists.add_argument(
        "--hosts",
        action="append",
        metavar="LIST",
        help="the hosts to log in to, as in gpu1,gpu2 or gpu[1-8] or me@gpu1:2222",
    )
    lists.add_argument("--hostfile", metavar="FILE", help="a file with one host on each line, as for MPI or DeepSpeed")
    group.add_argument(
        "--python",
        metavar="PATH",
        help="the Python to use on the hosts (default: the first found that has your framework)",
    )
    group.add_argument(
        "--requirements", metavar="FILE", help="build an environment from this requirements file on each host, with uv"
    )
    group.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="set a variable for the workers; NAME alone passes on your own value",
    )
    group.add_argument(
        "--env-file",
        action="append",
        default=[],
        metavar="FILE",
        help="set the variables in this .env file for the workers; --env wins over it",
    )


def add_include_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="PATH",
        help="also send this file, folder or pattern to the hosts, however large, and even if git ignores it",
    )


def selection_of(arguments: argparse.Namespace) -> Selection:
    from trainwire._supervisor.project.listing import included_names
    from trainwire._supervisor.project.snapshot import Selection
    from trainwire._supervisor.project.start import read_code

    own_code = read_code(Path(arguments.code_from)) if getattr(arguments, "code_from", None) else {}
    private = [os.path.relpath(path) for path in arguments.env_file]
    return Selection(included_names(Path.cwd(), arguments.include), private, own_code)


def without_options(words: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Of those that take a value."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in flags:
        parser.add_argument(flag)
    return parser.parse_known_args(words)[1]


def typed_options(arguments: argparse.Namespace) -> list[str]:
    """The words between `run` and the job's own."""
    words: list[str] = arguments.words[arguments.words.index("run") + 1 : len(arguments.words) - len(arguments.command)]
    return [word for word in words if word != "--detach"]


def _read_env_file(path: str) -> dict[str, str]:
    from dotenv import dotenv_values
    from dotenv.parser import parse_stream

    text = read_small_file(path, "--env-file", _MAX_ENV_FILE)
    for binding in parse_stream(io.StringIO(text)):
        if binding.error or "\0" in binding.original.string:  # the line itself may hold a secret
            blank = len(binding.original.string) - len(binding.original.string.lstrip("\n"))
            raise ValueError(f"--env-file {path}: line {binding.original.line + blank} is not NAME=VALUE.")
    values = {
        name: os.environ.get(name) if value is None else value
        for name, value in dotenv_values(stream=io.StringIO(text)).items()
    }
    if None in values.values():
        raise ValueError(f"--env-file {path}: a line has no `=`, and names no variable that is set here.")
    return {name: value or "" for name, value in values.items()}


def host_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """As arguments of RunConfig."""
    variables = {name: value for path in arguments.env_file for name, value in _read_env_file(path).items()}
    for name, equals, value in (item.partition("=") for item in arguments.env):
        if not name or not (equals or name in os.environ):
            raise ValueError(f"--env {name}: no such variable is set here. Write NAME=VALUE to give it a value.")
        variables[name] = value if equals else os.environ[name]
    runtime_env = {"env_vars": variables, "py_executable": arguments.python, "uv": arguments.requirements}
    return {
        "engine": arguments.engine,
        "hosts": read_hostfile(arguments.hostfile) if arguments.hostfile else arguments.hosts,
        "worker_runtime_env": {name: value for name, value in runtime_env.items() if value},
    }


# The options that say how many workers there are, and where they go.


def add_scaling_options(parser: argparse.ArgumentParser, can_wait: bool = False) -> None:
    group = parser.add_argument_group("how many workers, and where")
    group.add_argument(
        "--workers",
        type=_size,
        metavar="N",
        help="the number of workers on all hosts together, or MIN:MAX to take as many as fit "
        "(default: 1; with --hosts or under Slurm, one for each GPU or host)",
    )
    group.add_argument("--cpus", type=amount, metavar="N", help="the number of CPUs for each worker")
    group.add_argument(
        "--gpus",
        type=amount,
        metavar="N",
        help="the number of GPUs for each worker (default: 0; on SSH hosts, Slurm or Ray, 1 if there are enough)",
    )
    group.add_argument(
        "--resource",
        type=_pair,
        action="append",
        default=[],
        metavar="NAME=AMOUNT",
        help="another resource that each worker needs: memory in bytes, or a custom resource of Ray's",
    )
    group.add_argument(
        "--strategy",
        type=str.upper,
        choices=STRATEGIES,
        default="PACK",
        help="use as few hosts as possible, as many as possible, exactly one, or one for each worker (default: PACK)",
    )
    group.add_argument(
        "--workers-per-host",
        type=whole_number(1, MAX_HOSTS),
        metavar="N",
        help="put exactly this many workers on each host",
    )
    add_exclude_option(group)
    group.add_argument("--exclude-head", action="store_true", help="keep workers off Ray's head node")
    group.add_argument("--accelerator-type", metavar="TYPE", help="use only Ray nodes with this GPU, such as A100")
    group.add_argument(
        "--label",
        type=_pair,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="use only Ray nodes with this label",
    )
    group.add_argument(
        "--engine",
        choices=ENGINES,
        help="where the hosts come from (default: ssh with --hosts, else a running Ray cluster, else a Slurm "
        "allocation, else this machine)",
    )
    if can_wait:
        group.add_argument(
            "--placement-timeout",
            type=seconds,
            metavar="SECONDS",
            help=f"how long to wait for enough hosts (default: {RENDEZVOUS_TIMEOUT_S:g})",
        )


def add_exclude_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--exclude", action="append", metavar="HOSTS", help="leave these hosts out, as in gpu3 or gpu[3-4],10.0.0.9"
    )


def scaling_config(arguments: argparse.Namespace) -> ScalingConfig:
    try:
        resources = {name: float(text) for name, text in arguments.resource}
    except ValueError as error:
        raise ValueError(f"--resource: {error}") from None
    resources = {"GPU": arguments.gpus or 0, **({} if arguments.cpus is None else {"CPU": arguments.cpus}), **resources}
    return ScalingConfig(
        num_workers=arguments.workers or arguments.workers_per_host or 1,
        use_gpu=resources["GPU"] > 0,
        resources_per_worker=resources,
        placement_strategy=arguments.strategy,
        accelerator_type=arguments.accelerator_type,
        label_selector=dict(arguments.label) or None,
        exclude_head=arguments.exclude_head,
        exclude_hosts=arguments.exclude,
        workers_per_host=arguments.workers_per_host,
        placement_timeout_s=_placement_timeout(arguments),
    )


def _placement_timeout(arguments: argparse.Namespace) -> float | None:
    """Never less than torchrun would wait with the same --rdzv-conf."""
    from trainwire._hosts.launchers.torchrun import patience_s

    asked = patience_s(getattr(arguments, "rdzv_conf", None) or os.environ.get("PET_RDZV_CONF", ""))
    typed: float | None = getattr(arguments, "placement_timeout", None)
    return typed or (2 * asked if asked and 2 * asked > RENDEZVOUS_TIMEOUT_S else None)


def unspecified(arguments: argparse.Namespace) -> list[str]:
    """What a list of hosts may decide."""
    return [name for name in ("workers", "gpus") if getattr(arguments, name) is None]


def _size(text: str) -> int | tuple[int, int]:
    least, colon, most = text.partition(":")
    parse = whole_number(1, MAX_HOSTS)
    return (parse(least), parse(most)) if colon else parse(least)


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} has no NAME=")
    return name, value


# torchrun's options, so that `trainwire run` can take its place in a command line.


def add_torchrun_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("torchrun's options (run the command on each host)")
    for name, (metavar, meaning) in _MEANINGS.items():
        group.add_argument(f"--{name}", metavar=metavar, help=meaning)
    group.add_argument("--standalone", action="store_const", const="1", help="use this host alone")
    group.add_argument("--module", dest="is_module", action="store_true", help=argparse.SUPPRESS)
    for name in (*_MEANINGS, *_IGNORED, *_REFUSED, "rdzv-conf"):
        spellings = {f"--{name}", f"--{_attribute(name)}", *_SHORT.get(name, ())}
        if name in _REFUSED:
            group.add_argument(*spellings, dest=_attribute(name), action="store_true", help=argparse.SUPPRESS)
        elif spellings := spellings - ({f"--{name}"} if name in _MEANINGS else set()):
            group.add_argument(*spellings, dest=_attribute(name), help=argparse.SUPPRESS)


def torchrun_flags(arguments: argparse.Namespace) -> dict[str, str]:
    """Those that describe the hosts. It says which others have no effect."""
    for name in _REFUSED:
        if getattr(arguments, _attribute(name)):
            raise ValueError(f"--{name} is for torchrun itself, so keep that: trainwire run -- torchrun --{name} ...")
    for name, reason in _IGNORED.items():
        if getattr(arguments, _attribute(name)) is not None:
            notify(f"--{name} has no effect: {reason}")
    given = {name: getattr(arguments, _attribute(name)) for name in (*_MEANINGS, "standalone")}
    flags = {name: value.strip() for name, value in given.items() if value is not None}
    if empty := next((name for name, value in flags.items() if not value and not name.startswith("rdzv")), None):
        raise ValueError(f"--{empty} is empty. Is a variable in the command not set?")
    if "nproc-per-node" in flags and (arguments.workers or arguments.workers_per_host):
        raise ValueError("--nproc-per-node says how many workers there are, so leave out --workers and the like.")
    return {name: value for name, value in flags.items() if value}


def _attribute(name: str) -> str:
    return name.replace("-", "_")
