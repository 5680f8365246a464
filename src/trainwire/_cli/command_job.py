"""Tells a command from a script, and takes over what the command says of its hosts where trainwire is given none."""

from __future__ import annotations

import argparse
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from trainwire._agent.resources import visible_gpus
from trainwire._agent.worker.jobs import CommandFramework, CommandJob
from trainwire._hosts.launchers.accelerate import default_config
from trainwire._hosts.launchers.command import SIZES, launchers_options, options_in_variables
from trainwire._hosts.launchers.deepspeed import chosen_hosts
from trainwire._hosts.launchers.discover import TASK_LAUNCHERS
from trainwire._hosts.launchers.job import whole_number
from trainwire._hosts.launchers.joined import OPTIONS, group_from_variables
from trainwire._hosts.launchers.scripts import imported_packages, read_script
from trainwire._hosts.select import choose_engine

_SCRIPT_SUFFIXES = (".py", ".pyc", ".pyz", ".zip")
_PYTHON = re.compile(r"python[\d.]*")


def as_script(words: list[str], is_module: bool) -> list[str] | None:
    """The words for a script that runs once for each worker. None for a command, which runs once on each host."""
    target = Path(words[0])
    if is_module or target.suffix in _SCRIPT_SUFFIXES or (target / "__main__.py").is_file():
        return words
    if _PYTHON.fullmatch(target.name) and len(words) > 1:  # these frameworks have no launcher of their own
        packages = imported_packages(read_script(Path(words[1])))
        return words[1:] if "torch" not in packages and packages & {"tensorflow", "tf_keras", "jax"} else None
    if not target.is_file() or target.suffix in (".sh", ".bash"):
        return None
    first = _first_line(target)
    is_python = b"python" in first if first.startswith(b"#!") else not first.startswith(b"\x7fELF")
    return words if is_python and not is_installed(target) else None


def is_installed(path: Path) -> bool:
    """Whether it is a program that pip has put there, and no file of the project's."""
    is_launcher = path.name in ("torchrun", "accelerate", "accelerate-launch", "deepspeed")
    on_path = shutil.which(path.name)
    is_on_path = on_path is not None and path.parent.name == "bin" and os.path.samefile(on_path, path)
    return is_launcher or is_on_path or (path.parent / "python").exists()


def command_job(words: Sequence[str], arguments: argparse.Namespace) -> CommandJob:
    program, *rest = words
    if os.path.basename(program) in TASK_LAUNCHERS:
        raise ValueError(f"trainwire starts the command on every host itself, so leave out {program} and its options.")
    is_here = _engine(arguments) == "local"
    first = [program]
    if os.path.isfile(program) and (os.sep in program or not shutil.which(program)):
        first = _start_of_file(program)
    elif is_here and not shutil.which(program):
        raise ValueError(f"there is no script or command {program}.")
    config = None if is_here else default_config([*first, *rest], os.environ)
    if config and arguments.detach and _engine(arguments) == "ssh":
        raise ValueError(
            "a detached run's hosts lack your default Accelerate config. Put it in the project, and name it."
        )
    return CommandJob(
        CommandFramework(arguments.backend),
        script_folder=os.getcwd(),
        words=(*first, *rest),
        is_launcher=launchers_options(words, os.environ) is not None,
        is_python=_PYTHON.fullmatch(os.path.basename(program)) is not None,
        has_given_hosts=not is_here or arguments.engine == "local" or bool(arguments.standalone),
        default_config=config,
    )


def take_hosts_from_command(words: Sequence[str], arguments: argparse.Namespace) -> None:
    """Fills in the options that were left open."""
    own = launchers_options(words, os.environ)
    options = options_in_variables(os.environ) if own is None else own
    if arguments.max_restarts is None and "max-restarts" in options:
        arguments.max_restarts = whole_number(options["max-restarts"], "torchrun's --max-restarts")
    arguments.rdzv_conf = arguments.rdzv_conf or options.get("rdzv-conf")
    engine = _engine(arguments)
    is_typed = arguments.standalone or any(getattr(arguments, name.replace("-", "_")) for name in OPTIONS)
    if is_typed or arguments.workers or arguments.workers_per_host or group_from_variables(os.environ):
        return
    has_no_hosts = engine == "local" and not arguments.engine
    names: Sequence[str] = SIZES if engine == "ray" else ["nproc-per-node"]
    if has_no_hosts and os.path.isfile(options.get("hostfile", "")):
        arguments.hosts = chosen_hosts(options)
        return
    if has_no_hosts and options.get("nnodes", "1") not in ("1", "1:1"):
        names = OPTIONS
    elif engine == "ray" and "nproc-per-node" in options:
        options.setdefault("nnodes", "1")
    elif engine == "local" and own is None and (gpus := visible_gpus()):  # it would take them all by itself
        options.setdefault("nproc-per-node", str(len(gpus)))
    if own is not None and engine in ("ssh", "slurm"):
        return  # its launcher decides on each host, among all of that host's GPUs
    for name in options.keys() & names:
        setattr(arguments, name.replace("-", "_"), options[name])


def _engine(arguments: argparse.Namespace) -> str:
    return "ssh" if arguments.hosts or arguments.hostfile else choose_engine(arguments.engine).name


def _start_of_file(typed: str) -> list[str]:
    """A file of the project is named from there, since a host has it in another place."""
    path = Path(os.path.abspath(typed))
    is_projects = path.is_relative_to(Path.cwd()) and not is_installed(path)
    name = os.path.join(os.curdir, os.path.relpath(path)) if is_projects else str(path)
    first = _first_line(path)
    if first.endswith(b"\r\n") and not first.startswith(b"\x7fELF"):
        raise ValueError(f"{typed} has Windows line ends, which a shell cannot run. Convert it with dos2unix.")
    if first.startswith(b"#!") and not os.access(path, os.X_OK):
        return [*os.fsdecode(first[2:]).strip().split(maxsplit=1), name]
    return [name] if first.startswith((b"#!", b"\x7fELF")) else ["bash", name]


def _first_line(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.readline(1000)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
