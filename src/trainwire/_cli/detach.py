"""Runs that go on without a terminal: `run --detach` leaves one, `attach` follows it, and `stop` ends it."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainwire._cli.options import command_words, notify, torchrun_flags, without_options
from trainwire._cli.results import pull_at_end
from trainwire._cli.runs import add_run_options, log_of, record_of, say
from trainwire._run.config import RunConfig, ScalingConfig
from trainwire._run.config.hosts import DETACHED_VARIABLE

if TYPE_CHECKING:
    from trainwire._supervisor.context import Inputs
    from trainwire._supervisor.detached_record import DetachedRecord

_FOR_THE_CLIENT = ("--hosts", "--hostfile", "--python", "--requirements", "--env", "--engine", "--exclude")
_FOR_THE_SNAPSHOT = ("--env-file", "--include", "--code-from")
_HAS_FAILED = 3
_LAST_LINES = 20
_PROGRESS_EVERY_S = 30.0
_MARK = b"trainwire-archive\n"
_MENTION_EVERY_S = 30.0


def detach(
    arguments: argparse.Namespace, typed: Sequence[str], scaling: ScalingConfig, config: RunConfig, inputs: Inputs
) -> int:
    from trainwire._cli.script_job import job_of
    from trainwire._hosts.remote.provider import RemoteProvider
    from trainwire._hosts.select import choose_engine, make_provider
    from trainwire._run.storage.run_directory import new_run_name
    from trainwire._supervisor.detach import detach_here, detach_over_ssh
    from trainwire._supervisor.run import needs_of

    if arguments.tunnel:
        raise ValueError("--tunnel cannot go with --detach: the hosts of a detached run must reach the first directly.")
    config, script = replace(config, name=config.name or new_run_name()), arguments.command
    options = [f"--name={config.name}", *typed]
    choice = choose_engine(config.engine, config.hosts)
    if choice.name == "ssh":
        if flags := torchrun_flags(arguments):
            raise ValueError(f"--{next(iter(flags))} cannot go with --detach and --hosts. Use --workers-per-host.")
        storage = os.fspath(config.storage_path or "~")
        if storage[0] not in "/~" and "://" not in storage:
            raise ValueError("with --detach, --storage-path is on the first host, so begin it with / or a quoted ~.")
        job = job_of(command_words(script), arguments, inputs.selection.own_code)
        provider = make_provider(choice, needs_of(job, scaling, config), notify)
        assert isinstance(provider, RemoteProvider)
        options = without_options(options, [*_FOR_THE_CLIENT, *_FOR_THE_SNAPSHOT])
        script = _for_a_copy_of_this_folder(script, arguments.is_module)
        is_newer_here = not record_of(argparse.Namespace(name=config.name, storage_path=arguments.storage_path))
        news = detach_over_ssh(provider, options, script, scaling, config, inputs, is_newer_here, notify)
    else:
        take_back(arguments)
        news = detach_here([*options, *script], config)
    if news.exit_code is None:
        run = shlex.quote(news.folder if choice.name != "ssh" and config.storage_path else config.name or "")
        notify(f"detached. `trainwire attach {run}` follows it, and `trainwire stop {run}` ends it.")
    return news.exit_code or 0


def take_back(arguments: argparse.Namespace) -> None:
    """Before a run starts here under the name of one that was left on another host, so that it resumes from that."""
    from trainwire._supervisor.detached_record import file_of

    if not arguments.name or "://" in (arguments.storage_path or "") or DETACHED_VARIABLE in os.environ:
        return
    if not (record := record_of(arguments)) or not record.copy_to:
        return
    if not (status := record.status()):
        raise ValueError(
            f"the run was left on {record.host}, which does not tell of it now. To start it without what it has stored "
            f"there, delete {file_of(record.name)}, and use `trainwire run`."
        )
    if status["state"] == "running":
        raise ValueError(f"the run is going on at {record.host}. Follow it with `trainwire attach`, or stop it first.")
    _bring_here(record)


def _for_a_copy_of_this_folder(script: Sequence[str], is_module: bool) -> list[str]:
    from trainwire._cli.command_job import is_installed

    target, *rest = command_words(list(script))
    path = Path(os.path.abspath(target))
    if not is_module and path.exists() and not is_installed(path):
        target = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
    return ["--", target, *rest]


def add_attach(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)
    parser.add_argument("--failure-code", type=int, default=1, help=argparse.SUPPRESS)
    parser.set_defaults(run=_attach)


def _attach(arguments: argparse.Namespace) -> int:
    """Follows a run that is going on elsewhere, such as one started with --detach, and exits as it ends. Ctrl-C leaves
    it running. A run that has ended on another host is then copied to this one, with its results."""
    try:
        if not (record := record_of(arguments)):
            return 0 if _follow(log_of(arguments)) else int(arguments.failure_code)
        # A traceback there exits with 1 too, so the end of a run that has failed is told by a code of its own.
        if (code := record.run_trainwire("attach", [f"--failure-code={_HAS_FAILED}"])) in (0, _HAS_FAILED):
            home = record.client_folder if not _bring_here(record) else Path(record.copy_to)
            pull_at_end(home)
        return 1 if code == _HAS_FAILED else code
    except KeyboardInterrupt:
        notify("detached; the run goes on")
        raise


def _follow(log: Path) -> bool:
    """Returns whether the run has finished."""
    from trainwire._run.view import console, words
    from trainwire._run.view.history import History, transcript

    history, due = History(log), 0.0
    for line in transcript(history, (), follow=True, tail=_LAST_LINES):
        if line is not None:
            say(line)
        elif history.latest.is_live and time.monotonic() >= due:
            due = time.monotonic() + _PROGRESS_EVERY_S
            notify(console.progress_line(history.latest))
    if history.latest.state == "dead":
        notify(words.inert(f"the driver: {words.driver(history.latest)}"))
    elif history.latest.error:
        print(words.inert(history.latest.error), file=sys.stderr)
    return history.latest.state == "finished"


def _bring_here(record: DetachedRecord) -> bool:
    """Returns whether it is here now."""
    from trainwire._run.storage.run_directory import CLIENT_FILES
    from trainwire._supervisor.detached_record import COPY_MARK, file_of

    target, there = Path(record.copy_to), f"{record.host}:{record.folder}"
    if not record.copy_to:
        return False
    if target.exists() and not _is_untouched_copy(target, COPY_MARK):
        notify(f"the run directory is {there}. {target} is left as it is, and is another unless the two share a disk.")
        return False
    notify(f"copying {there} to {target}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".copy-", dir=target.parent) as draft:
        archive, folder = Path(draft, "archive"), Path(draft, "run")
        folder.mkdir()
        with archive.open("wb") as output:
            script = 'printf "%s" "$0"; exec tar -C "$1" -cf - .'
            code = record.run(["sh", "-c", script, _MARK.decode(), record.folder], output)
        with archive.open("rb", buffering=0) as data:
            data.seek(data.read(1 << 20).find(_MARK) + len(_MARK))  # past what the login's start-up files print
            code = code or subprocess.run(["tar", "-C", folder, "-xf", "-"], stdin=data).returncode
        if code:
            notify(f"warning: the copy failed, and the run stays at {there}")
            return False
        for name in CLIENT_FILES:
            (folder / name).unlink(missing_ok=True)
            if (record.client_folder / name).exists():
                shutil.copy2(record.client_folder / name, folder)
        (folder / COPY_MARK).touch()
        if target.exists():
            os.rename(target, Path(draft, "earlier"))
        os.rename(folder, target)
    file_of(record.name).unlink()
    shutil.rmtree(record.client_folder, ignore_errors=True)
    return True


def _is_untouched_copy(folder: Path, mark: str) -> bool:
    """Whether an earlier `attach` made it, and nothing in it has changed since."""
    from trainwire._run.storage.run_directory import PULL_LOCK_FILE, RESULTS_FILE, SUMMARY_FILE

    if not (folder / mark).exists():
        return False
    copied_at = (folder / mark).stat().st_mtime
    by_readers = (mark, SUMMARY_FILE, RESULTS_FILE, PULL_LOCK_FILE)
    return all(path.lstat().st_ctime <= copied_at for path in folder.rglob("*") if path.name not in by_readers)


def add_stop(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)
    parser.set_defaults(run=_stop)


def _stop(arguments: argparse.Namespace) -> int:
    """Ends a run gently. Its workers get the time to save a checkpoint, and `trainwire resume` goes on from there."""
    from trainwire._run.storage.run_directory import STOP_REQUEST_FILE
    from trainwire._run.view.history import POLL_S, History

    if record := record_of(arguments):
        return record.run_trainwire("stop")
    history = History(log_of(arguments)).catch_up()
    run = history.latest
    if not run.may_be_live:
        notify(f"the run is not going on: it is {run.state}")
        return 0
    if run.start.host != socket.gethostname():
        raise ValueError(f"the run's driver is process {run.start.pid} on {run.start.host}, so stop it there")
    try:
        with contextlib.suppress(OSError):  # then it counts as pre-empted
            (history.folder / STOP_REQUEST_FILE).write_text(str(run.start.pid), encoding="utf-8")
        os.kill(run.start.pid, signal.SIGTERM)
    except OSError as error:
        raise ValueError(f"cannot signal the run's driver, process {run.start.pid}: {error.strerror}") from None
    mention_at = time.monotonic()
    while history.catch_up() and run.is_live:  # the run's own --shutdown-timeout limits this
        if time.monotonic() >= mention_at:
            mention_at += _MENTION_EVERY_S
            notify("waiting for the run to save and end; `trainwire stop` again ends it at once")
        time.sleep(POLL_S)
    notify(f"stopped; its latest checkpoint is {run.last_checkpoint.name}" if run.last_checkpoint else "stopped")
    return 0
