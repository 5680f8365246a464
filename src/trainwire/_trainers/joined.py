"""Runs a job together with the hosts that have started the same command. Host 0 supervises, and the others follow."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import hashlib
import os
import queue
import re
import secrets
import signal
import socket
import sysconfig
import time
from collections.abc import Iterator

from trainwire._agent.stdio import describe_host
from trainwire._background import in_background
from trainwire._config import RunConfig, ScalingConfig
from trainwire._config.flags import spell
from trainwire._config.group import HostGroup
from trainwire._errors import ControllerError, TrainingFailedError
from trainwire._hosts.joined.agent import OwnSetup
from trainwire._hosts.joined.leader import Leader
from trainwire._hosts.joined.member import Member
from trainwire._hosts.joined.messages import MAX_WORKERS_ON_HOST, Goodbye, Hello, RunId
from trainwire._hosts.joined.provider import JoinedProvider
from trainwire._hosts.joined.wire import check_tls
from trainwire._hosts.local import this_machine
from trainwire._hosts.provider import Software
from trainwire._hosts.remote.versions import compare_versions
from trainwire._hosts.select import EngineChoice
from trainwire._launchers.job import whole_number
from trainwire._net.explain.words import listing, printable
from trainwire._net.names import LOOKUP_S, resolve
from trainwire._net.probe import sockets
from trainwire._placement.model import Request
from trainwire._placement.plan import plan
from trainwire._protocol.events import Output
from trainwire._protocol.login import HostFacts
from trainwire._storage.paths import locate
from trainwire._storage.result import Result
from trainwire._storage.run_directory import DEFAULT_STORAGE
from trainwire._supervisor.context import Inputs
from trainwire._supervisor.placer import DEFAULT_TIMEOUT_S
from trainwire._supervisor.run import run_job
from trainwire._supervisor.signals import SignalCatcher
from trainwire._trainers.platform import stay_alone
from trainwire._view.console import Console
from trainwire._worker.process import Job

_UNCERTAIN_S = 20.0  # platforms that may start the command on one host only do start all their hosts at once
_LAST_CALL_S = 10.0
_FIRST_NOTICE_S = 3.0
_NOTICE_EVERY_S = 30.0
_MAX_OUTCOME = 20_000


class _SeparateRunsError(Exception):
    """The hosts turn out not to form one run. The text says why."""


@dataclasses.dataclass(frozen=True)
class JoinedRun:
    group: HostGroup
    command: str  # what tells this job from another: the script and its arguments
    job: Job | None  # None: the script is not here, and comes from host 0
    scaling: ScalingConfig
    config: RunConfig
    inputs: Inputs

    def run(self) -> Result:
        if not self.group.is_certain and not plan(Request.of(self.scaling), [this_machine(self.scaling.use_gpu)]):
            return dataclasses.replace(self, group=dataclasses.replace(self.group, is_certain=True)).run()
        if self.group.secret:
            check_tls()
        with contextlib.closing(Console()) as console:
            if self.config.worker_runtime_env.keys() - {"env_vars"}:
                console.notify("warning: each host keeps the Python and the packages that its command has started with")
            try:
                with self._listening() as (is_leader, listener):
                    return self._lead(listener, console) if is_leader else self._follow(console)
            except _SeparateRunsError as error:
                console.notify(
                    f"warning: {error}, so this host runs alone. To insist on one run, set TRAINWIRE_SECRET."
                )
        assert self.job
        stay_alone()
        if self.group.workers and "workers" in self.inputs.left_open:
            return dataclasses.replace(self, group=HostGroup("", workers=self.group.workers)).run()
        return run_job(self.job, self.scaling, self.config, self.inputs)

    @contextlib.contextmanager
    def _listening(self) -> Iterator[tuple[bool, socket.socket | None]]:
        """Of hosts without a rank, the first to listen at the leader's address leads."""
        group, listener = self.group, None
        if group.size > 1 and (group.rank == 0 or (group.rank is None and self._has_leaders_address())):
            try:
                listener = sockets.listen_everywhere(group.port)
            except OSError as error:
                if group.rank == 0 or error.errno != errno.EADDRINUSE:
                    problem = f"cannot listen on port {group.port} for the other hosts: {os.strerror(error.errno or 0)}"
                    if not group.is_asked_for:
                        raise _SeparateRunsError(problem) from None
                    raise ValueError(f"{problem}. Give all hosts another --master-port.") from None
        with listener or contextlib.nullcontext(), sockets.more_open_files() if listener else contextlib.nullcontext():
            yield group.size == 1 or listener is not None, listener

    def _has_leaders_address(self) -> bool:
        """A pod's name resolves only some time after its start, and may then lead to a service's address."""
        address = self.group.address
        if address.partition(".")[0].lower() == socket.gethostname().partition(".")[0].lower():
            return True
        return any(map(sockets.can_bind, resolve(address, LOOKUP_S) or ()))

    def _lead(self, listener: socket.socket | None, console: Console) -> Result:
        if not self.job:
            raise ValueError("the script is missing on host 0, from which the other hosts would get it.")
        with contextlib.closing(Leader(self.group, self._hello(), listener, console.notify)) as leader:
            provider = JoinedProvider(leader, self._own_setup(self.job))
            provider.notify = console.notify
            with _telling_members(leader, signals := SignalCatcher()), signals:
                signals.start()
                self._gather(leader, provider, signals)
                self._compare_versions(leader, self.job)
                run = leader.earlier_run or RunId.new()
                leader.begin(run)
                config, choice = self.config, EngineChoice("local", "", (leader.own.facts.name,))
                if self.group.size > 1:
                    config = dataclasses.replace(config, name=self._name_of(run))
                    choice = EngineChoice("joined", self.group.source, provider.names)
                scaling = dataclasses.replace(self.scaling, placement_timeout_s=self._comeback_s)
                inputs = dataclasses.replace(self.inputs, provided=(choice, provider))
                return run_job(self.job, self.scaling if self.group.size == 1 else scaling, config, inputs, signals)

    def _gather(self, leader: Leader, provider: JoinedProvider, signals: SignalCatcher) -> None:
        """Waits for all hosts, or for a last call once those that are here can take the workers."""
        group, began = self.group, time.monotonic()
        notice_at, enough_at, seen = _FIRST_NOTICE_S, None, -1
        while len(present := leader.present) < group.size - 1:
            if signals.caught:
                raise ControllerError("Host 0 got a signal while it waited for the others.")
            waited = time.monotonic() - began
            if len(present) != seen:
                may_start = bool(present or group.is_asked_for) and provider.has_room(
                    self.scaling, self.inputs.left_open
                )
                seen, enough_at = len(present), waited if may_start else None
            if enough_at is not None and waited >= min(enough_at + _LAST_CALL_S, self._timeout_s):
                break
            if not (group.is_certain or leader.seats) and waited >= self._uncertain_s:
                raise _SeparateRunsError("no other host has started this command")
            absent = [f"host {rank}" for rank in range(1, group.size) if rank not in present]
            missing = f"{listing(absent)} to join on port {group.port}"
            if waited >= self._timeout_s:
                raise ControllerError(
                    f"Waited {self._timeout_s:g} s in vain for {missing} ({spell('placement_timeout_s')}). Start the "
                    "same command on every host, and let that port through. `--engine local` runs on this host alone."
                )
            if waited >= notice_at:
                notice_at = waited + _NOTICE_EVERY_S
                limit_s = self._timeout_s if group.is_certain or leader.seats else self._uncertain_s
                limit_s = limit_s if enough_at is None else enough_at + _LAST_CALL_S
                leader.notify(f"waiting up to {limit_s - waited:.0f} s for {missing}")
            time.sleep(0.02)
        if leader.own.command and any(seat.hello.command not in ("", leader.own.command) for seat in present.values()):
            raise _SeparateRunsError("the hosts run different commands")

    def _compare_versions(self, leader: Leader, job: Job) -> None:
        hellos = [leader.own, *(seat.hello for seat in leader.present.values())]
        facts = {printable(hello.facts.name): hello.facts for hello in hellos}
        software = Software(job.framework.needed_module(), advice="Start all hosts with the same.")
        python = sysconfig.get_python_version() if self.group.secret and not job.is_script else ""
        compare_versions(facts, software, python, lambda text: leader.notify(printable(text)))

    def _follow(self, console: Console) -> Result:
        def show(rank: int | None, output: Output) -> None:
            if not (output.transient or self.group.merges_output):
                console.show(socket.gethostname() if rank is None else f"rank {rank}", output)

        # As on Ray, a training function and its config are the driver's, wherever they may travel.
        is_own = self.job and (self.job.is_script or not self.group.secret)
        own = dataclasses.replace(self._own_setup(self.job if is_own else None), show=show)
        member = Member(self.group, self._hello(), own, console.notify, self._name_of)
        first_wait_s = self._timeout_s if self.group.is_certain else self._uncertain_s
        with SignalCatcher() as signals, contextlib.closing(member):
            signals.start()
            following = in_background(member.follow, first_wait_s, self.config.failure_config.outage_timeout_s)
            following.add_done_callback(signals.inbox.put)
            while not (following.done() or signals.caught):
                with contextlib.suppress(queue.Empty):
                    signals.inbox.get(timeout=0.1)
            if signal.SIGTERM in signals.caught:
                console.notify("got SIGTERM, and passes it on to the workers here")
                member.hand_over()
        if signals.caught:  # process 1 of a container outlives its own SIGTERM
            raise ControllerError("This host has left the run: it got SIGTERM.")
        if following.exception() and not (self.group.is_certain or member.has_joined):
            raise _SeparateRunsError("host 0 has not started this command")
        goodbye = following.result()
        if goodbye.outcome in ("refused", "taken") and not (self.group.is_asked_for or member.has_joined):
            raise _SeparateRunsError("host 0 is busy with another job")
        if self.group.merges_output:  # host 0 has printed all of it
            goodbye = Goodbye(goodbye.outcome, goodbye.text.partition("\n")[0])
        _raise_unless_finished(goodbye)
        console.notify("finished")
        return self._result_seen_here(own.run_name)

    def _result_seen_here(self, name: str) -> Result:
        place = (
            locate(self.config.storage_path or DEFAULT_STORAGE, self.config.storage_filesystem, "storage_path") / name
        )
        if self.job and not self.job.is_script:
            with contextlib.suppress(RuntimeError, OSError):
                return Result.from_path(place.path, place.filesystem)
        return Result(metrics=None, checkpoint=None, path=place.path)

    @property
    def _timeout_s(self) -> float:
        return self.scaling.placement_timeout_s or DEFAULT_TIMEOUT_S

    @property
    def _comeback_s(self) -> float:
        return self._timeout_s if self.group.may_return else self.scaling.placement_timeout_s or _LAST_CALL_S

    @property
    def _uncertain_s(self) -> float:
        return self.scaling.placement_timeout_s or _UNCERTAIN_S

    @property
    def _digest(self) -> str:
        return hashlib.sha256(os.fsencode(self.command)).hexdigest()

    def _name_of(self, run: RunId) -> str:
        """A platform's job may run several commands, and none must resume from another's checkpoint."""
        if self.config.name or not self.group.names_run:
            return self.config.name or run.name
        job = re.sub(r"[^\w.-]+", "-", self.group.job)[:150].lstrip(".")
        return f"{job}-{self._digest[:6]}"

    def _own_setup(self, job: Job | None) -> OwnSetup:
        return OwnSetup(
            job,
            self.config.worker_runtime_env.get("env_vars") or {},
            sees_all_gpus=bool(self.group.workers) and "gpus" in self.inputs.left_open,
            metadata=self.inputs.metadata,
            storage_path=self.config.storage_path,
        )

    def _hello(self) -> Hello:
        group, facts = self.group, describe_host()
        command = "" if group.is_asked_for else self._digest
        is_open = "workers" in self.inputs.left_open and not self.scaling.workers_per_host
        slots = _slots(group.workers, facts) if is_open else 0
        process = secrets.token_hex(8)
        return Hello(group.size, group.rank, group.job, command, process, facts, slots, bool(self.job))


