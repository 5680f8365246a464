"""Processes that the user's own launcher started join, check that they agree, and measure the network."""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, replace

import msgspec

from trainwire._agent.command.watched import CommandAgent
from trainwire._agent.server import AgentServer
from trainwire._background import Notify, in_background
from trainwire._hosts.joined.calling import settle_role
from trainwire._hosts.joined.commands import CommandProvider
from trainwire._hosts.joined.leader import Leader
from trainwire._hosts.joined.member import Member
from trainwire._hosts.joined.messages import CommandHello, Goodbye
from trainwire._hosts.launchers.job import ANY_RANK, LaunchedJob, LeaderIsHereError, RendezvousError, failure
from trainwire._hosts.launchers.tf_config import check_lists_agree
from trainwire._link.connection import check_tls
from trainwire._net.explain import codes
from trainwire._net.explain.words import printable
from trainwire._net.inventory import describe_host
from trainwire._net.report import Backend, NetworkSettings, Report, parse_ip
from trainwire._net.settings import PORTS_VARIABLE, forwarded_variables, own_settings
from trainwire._net.survey import REPLY_DEADLINE_S, survey
from trainwire._run.config import NetworkConfig
from trainwire._supervisor.agents import Agents, CallError, PlacedHost

TRAIN = "train"  # any other purpose is a style of the doctor's
_LAST_CALL_S = 30.0  # torchrun's own
_SAME_RANGE = " The default port follows from the range of ports, so give all the same range, or name a port."
_GPU_FILES = ("/dev/nvidia[0-9]*", "/dev/dri/renderD*")
_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

# Runs on rank 0, and gives what each rank is to take from the meeting.
Conclude = Callable[[CommandProvider, Agents, Report], Sequence[bytes]]


@dataclass(frozen=True)
class MeetingOptions:
    backend: Backend | None
    network: NetworkConfig
    timeout_s: float
    runs_collectives: bool = False


def launch_environ(network: NetworkConfig) -> dict[str, str]:
    """What to read the job from: its default port lies in the range, however that was given."""
    ports = network._settings().ports
    return {**os.environ, **({PORTS_VARIABLE: f"{ports[0]}-{ports[1]}"} if ports else {})}


