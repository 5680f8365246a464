"""`run --detach`, and the way from other commands to a run that was left on another host."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainwire._cli.options import command_words, notify, torchrun_flags, unspecified
from trainwire._cli.runs import log_of
from trainwire._run.config import RunConfig, ScalingConfig

if TYPE_CHECKING:
    from trainwire._supervisor.detached_record import DetachedRecord

_FOR_THE_CLIENT = ("--hosts", "--hostfile", "--python", "--requirements", "--env", "--engine", "--exclude")


def detach(arguments: argparse.Namespace, scaling: ScalingConfig, config: RunConfig) -> int:
    from trainwire._cli.script_job import script_job
    from trainwire._hosts.remote.provider import RemoteProvider
    from trainwire._hosts.select import choose_engine, make_provider
    from trainwire._run.storage.run_directory import new_run_name
    from trainwire._supervisor.detach import detach_here, detach_over_ssh
    from trainwire._supervisor.run import needs_of

    if arguments.tunnel:
        raise ValueError("--tunnel cannot go with --detach: the hosts of a detached run must reach the first directly.")
    config, script = replace(config, name=config.name or new_run_name()), arguments.command
    typed = arguments.words[arguments.words.index("run") + 1 : len(arguments.words) - len(script)]
    options = [f"--name={config.name}", *(word for word in typed if word != "--detach")]
    choice = choose_engine(config.engine, config.hosts)
    if choice.name == "ssh":
        if flags := torchrun_flags(arguments):
            raise ValueError(f"--{next(iter(flags))} cannot go with --detach and --hosts. Use --workers-per-host.")
        storage = os.fspath(config.storage_path or "~")
        if storage[0] not in "/~" and "://" not in storage:
            raise ValueError("with --detach, --storage-path is on the first host, so begin it with / or a quoted ~.")
        target, *rest = command_words(script)
        job = script_job(target, arguments.is_module, rest, arguments.backend)
        provider = make_provider(choice, needs_of(job, scaling, config), notify)
        assert isinstance(provider, RemoteProvider)
        options, script = _without(options, _FOR_THE_CLIENT), _for_a_copy_of_this_folder(script, arguments.is_module)
        news = detach_over_ssh(provider, options, script, scaling, unspecified(arguments), config, notify)
    else:
        news = detach_here([*options, *script], config)
    if news.exit_code is None:
        run = shlex.quote(news.folder if choice.name != "ssh" and config.storage_path else config.name or "")
        notify(f"detached. `trainwire attach {run}` follows it, and `trainwire stop {run}` ends it.")
    return news.exit_code or 0


def record_of(arguments: argparse.Namespace) -> DetachedRecord | None:
    """Unless a run of that name has since been started on this machine."""
    import socket

    from trainwire._run.view.find import storage_folder
    from trainwire._run.view.history import History
    from trainwire._supervisor.detached_record import file_of, load_record

    if not arguments.name or not (record := load_record(arguments.name)):
        return None
    if arguments.storage_path and Path(record.copy_to) != storage_folder(arguments.storage_path) / record.name:
        return None
    with contextlib.suppress(ValueError):
        start = History(log_of(arguments)).catch_up().latest.start
        if start.host == socket.gethostname() and start.time > file_of(record.name).stat().st_mtime:
            return None
    return record


def forward(record: DetachedRecord, command: str, arguments: argparse.Namespace) -> int:
    """Runs a command that reads a run where that run is."""
    if getattr(arguments, "html", None):
        raise ValueError(f"--html: the run is on {record.host}. Once it has ended, `trainwire attach` brings it here.")
    options = [f"--{name}" for name in ("json", "stacks", "follow") if getattr(arguments, name, False)]
    options += [f"--rank={rank}" for rank in getattr(arguments, "rank", ())]
    if (tail := getattr(arguments, "tail", None)) is not None:
        options.append(f"--tail={tail}")
    return record.run_trainwire(command, options)


def _without(words: Sequence[str], flags: Sequence[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in flags:
        parser.add_argument(flag)
    return parser.parse_known_args(words)[1]


def _for_a_copy_of_this_folder(script: Sequence[str], is_module: bool) -> list[str]:
    target, *rest = command_words(list(script))
    path = Path(os.path.abspath(target))
    if not is_module:
        target = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
    return ["--", target, *rest]
