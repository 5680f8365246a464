"""A fixed list of hosts, each of which belongs to the run as a whole."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import math
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent import futures

from trainwire._agent.protocol.requests import AgentSettings, HostFacts
from trainwire._background import Notify, in_background
from trainwire._errors import ControllerError
from trainwire._hosts.placement import Cluster, Node, Request, Resources, plan
from trainwire._hosts.provider import SOFTWARE_KEYS, Gpus, HostProvider, Needs, Software, gpus_for
from trainwire._hosts.remote.session import LoginError, RemoteShell
from trainwire._link.channel import Stream
from trainwire._net.explain.words import listing
from trainwire._net.report import parse_ip
from trainwire._net.survey import Contact
from trainwire._run.config import ScalingConfig, resources_of
from trainwire._run.config.checks import read_small_file, spell
from trainwire._run.config.hosts import matching
from trainwire._run.config.variables import describe_unsent, offered_variables

_RETRY_S = 3.0
_QUICK_LOGIN_S = 1.5
_STOP_S = 6.0
_MAX_REASONS = 5
_MAX_REQUIREMENTS = 1 << 20


class RemoteProvider(HostProvider):
    """A subclass says how to get a shell on a host. A host that is released or lost is logged in to again."""

    runtime_env_keys = SOFTWARE_KEYS | {"env_vars"}
    default_python = ""  # where the user names neither a Python nor packages; empty has each host look for one
    inherits_variables = True  # the command on the host starts with the driver's, as under srun

    def __init__(self, slots: Mapping[str, int], needs: Needs, notify: Notify) -> None:
        """`slots`: by host, in the order of ranks, how many workers it takes, or 0 for as many as suits it."""
        self._slots = dict(slots)
        self._needs = _with_software(needs, self.default_python)
        self.notify = notify
        self._shares = Shares(slots)
        self._is_closed = False
        self._sessions: dict[str, RemoteShell] = {}  # also those that are not set up yet
        self._logins: dict[str, futures.Future[RemoteShell]] = {}
        self._began_at: dict[str, float] = {}
        self._in_use: set[str] = set()
        self._reasons: dict[str, str] = {}
        self._uncompared: dict[str, HostFacts] = {}  # their variables matter only once an agent starts

    @abc.abstractmethod
    def command(self, host: str) -> Sequence[str]:
        """One that runs `sh` on the host, with its standard streams connected."""

    def command_environment(self) -> Mapping[str, str]:
        return os.environ

    def turn_to_log_in(self, host: str) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def merge_hosts(self) -> None:
        """Once all have been logged in to, where the list may name one twice."""

    def open(self, scaling: ScalingConfig, unspecified: Collection[str] = ()) -> ScalingConfig:
        self._leave_out(scaling, {host: [host] for host in self._slots})
        for host in self._slots:
            self._log_in(host)
        futures.wait(self._logins.values())  # each step of a login has a deadline, and says so when it is slow
        self._leave_out(scaling, {node.id: node.aliases for node in self._nodes()})  # by names that only a login shows
        self.merge_hosts()
        failed = {host: str(error) for host, login in self._logins.items() if (error := login.exception())}
        facts = {host: self._logins[host].result().facts for host in self._slots if host not in failed}
        if failed and (not facts or "workers" in unspecified):
            raise ControllerError(_cannot_use(failed))
        compare_versions(facts, self._needs.software, self._needs.python_version, self.notify)
        scaling = self._shares.share_out(scaling, unspecified, facts)
        if failed and not plan(Request.of(scaling), self._nodes()):
            raise ControllerError(_cannot_use(failed))
        for host, reason in failed.items():
            self._warn(host, reason)
        self._uncompared = facts
        return scaling

    def look(self) -> Cluster:
        for host, login in self._logins.items():
            if login.done() and host not in self._in_use and not self._session(host):
                if error := login.exception():
                    self._warn(host, str(error))
                if not error or time.monotonic() - self._began_at[host] >= _RETRY_S:
                    self._log_in(host)
        return Cluster(self._nodes())

    def acquire(self, bundles: Mapping[str, Sequence[Resources]], seconds: float) -> dict[str, list[Gpus]] | None:
        if not all(map(self._session, bundles)):
            return None
        return {host: gpus_for(wanted, self._sessions[host].facts.gpus) for host, wanted in bundles.items()}

    def start_agent(self, node: str) -> Stream:
        needs = self._needs
        self._in_use.add(node)
        offered = {} if self.inherits_variables else self._offered_variables()
        settings = AgentSettings(needs.secret, dict(needs.variables), needs.silence_limit_s, offered)
        self._sessions[node].start_agent(settings)
        return self._sessions[node]

    def release(self, node: str) -> None:
        if node in self._in_use:
            self._in_use.remove(node)
            has_ended = not self._sessions[node].is_open
            self._sessions[node].close()
            self._log_in(node)
            if has_ended:  # perhaps only its agent has died, and then it need not lose its place
                futures.wait([self._logins[node]], _QUICK_LOGIN_S)

    def close(self) -> None:
        self._is_closed = True
        sessions, deadline = dict(self._sessions), time.monotonic() + _STOP_S
        for session in sessions.values():
            session.hang_up()
        for host, session in sessions.items():
            session.close(max(0.0, deadline - time.monotonic()) if host in self._in_use else 0)

    def facts_of(self, host: str) -> HostFacts:
        return self._sessions[host].facts

    def is_fresh(self, host: str) -> bool:
        """Whether a login has only just shown that the host is up."""
        return host not in self._in_use and bool(self._session(host)) and time.monotonic() - self._began_at[host] < 10

    def _offered_variables(self) -> dict[str, str]:
        words, facts, self._uncompared = self.words_in_code(), self._uncompared, {}
        by_host = {host: one.variables for host, one in facts.items()}
        for line in describe_unsent(os.environ, self._needs.variables, by_host, words):
            self.notify(line)
        return offered_variables(os.environ, words)

    def _leave_out(self, scaling: ScalingConfig, aliases: Mapping[str, Sequence[str]]) -> None:
        excluded = Request.of(scaling).excluded
        for host, names in aliases.items():
            if entries := matching(excluded, *names):
                self.left_out |= entries
                self._forget(host)
        if not self._slots:
            raise ValueError(f"{spell('exclude_hosts')} leaves no host.")

    def _forget(self, host: str) -> None:
        del self._slots[host]
        self._shares.leave_out(host)
        if self._logins.pop(host, None):
            self._sessions.pop(host).close()

    def _log_in(self, host: str) -> None:
        def connect() -> RemoteShell:
            with self.turn_to_log_in(host):
                session = RemoteShell(self.command(host), self.command_environment(), say)
                self._sessions[host] = session
                with _closing_on_error(session):
                    if self._is_closed:
                        raise LoginError("the run has ended")
                    session.log_in(self._needs.software)
            with _closing_on_error(session):
                session.set_up(self._needs.software, self._needs.variables, reads_profile=not self.inherits_variables)
            if self._reasons.pop(host, None):
                say("can be used again")
            return session

        def say(text: str) -> None:
            if host not in self._reasons and not self._is_closed:
                self.notify(f"{host}: {text}")

        self._began_at[host], self._logins[host] = time.monotonic(), in_background(connect)

    def _session(self, host: str) -> RemoteShell | None:
        login = self._logins[host]
        return login.result() if login.done() and not login.exception() and login.result().is_open else None

    def _nodes(self) -> tuple[Node, ...]:
        return tuple(self._shares.node(host, session.facts) for host in self._slots if (session := self._session(host)))

    def _warn(self, host: str, reason: str) -> None:
        if self._reasons.get(host) != reason:
            self._reasons[host] = reason
            self.notify(f"warning: cannot use {host} for now: {reason}")


def _with_software(needs: Needs, default_python: str) -> Needs:
    """Ray's runtime_env has names for a Python and for packages, so other hosts take the same."""
    given = needs.runtime_env
    packages = given.get("uv") or given.get("pip") or ()
    if isinstance(packages, str):
        requirements = read_small_file(packages, "the requirements", _MAX_REQUIREMENTS)
    else:
        requirements = "\n".join(packages.get("packages", ()) if isinstance(packages, Mapping) else packages)
    python, install = (spell(name, owner="worker_runtime_env") for name in ("py_executable", "uv"))
    advice = f"Name the right one with {python}, or have one built with {install}."
    executable = given.get("py_executable") or ("" if requirements else default_python)
    software = Software(needs.software.framework, executable, requirements, advice)
    return dataclasses.replace(needs, software=software)


