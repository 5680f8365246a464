"""Examines a cluster's network with no job: on Ray, or on hosts that each run the doctor."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from trainwire._agent.protocol.client import AgentClient
from trainwire._background import Notify
from trainwire._hosts.joined.commands import CommandProvider
from trainwire._hosts.launchers.job import AlreadyRunningError, LaunchedJob, Rendezvous, RendezvousError
from trainwire._hosts.placement import Request
from trainwire._hosts.provider import EngineChoice, Needs
from trainwire._hosts.select import make_provider
from trainwire._net.check.rounds import add_collectives
from trainwire._net.choose import choose
from trainwire._net.explain.examination import render_examination
from trainwire._net.explain.verdict import judge
from trainwire._net.report import Backend, Record, Report
from trainwire._net.saved import to_json
from trainwire._net.survey import ProbedHosts, add_checkups, survey
from trainwire._run.config import NetworkConfig, ScalingConfig
from trainwire._supervisor.agents import Agents, PlacedHost
from trainwire._supervisor.joined.meeting import Meeting, MeetingOptions

WITH_PAGE = "+page"


class Examination(Record, frozen=True):
    text: str
    can_train: bool
    page: str = ""


@dataclass(frozen=True)
class Doctor:
    style: str  # "plain", "verbose" or "json", perhaps followed by WITH_PAGE
    backend: Backend | None
    network: NetworkConfig
    notify: Notify
    runs_collectives: bool = False
    exclude_hosts: Sequence[str] | None = None

    def examine_ray(self, address: str | None) -> Examination:
        from trainwire._hosts.ray.connection import connect_to_ray, require_ray

        require_ray("A Ray address was given")
        connect_to_ray(address)
        return self.examine_engine(EngineChoice("ray", ""), {})

    def examine_engine(self, choice: EngineChoice, runtime_env: Mapping[str, Any]) -> Examination:
        from trainwire._supervisor.tunnels import consider_tunnels

        provider = make_provider(choice, Needs(secrets.token_bytes(32), runtime_env), self.notify)
        with contextlib.closing(provider), contextlib.ExitStack() as clients:
            request = Request.of(
                provider.open(ScalingConfig(exclude_hosts=self.exclude_hosts), unspecified=["workers"])
            )
            if not (nodes := [node for node in provider.look().nodes if not request.excludes(node)]):
                raise ValueError("there is no host to examine")
            hosts = [PlacedHost(node, AgentClient(provider.start_agent(node.id))) for node in nodes]
            for host in hosts:
                clients.callback(host.agent.close)
            agents = Agents(hosts, say_if_late=self.notify)
            report = survey(agents, self.backend, self.network._settings(provider.can_tunnel))
            if provider.can_tunnel:
                report = consider_tunnels(agents, report, self.network)
            return self.explain(self._complete(agents, report))

    def examine_hosts(self, job: LaunchedJob | None, timeout_s: float) -> Examination:
        """Rank 0 words each host's answer in that host's style, so that a large report need not travel."""
        if self.exclude_hosts:
            raise ValueError("--exclude is for hosts over SSH, Ray or Slurm. Here, only hosts that run this take part.")
        job = job or LaunchedJob("this host", Rendezvous(1, 0, ("localhost",), 0), lambda placing: {})

        def conclude(hosts: CommandProvider, agents: Agents, report: Report) -> list[bytes]:
            report, styles = self._complete(agents, report), [hello.purpose for hello in hosts.hellos]
            answers = {style: msgspec.msgpack.encode(_answer(report, style)) for style in set(styles)}
            return [answers[style] for style in styles]

        options = MeetingOptions(self.backend, self.network, timeout_s, self.runs_collectives)
        try:
            with contextlib.closing(Meeting(job, options, self.style, self.notify)) as meeting:
                payload = meeting.hold(conclude)
        except AlreadyRunningError:
            raise ValueError(f"a job is running at {job.rendezvous.place}; give the doctor another port") from None
        except RendezvousError as error:
            return self.explain(Report(self.backend or "gloo", (), aborted=error.finding))
        return msgspec.msgpack.decode(payload, type=Examination)

    def explain(self, report: Report) -> Examination:
        return _answer(report, self.style)

    def _complete(self, cluster: ProbedHosts, report: Report) -> Report:
        choice = choose(report)
        report = add_checkups(cluster, report, choice)
        if self.runs_collectives and choice:
            return add_collectives(cluster, report, choice, self.notify)
        return report


def _answer(report: Report, style: str) -> Examination:
    verdict, page = judge(report), ""
    if style.endswith(WITH_PAGE):
        from trainwire._run.view.page import network_page

        style, page = style.removesuffix(WITH_PAGE), network_page(verdict)
    text = to_json(verdict) if style == "json" else render_examination(verdict, verbose=style == "verbose")
    return Examination(text, verdict.can_train, page)
