"""Host 0: it waits for the others, supervises the run, and tells them how that has ended."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
import time
from collections.abc import Iterator

from trainwire._agent.worker.jobs import Job
from trainwire._errors import ControllerError, PreemptionError
from trainwire._hosts.joined.leader import Leader
from trainwire._hosts.joined.messages import Goodbye, RunId
from trainwire._hosts.joined.provider import JoinedProvider
from trainwire._hosts.provider import EngineChoice, Software
from trainwire._hosts.remote.provider import compare_versions
from trainwire._net.explain.words import listing, printable
from trainwire._run.config import RunConfig
from trainwire._run.config.checks import spell
from trainwire._run.storage.paths import locate
from trainwire._run.storage.result import Result, holds_run, open_store
from trainwire._run.storage.run_directory import DEFAULT_STORAGE
from trainwire._run.view.console import Console
from trainwire._supervisor.joined.command import TO_RUN_ALONE, HostCommand
from trainwire._supervisor.run import run_job
from trainwire._supervisor.signals import SignalCatcher

_LAST_CALL_S = 10.0
_FIRST_NOTICE_S = 3.0
_NOTICE_EVERY_S = 30.0
_MAX_OUTCOME = 20_000


def lead(command: HostCommand, listener: socket.socket | None, console: Console) -> Result:
    if not command.job:
        raise ValueError("the script is missing on host 0, from which the other hosts would get it.")
    with contextlib.closing(Leader(command.group, command.hello(), listener, console.notify)) as leader:
        provider = JoinedProvider(leader, command.own_setup(command.job))
        provider.notify = console.notify
        with _telling_members(leader, signals := SignalCatcher()), signals:
            signals.start(command.config.failure_config.signals_to_handle)
            _gather(command, leader, provider, signals)
            _compare_versions(command, leader, command.job)
            _compare_code(command, leader)
            run = leader.earlier_run or RunId.new()
            leader.begin(run)
            config, choice = command.config, EngineChoice("local", "", (leader.own.facts.name,))
            if command.group.size > 1:
                config = dataclasses.replace(config, name=command.name_of(run))
                choice = EngineChoice("joined", command.group.source, provider.names)
                if leader.earlier_run and not _is_stored(config):
                    console.notify(
                        f"warning: {config.name} starts from the beginning, since its directory was lost with host 0. "
                        "Put --storage-path on a volume or in a bucket that outlasts the host."
                    )
            scaling = dataclasses.replace(command.scaling, placement_timeout_s=_comeback_s(command))
            inputs = dataclasses.replace(command.inputs, provided=(choice, provider))
            return run_job(
                command.job, command.scaling if command.group.size == 1 else scaling, config, inputs, signals
            )


def _gather(command: HostCommand, leader: Leader, provider: JoinedProvider, signals: SignalCatcher) -> None:
    """Waits for all hosts, or for a last call once those that are here can take the workers."""
    group, began = command.group, time.monotonic()
    notice_at, enough_at, seen = _FIRST_NOTICE_S, None, -1
    while len(present := leader.present) < group.size - 1:
        if signals.caught:
            raise ControllerError("Host 0 got a signal while it waited for the others.")
        waited = time.monotonic() - began
        if len(present) != seen:
            may_start = bool(present or group.is_asked_for) and provider.has_room(
                command.scaling, command.inputs.unspecified
            )
            seen, enough_at = len(present), waited if may_start else None
        if enough_at is not None and waited >= min(enough_at + _LAST_CALL_S, command.timeout_s):
            break
        absent = [f"host {rank}" for rank in range(1, group.size) if rank not in present]
        missing = f"{listing(absent)} to join on port {group.port}"
        advice = f" {TO_RUN_ALONE}" if group.source and not leader.seats else ""
        if waited >= command.timeout_s:
            raise ControllerError(
                f"Waited {command.timeout_s:g} s in vain for {missing} ({spell('placement_timeout_s')}). Start the "
                f"same command on every host, and let that port through.{advice}"
            )
        if waited >= notice_at:
            notice_at = waited + _NOTICE_EVERY_S
            limit_s = command.timeout_s if enough_at is None else enough_at + _LAST_CALL_S
            leader.notify(f"waiting up to {limit_s - waited:.0f} s for {missing}{advice and '.'}{advice}")
        time.sleep(0.02)
    if leader.own.command and any(seat.hello.command not in ("", leader.own.command) for seat in present.values()):
        raise ValueError(
            "the hosts run different commands, so it is unclear whether they form one run. For one run, pass --nnodes "
            f"or set TRAINWIRE_SECRET. {TO_RUN_ALONE}"
        )


def _is_stored(config: RunConfig) -> bool:
    place = locate(config.storage_path or DEFAULT_STORAGE, config.storage_filesystem, "storage_path") / str(config.name)
    return holds_run(open_store(place.path, place.filesystem))


def _comeback_s(command: HostCommand) -> float:
    return command.timeout_s if command.group.may_return else command.scaling.placement_timeout_s or _LAST_CALL_S


def _compare_versions(command: HostCommand, leader: Leader, job: Job) -> None:
    hellos = [leader.own, *(seat.hello for seat in leader.present.values())]
    facts = {printable(hello.facts.name): hello.facts for hello in hellos}
    software = Software(job.framework.needed_module(), advice="Start all hosts with the same.")
    python = job.python_version if command.group.secret else ""
    compare_versions(facts, software, python, lambda text: leader.notify(printable(text)))


def _compare_code(command: HostCommand, leader: Leader) -> None:
    unlike = {f"host {rank}": command.code_unlike(seat.hello) for rank, seat in leader.present.items()}
    if names := sorted(set[str]().union(*unlike.values())):
        hosts = listing([host for host in unlike if unlike[host]])
        text = f"warning: each host runs its own copy, and {listing(names)} on {hosts} is not as on host 0"
        leader.notify(printable(text))


@contextlib.contextmanager
def _telling_members(leader: Leader, signals: SignalCatcher) -> Iterator[None]:
    """A leader that SIGTERM ends says nothing, since its platform may start it again."""
    try:
        yield
    except KeyboardInterrupt:
        leader.say_goodbye(Goodbye("interrupted"))
        raise
    except BaseException as error:
        if not signals.terminated_by:
            text = str(error)[:_MAX_OUTCOME].encode(errors="replace").decode()
            if isinstance(error, PreemptionError):  # so that every host exits with 75
                leader.say_goodbye(Goodbye("preempted", text))
            else:
                leader.say_goodbye(Goodbye("invalid" if isinstance(error, ValueError) else "failed", text))
        raise
    leader.say_goodbye(Goodbye("finished"))