@contextlib.contextmanager
def _closing_on_error(session: RemoteShell) -> Iterator[None]:
    try:
        yield
    except BaseException:
        session.close()
        raise


def _cannot_use(failed: Mapping[str, str]) -> str:
    hosts = defaultdict(list)
    for host, reason in failed.items():
        hosts[reason].append(host)
    lines = [f"Cannot use {listing(names)}: {reason}" for reason, names in hosts.items()]
    rest = [host for names in list(hosts.values())[_MAX_REASONS:] for host in names]
    return "\n".join(lines[:_MAX_REASONS] + ([f"Nor {listing(rest)}."] if rest else []))


class Shares:
    """Shares workers out among a fixed list of hosts."""

    def __init__(self, slots: Mapping[str, int]) -> None:
        """`slots`: by host, how many workers it takes, or 0 for as many as suits it."""
        self._slots = dict(slots)
        self._cpus_each = 0.0

    def leave_out(self, host: str) -> None:
        self._slots.pop(host, None)

    def node(self, host: str, facts: HostFacts) -> Node:
        total = {"CPU": facts.cpus, "memory": facts.memory, "GPU": len(facts.gpus)}
        # As on one machine, CPUs may be oversubscribed. They only carry the limit on the number of workers.
        room = self._slots[host] * self._cpus_each or math.inf
        contact = Contact()
        if facts.reached_at:
            with contextlib.suppress(ValueError):
                contact = Contact(str(parse_ip(facts.reached_at[0])), (facts.reached_at[1],))
        return Node(host, facts.name, total, {**total, "CPU": room}, {}, False, contact)

    def share_out(
        self, scaling: ScalingConfig, unspecified: Collection[str], facts: Mapping[str, HostFacts]
    ) -> ScalingConfig:
        """One worker for each GPU, or else for each host. Workers without GPUs are spread evenly."""
        gpus = {host: len(one.gpus) for host, one in facts.items()}
        wanted = [scaling.workers_per_host or self._slots[host] for host in facts]
        is_enough = all(have >= max(1, want) for have, want in zip(gpus.values(), wanted, strict=True))
        if "gpus" in unspecified and is_enough and sum(gpus.values()) >= scaling.min_workers:
            resources = {**(scaling.resources_per_worker or {}), "GPU": 1}
            scaling = dataclasses.replace(scaling, use_gpu=True, resources_per_worker=resources)
        if "workers" in unspecified:
            each = scaling.num_gpus_per_worker
            fitting = [int(have / each + 1e-9) if each else 1 for have in gpus.values()]
            workers = sum(want or fits for want, fits in zip(wanted, fitting, strict=True))
            scaling = dataclasses.replace(scaling, num_workers=max(1, workers))
        if not (scaling.use_gpu or scaling.workers_per_host or scaling.placement_strategy == "STRICT_PACK"):
            share = max(
                self._even_share(scaling.max_workers, self._slots), self._even_share(scaling.min_workers, facts)
            )
            self._slots = {host: slots or share for host, slots in self._slots.items()}
        self._cpus_each = resources_of(scaling).get("CPU", 0)
        return scaling

    def _even_share(self, workers: int, hosts: Collection[str]) -> int:
        """For each of those hosts whose slots are not given."""
        rest = workers - sum(self._slots[host] for host in hosts)
        return max(1, math.ceil(rest / max(1, sum(not self._slots[host] for host in hosts))))


def compare_versions(facts: Mapping[str, HostFacts], software: Software, python_version: str, notify: Notify) -> None:
    """Every host must have `python_version`, unless that is empty."""
    for name in filter(None, ("Python", software.framework)):
        hosts = defaultdict(list)
        for host, one in facts.items():
            hosts[one.versions.get(name, "an unknown version")].append(host)
        spread = "; ".join(f"{version} on {listing(names)}" for version, names in hosts.items())
        if name == "Python" and python_version and hosts.keys() != {python_version}:
            raise ControllerError(
                f"A training function runs only under the Python that packed it, {python_version}, "
                f"but the hosts have {spread}. {software.advice}"
            )
        if len(hosts) > 1:
            notify(f"warning: the hosts have different versions of {name}: {spread}")
