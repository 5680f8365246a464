"""A run on joined hosts. Host 0 waits for the others and supervises; they serve it, and end as the run does."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import queue
import signal
import socket
import time
from collections.abc import Iterator

from trainwire._agent.protocol.events import HostSignalled, Interrupt, Output
from trainwire._agent.worker.jobs import Job
from trainwire._background import Notify, in_background
from trainwire._errors import ControllerError, PreemptionError, TrainingFailedError
from trainwire._hosts.joined.agent import JoinedAgent, OwnSetup
from trainwire._hosts.joined.calling import FIRST_NOTICE_S, NOTICE_EVERY_S, settle_role
from trainwire._hosts.joined.leader import Leader
from trainwire._hosts.joined.member import Member
from trainwire._hosts.joined.messages import Goodbye, RunHello, RunId
from trainwire._hosts.joined.provider import JoinedProvider
from trainwire._hosts.joined.untrusted import UntrustingAgent
from trainwire._hosts.launchers.job import Rendezvous, RendezvousError
from trainwire._hosts.provider import EngineChoice, Software
from trainwire._hosts.remote.provider import compare_versions
from trainwire._link.connection import check_tls
from trainwire._net.explain.verdict import judge
from trainwire._net.explain.words import listing, printable
from trainwire._net.report import Finding, Report
from trainwire._run.config import RunConfig
from trainwire._run.storage.paths import locate
from trainwire._run.storage.result import Result, holds_run, open_store
from trainwire._run.storage.run_directory import DEFAULT_STORAGE
from trainwire._run.view.console import Console
from trainwire._supervisor.joined.host import TO_RUN_ALONE, HostCommand
from trainwire._supervisor.run import run_job
from trainwire._supervisor.signals import SignalCatcher

_LAST_CALL_S = 10.0
_LAST_WORDS_S = 1.0
_MAX_OUTCOME = 20_000


def run_joined(command: HostCommand) -> Result:
    if command.group.secret:
        check_tls()
    with contextlib.closing(Console()) as console:
        if command.config.worker_runtime_env.keys() - {"env_vars"}:
            console.notify("warning: each host keeps the Python and the packages that its command has started with")
        try:
            rendezvous, listener = settle_role(command.rendezvous, console.notify)
            if rendezvous.rank:
                return _follow(command, rendezvous, console)
            with listener or contextlib.nullcontext():
                return _lead(command, rendezvous, listener, console)
        except RendezvousError as error:
            raise ControllerError(_explain(error.finding)) from None


def _explain(finding: Finding) -> str:
    return str(judge(Report("gloo", (), aborted=finding)).error())


def _lead(command: HostCommand, rendezvous: Rendezvous, listener: socket.socket | None, console: Console) -> Result:
    if not command.job:
        raise ValueError("the script is missing on host 0, from which the other hosts would get it.")
    with contextlib.closing(Leader(rendezvous, command.hello(rendezvous), listener, console.notify)) as leader:
        provider = JoinedProvider(leader, command.own_setup(command.job))
        provider.notify = console.notify
        with _telling_members(leader, signals := SignalCatcher()), signals:
            signals.start(command.config.failure_config.signals_to_handle)
            _gather(command, leader, provider, signals)
            _compare_versions(command, leader, command.job)
            _compare_code(command, leader)
            run = leader.earlier_run or RunId.new()
            leader.begin(run)
            config, choice = command.config, EngineChoice("local", "", (leader.own.name,))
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


def _gather(command: HostCommand, leader: Leader[RunHello], provider: JoinedProvider, signals: SignalCatcher) -> None:
    def can_take_workers(members: int) -> bool:
        may_start = bool(members or command.group.is_asked_for)
        return may_start and provider.has_room(command.scaling, command.inputs.unspecified)

    def check_signals() -> None:
        if signals.caught and command.group.size > 1:
            raise ControllerError("Host 0 got a signal while it waited for the others.")

    members = leader.gather(can_take_workers, _LAST_CALL_S, check_signals).values()
    if leader.own.command and any(member.hello.command not in ("", leader.own.command) for member in members):
        raise ValueError(
            "the hosts run different commands, so it is unclear whether they form one run. For one run, pass --nnodes "
            f"or set TRAINWIRE_SECRET. {TO_RUN_ALONE}"
        )


def _is_stored(config: RunConfig) -> bool:
    place = locate(config.storage_path or DEFAULT_STORAGE, config.storage_filesystem, "storage_path") / str(config.name)
    return holds_run(open_store(place.path, place.filesystem))


def _comeback_s(command: HostCommand) -> float:
    return command.timeout_s if command.group.may_return else command.scaling.placement_timeout_s or _LAST_CALL_S


def _compare_versions(command: HostCommand, leader: Leader[RunHello], job: Job) -> None:
    hellos = [leader.own, *(member.hello for member in leader.present.values())]
    facts = {printable(hello.name): hello.facts for hello in hellos}
    software = Software(job.framework.needed_module(), advice="Start all hosts with the same.")
    python = job.python_version if command.group.secret else ""
    compare_versions(facts, software, python, lambda text: leader.notify(printable(text)))


def _compare_code(command: HostCommand, leader: Leader[RunHello]) -> None:
    unlike = {f"host {rank}": command.code_unlike(member.hello) for rank, member in leader.present.items()}
    if names := sorted(set[str]().union(*unlike.values())):
        hosts = listing([host for host in unlike if unlike[host]])
        text = f"warning: each host runs its own copy, and {listing(names)} on {hosts} is not as on host 0"
        leader.notify(printable(text))


@contextlib.contextmanager
def _telling_members(leader: Leader[RunHello], signals: SignalCatcher) -> Iterator[None]:
    """A leader that SIGTERM ends says nothing, since its platform may start it again."""
    try:
        yield
    except KeyboardInterrupt:
        leader.say_goodbye(Goodbye("interrupted"))
        raise
    except RendezvousError as error:
        leader.say_goodbye(Goodbye("failed", finding=error.finding))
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


def _follow(command: HostCommand, rendezvous: Rendezvous, console: Console) -> Result:
    def show(rank: int | None, output: Output) -> None:
        if not (output.transient or command.group.merges_output):
            console.show(socket.gethostname() if rank is None else f"rank {rank}", output)

    def begin(run: RunId) -> None:
        own.run_name = command.name_of(run)

    # As on Ray, a training function and its config are the driver's, wherever they may travel.
    is_own = command.job and (command.job.prefers_own_copy or not command.group.secret)
    own = dataclasses.replace(command.own_setup(command.job if is_own else None), show=show)
    start_agent = functools.partial((JoinedAgent if command.group.secret else UntrustingAgent).serve, own)
    member = Member(rendezvous, command.hello(rendezvous), start_agent, console.notify, begin)
    limits = command.config.failure_config
    with SignalCatcher() as signals, contextlib.closing(member):
        signals.start(limits.signals_to_handle)
        following = in_background(member.follow, limits.outage_timeout_s)
        following.add_done_callback(signals.inbox.put)
        while not (following.done() or signals.caught):
            with contextlib.suppress(queue.Empty):
                signals.inbox.get(timeout=0.1)
        if signals.caught:
            number = signals.terminated_by or signal.SIGINT
            console.notify(f"got {signal.Signals(number).name}, and passes it on to the workers here")
            _pass_on_signal(member, own, number, limits._save_limit_s, console.notify)
    if signals.caught:  # process 1 of a container outlives its own SIGTERM
        raise PreemptionError("This host has left the run: it got a signal.")
    goodbye = following.result()
    text = _explain(goodbye.finding) if goodbye.finding else printable(goodbye.text)
    # Where the platform shows all hosts' output as one, host 0 has printed all of it.
    _raise_unless_finished(goodbye, text.partition("\n")[0] if command.group.merges_output else text)
    console.notify("finished")
    return _result_seen_here(command, own.run_name)


def _pass_on_signal(member: Member, own: OwnSetup, number: int, limit_s: float, notify: Notify) -> None:
    """Host 0 ends the workers once they have saved."""
    in_background(member.say_leaving)
    if not ((server := member.server) and (ranks := list(own.pids))):
        return
    server.tell([(rank, Interrupt() if number == signal.SIGINT else HostSignalled(number)) for rank in ranks])
    began, notice_at = time.monotonic(), FIRST_NOTICE_S
    while own.pids and member.server is server:
        if (waited := time.monotonic() - began) >= limit_s:
            notify(f"warning: ending the workers here, which have had {limit_s:g} s (--shutdown-timeout)")
            return
        if waited >= notice_at:
            notice_at += NOTICE_EVERY_S
            limit = f"for up to {limit_s - waited:.0f} s (--shutdown-timeout)"
            notify(f"waiting for the workers here to save, {limit}; a second signal ends them now")
        time.sleep(0.05)
    time.sleep(_LAST_WORDS_S)


def _result_seen_here(command: HostCommand, name: str) -> Result:
    place = (
        locate(command.config.storage_path or DEFAULT_STORAGE, command.config.storage_filesystem, "storage_path") / name
    )
    if command.job and command.job.has_result:
        with contextlib.suppress(RuntimeError, OSError):
            return Result.from_path(place.path, place.filesystem)
    return Result(metrics=None, checkpoint=None, path=place.path)


def _raise_unless_finished(goodbye: Goodbye, text: str) -> None:
    match goodbye.outcome:
        case "interrupted":
            raise KeyboardInterrupt
        case "invalid":
            raise ValueError(f"on host 0: {text}")
        case "refused" | "taken":
            raise ValueError(f"host 0 turns this host away: {text}")
        case "preempted":
            raise PreemptionError(text)
        case "failed":
            raise TrainingFailedError(text)