class Meeting:
    """One process's part. Its connections last until `close`, so that watching the job needs no port of its own."""

    def __init__(self, job: LaunchedJob, options: MeetingOptions, purpose: str, notify: Notify) -> None:
        """Refuses a malformed setting before any host is kept waiting. It starts no thread, so a fork may follow."""
        forwarded_variables(os.environ)
        if job.rendezvous.secret:
            check_tls()
        self.job = job
        self.options = options
        self.hosts: CommandProvider | None = None  # on rank 0
        self.following: futures.Future[Goodbye] | None = None  # on any other, until the leader lets go
        self._given = options.network._settings()
        self._ports = own_settings(os.environ, self._given).ports
        advice = job.rendezvous.how_to_start + _SAME_RANGE * bool(self._ports)
        self._rendezvous = replace(job.rendezvous, timeout_s=options.timeout_s, how_to_start=advice)
        self._purpose = purpose
        self._notify = notify
        self._held = contextlib.ExitStack()
        self.agent = CommandAgent(self._given, may_check=options.runs_collectives)

    def hold(self, conclude: Conclude) -> bytes:
        """Returns this rank's share of the conclusion. Raises RendezvousError or AlreadyRunningError."""
        self._rendezvous, listener = settle_role(self._rendezvous, self._notify)
        if self._rendezvous.rank:
            with contextlib.suppress(LeaderIsHereError):
                return self._follow()
            self._rendezvous, listener = settle_role(replace(self._rendezvous, rank=0), self._notify)
        leader = Leader(self._rendezvous, self._hello(), listener, self._notify)
        self._held.callback(leader.close)
        try:
            return self._lead(leader, conclude)
        except RendezvousError as error:
            leader.say_goodbye(Goodbye("failed", finding=error.finding))
            raise

    def close(self) -> None:
        self._held.close()

    def _start_agent(self, probe_secret: bytes) -> AgentServer:
        return AgentServer(functools.partial(self.agent.connect, probe_secret))

    def _follow(self) -> bytes:
        member = Member(self._rendezvous, self._hello(), self._start_agent, self._notify)
        self._held.callback(member.close)
        member.ports, member.may_be_leader = self._ports, bool(self._ports) and self._rendezvous.rank == ANY_RANK
        self.following = in_background(member.follow)
        futures.wait([self.following, self.agent.outcome], return_when=futures.FIRST_COMPLETED)  # type: ignore[arg-type]
        if self.agent.outcome.done():
            member.outlast_silence()
            return self.agent.outcome.result()
        goodbye = self.following.result()
        if goodbye.finding:
            raise RendezvousError(goodbye.finding)
        headline = f"{self._rendezvous.label(0)} at {self._rendezvous.place} turns this host away"
        raise failure(codes.HOSTS_DISAGREE, headline, printable(goodbye.text), "Start no more hosts than the job has.")

    def _lead(self, leader: Leader[CommandHello], conclude: Conclude) -> bytes:
        rendezvous = self._rendezvous
        members = leader.gather(lambda count: 0 < rendezvous.enough <= count + 1, _LAST_CALL_S)
        server = self._start_agent(leader.probe_secret)
        self._held.callback(server.stop)
        self.hosts = hosts = CommandProvider(leader.own, server.channel, members, rendezvous.port)
        self._held.callback(hosts.close)
        _check_agreement(hosts.hellos)
        named = next((hello.backend for hello in hosts.hellos if hello.backend), None)
        backend = named or ("grpc" if self.job.is_tensorflow else None)
        if backend == "grpc":
            ports = tensorflow_ports(hosts, self.job)
            for host, ranks in enumerate(hosts.ranks_of_host):
                if rendezvous.tasks or not hosts.hellos[ranks[0]].has_range:
                    hosts.contacts[host] = replace(hosts.contacts[host], job_ports=tuple(ports[rank] for rank in ranks))
        agents = Agents(list(map(PlacedHost, hosts.look().nodes, hosts.clients)), REPLY_DEADLINE_S)
        try:
            outcomes = conclude(hosts, agents, survey(agents, backend, self._given))
        except (CallError, msgspec.DecodeError) as error:
            headline = "a host dropped out while the network was measured"
            fix = "See that host's output, and start the job again."
            raise failure(codes.HOST_MISSING, headline, printable(str(error)), fix) from None
        hosts.conclude(outcomes)
        return outcomes[0]

    def _hello(self) -> CommandHello:
        rendezvous, host = self._rendezvous, describe_host(NetworkSettings())
        # No one of these tells machines apart: clones share names, and containers share boot ids.
        # Link-local addresses come and go with containers.
        lasting = [address.ip for address in host.addresses if not parse_ip(address.ip).is_link_local]
        return CommandHello(
            size=rendezvous.size,
            rank=rendezvous.rank,
            job=rendezvous.job,
            name=host.name,
            process=secrets.token_hex(8),
            machine=_digest((host.network_stack, host.name, lasting)),
            devices=describe_devices(os.environ),
            purpose=self._purpose,
            backend=self.options.backend,
            tasks=tuple((task.label, task.host, task.port) for task in rendezvous.tasks),
            has_range=bool(self._ports),
            runs_collectives=self.options.runs_collectives,
        )


def tensorflow_ports(hosts: CommandProvider, job: LaunchedJob) -> list[int]:
    """By rank. A host that has a range takes others, unless TF_CONFIG lists them."""
    if job.rendezvous.tasks:
        return [task.port for task in job.rendezvous.tasks]
    return [job.rendezvous.port + hosts.ranks_of_host[host].index(rank) for rank, host in enumerate(hosts.host_of_rank)]


def describe_devices(environ: Mapping[str, str]) -> str:
    """Equal for processes that choose among the same GPUs, which two pods on one host's network may not."""
    # Slurm leaves the files of other tasks' GPUs in sight, and has the kernel refuse them.
    usable = [[path for path in sorted(glob.glob(files)) if os.access(path, os.R_OK)] for files in _GPU_FILES]
    lists = [environ.get(name, "") for name in _GPU_LISTS]
    count = min([len(usable[0] or usable[1]), *(len(text.split(",")) for text in lists if text)])
    container = 0
    if count < 2:  # with no GPUs to share out, each container is a node: it has files of its own to prepare
        with contextlib.suppress(OSError):
            container = os.stat("/proc/self/ns/pid").st_ino
    return _digest((usable, lists, container))


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _check_agreement(hellos: Sequence[CommandHello]) -> None:
    first = hellos[0]
    for hello in hellos:
        same_purpose = (hello.purpose == TRAIN) == (first.purpose == TRAIN)
        same_backend = len({hello.backend, first.backend} - {None}) <= 1
        if not (same_purpose and same_backend) or len(hello.tasks) != len(first.tasks):
            raise failure(
                codes.HOSTS_DISAGREE,
                f"{hello.name} and {first.name} run different commands",
                "One runs the doctor and the other a job, only one has TF_CONFIG, or their backends differ.",
                "Run the same command on every host.",
            )
        if hello.runs_collectives != first.runs_collectives:
            raise failure(
                codes.HOSTS_DISAGREE,
                f"only one of {hello.name} and {first.name} was given --collectives",
                "A host lends its devices to the check only if its own command asks for that.",
                "Run the same command on every host.",
            )
    check_lists_agree([hello.tasks for hello in hellos], [hello.name for hello in hellos])