def _slots(workers: str, facts: HostFacts) -> int:
    """As torchrun reads --nproc-per-node."""
    word = workers.strip().lower()
    if word == "gpu" and not facts.gpus:
        raise ValueError("--nproc-per-node is gpu, but this host has no GPU.")
    if word in ("gpu", "auto") and facts.gpus:
        return len(facts.gpus)
    if word in ("cpu", "auto"):
        return max(1, int(facts.cpus))
    if word and not word.isdecimal():
        raise ValueError(f"--nproc-per-node is {workers!r}, not a number, gpu, cpu or auto.")
    return whole_number(word, "--nproc-per-node", 1, MAX_WORKERS_ON_HOST) if word else 0


@contextlib.contextmanager
def _telling_members(leader: Leader, signals: SignalCatcher) -> Iterator[None]:
    """A leader that SIGTERM ends says nothing, since its platform may start it again."""
    try:
        yield
    except _SeparateRunsError as error:
        leader.say_goodbye(Goodbye("separate", str(error)))
        raise
    except KeyboardInterrupt:
        leader.say_goodbye(Goodbye("interrupted"))
        raise
    except Exception as error:
        if signal.SIGTERM not in signals.caught:
            text = str(error)[:_MAX_OUTCOME].encode(errors="replace").decode()
            leader.say_goodbye(Goodbye("invalid" if isinstance(error, ValueError) else "failed", text))
        raise
    leader.say_goodbye(Goodbye("finished"))


def _raise_unless_finished(goodbye: Goodbye) -> None:
    text = printable(goodbye.text)
    match goodbye.outcome:
        case "separate":
            raise _SeparateRunsError(text)
        case "interrupted":
            raise KeyboardInterrupt
        case "invalid":
            raise ValueError(f"on host 0: {text}")
        case "refused" | "taken":
            raise ValueError(f"host 0 turns this host away: {text}")
        case "failed":
            raise TrainingFailedError(text)
