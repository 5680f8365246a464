"""torchrun's options, so that `trainwire run` can take its place in a command line."""

from __future__ import annotations

import argparse

from trainwire._cli.common import notify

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
    "rdzv-conf": "--placement-timeout says how long to wait for hosts",
    "local-addr": "the addresses are measured; --use limits them",
    **dict.fromkeys(("log-dir", "redirects", "tee", "local-ranks-filter", "logs-specs"), _IN_THE_LOG),
    **dict.fromkeys(("duplicate-stdout-filters", "duplicate-stderr-filters", "event-log-handler"), _IN_THE_LOG),
    **dict.fromkeys(("monitor-interval", "start-method", "role"), _NOT_NEEDED),
    "numa-binding": "workers are not bound to NUMA nodes",
}
_SHORT = {"redirects": ["-r"], "tee": ["-t"], "nproc-per-node": ["--nproc"]}
_REFUSED = ("no-python", "run-path", "virtual-local-rank")


def add_torchrun_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("torchrun's options (run the command on each host)")
    for name, (metavar, meaning) in _MEANINGS.items():
        group.add_argument(f"--{name}", metavar=metavar, help=meaning)
    group.add_argument("--standalone", action="store_const", const="1", help="use this host alone")
    group.add_argument("--module", dest="is_module", action="store_true", help=argparse.SUPPRESS)
    for name in (*_MEANINGS, *_IGNORED, *_REFUSED):
        spellings = {f"--{name}", f"--{_attribute(name)}", *_SHORT.get(name, ())}
        if name in _REFUSED:
            group.add_argument(*spellings, dest=_attribute(name), action="store_true", help=argparse.SUPPRESS)
        elif spellings := spellings - ({f"--{name}"} if name in _MEANINGS else set()):
            group.add_argument(*spellings, dest=_attribute(name), help=argparse.SUPPRESS)


def torchrun_flags(arguments: argparse.Namespace) -> dict[str, str]:
    """Those that describe the hosts. It says which others have no effect."""
    for name in _REFUSED:
        if getattr(arguments, _attribute(name)):
            raise ValueError(f"torchrun's --{name} is not supported. Keep torchrun: trainwire exec -- torchrun ...")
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
