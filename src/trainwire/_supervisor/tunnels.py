"""Opens and checks SSH tunnels between a job's hosts, where the direct network cannot carry it."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field

from msgspec.structs import replace

from trainwire._agent.protocol import requests
from trainwire._agent.protocol.requests import Forwarded, Peer, TunnelState
from trainwire._hosts.placement import Node
from trainwire._net import messages, plan
from trainwire._net.explain.confinement import cannot_tunnel, forwarding_failed, logins_failed
from trainwire._net.explain.diagnose import diagnose
from trainwire._net.explain.words import listing
from trainwire._net.report import Finding, Link, Report, Tunnels
from trainwire._net.survey import ask
from trainwire._run.config import NetworkConfig
from trainwire._run.config.checks import spell
from trainwire._run.config.hosts import parse_hosts
from trainwire._supervisor.agents import Agents

MAX_HOSTS = 32  # each runs an ssh for every other
_SSH_PORT = 22


@dataclass
class _TunnelTrial:
    """The reasons are by source and target."""

    links: list[Link] = field(default_factory=list)
    no_login: dict[tuple[int, int], str] = field(default_factory=dict)
    no_passage: dict[tuple[int, int], str] = field(default_factory=dict)
    deaths: dict[tuple[int, int], str] = field(default_factory=dict)


def consider_tunnels(agents: Agents, report: Report, network: NetworkConfig) -> Report:
    """For hosts that are reached over SSH: the report with tunnels, with why there are none, or with their offer."""
    if not diagnose(report).picks:  # the hosts connect, or something else than the network is at fault
        return report
    if obstacle := _obstacle(report):
        return replace(report, tunnel_failure=obstacle) if network.tunnel else report
    if not network.tunnel:
        return replace(report, tunnel_setting=spell("tunnel", True, "NetworkConfig"))

    # At random, so that jobs on the same hosts keep apart.
    subnet = f"127.{128 + secrets.randbelow(127)}.{secrets.randbelow(256)}"
    ips = tuple(f"{subnet}.{host + 1}" for host in range(len(agents.hosts)))
    peers = [Peer(ip, host.node.name, _destinations(host.node)) for ip, host in zip(ips, agents.hosts, strict=True)]
    asked = {host: requests.OpenTunnels(ip, peers[:host] + peers[host + 1 :]) for host, ip in enumerate(ips)}
    if lacking := [host for host, is_able in agents.call_all(asked, bool).items() if not is_able]:
        failure = cannot_tunnel(
            f"a tunnel needs trainwire's C library, which is missing on {agents.names.of(lacking)}",
            "Hosts get trainwire from this machine, where it was built with no C compiler, or not on Linux.",
            "Start the run on a Linux machine whose trainwire was installed with a compiler.",
        )
        return replace(report, tunnel_failure=failure)
    trial = _try(agents, report, ips)
    if trial.no_login:
        return replace(report, tunnel_failure=logins_failed(report, trial.no_login))
    if trial.no_passage:
        return replace(report, tunnel_failure=forwarding_failed(report, trial.no_passage))
    return replace(report, tunnels=Tunnels(ips, tuple(trial.links)))


def check_tunnels(agents: Agents, report: Report) -> str:
    """What is wrong with those in use, if anything. One that has died is opened again, and named only once."""
    assert report.tunnels
    trial, names = _try(agents, report, report.tunnels.ips), agents.names
    for what, reasons in (("ended", trial.deaths), ("failed", trial.no_login | trial.no_passage)):
        if reasons:
            pairs = listing([f"from {names[source]} to {names[target]}" for source, target in reasons])
            return f"The SSH tunnel {pairs} {what}: {next(iter(reasons.values()))}"
    return ""


def _obstacle(report: Report) -> Finding | None:
    if report.backend == "nccl":
        return cannot_tunnel(
            "NCCL cannot go through a tunnel",
            "The job has GPUs or asks for NCCL, and a tunnel carries only Gloo and TensorFlow's gRPC.",
            "If the job can use Gloo, say so: --backend gloo, or TorchConfig(backend='gloo').",
        )
    if len(report.hosts) > MAX_HOSTS:
        return cannot_tunnel(
            f"tunnels join at most {MAX_HOSTS} hosts, and the job has {len(report.hosts)}",
            "Each host would run an ssh for every other.",
            "Open a range of ports among the hosts, and name it in TRAINWIRE_PORTS.",
        )
    return None


def _destinations(node: Node) -> list[list[str]]:
    """The user's name for a host may mean something only on their machine, so its address and own name follow."""
    (given,) = parse_hosts(node.id, "hosts")
    port = next((port for port in node.contact.known_ports if port != _SSH_PORT), 0)
    places = [(given.name, given.port), (node.contact.known_as, port), (node.name, port)]
    user = ["-l", given.user] if given.user else []
    return [[*user, *(["-p", str(port)] if port else []), "--", name] for name, port in dict.fromkeys(places) if name]


def _try(agents: Agents, report: Report, ips: tuple[str, ...]) -> _TunnelTrial:
    """Sends the survey's own probe through every tunnel."""
    hosts, trial = range(len(ips)), _TunnelTrial()
    peers = [plan.peers_of(host, len(ips)) for host in hosts]
    wishes = [host.port_range[:1] for host in report.hosts]  # the same each time, since ssh keeps every forward
    listening = ask(agents, {h: messages.Listen(h, (ips[h],), wishes[h]) for h in hosts}, messages.Listening)
    asked = {
        host: requests.ForwardPorts({ips[peer]: port for peer in peers[host] for port in listening[peer].ports})
        for host in hosts
    }
    dials: dict[int, list[messages.Dial]] = {host: [] for host in hosts}
    for host, by_ip in agents.call_all(asked, dict[str, Forwarded]).items():
        for ip, forwarded in by_ip.items():
            if forwarded.port:
                dials[host].append(messages.Dial(ips.index(ip), ip, (forwarded.port,)))
            else:
                trial.no_login[host, ips.index(ip)] = forwarded.error
    replies = ask(agents, {host: messages.DialAll(tuple(dials[host]), True) for host in hosts}, messages.MeasuredSpeeds)
    agents.exchange(dict.fromkeys(hosts, messages.StopListening()))
    # The round trip that the probe sees is only that to the local ssh.
    trial.links = [replace(link, rtt_ms=None) for reply in replies for link in reply.links]
    states = agents.call_all(dict.fromkeys(hosts, requests.ExamineTunnels()), dict[str, TunnelState])
    for link in trial.links:
        if not link.ok:
            complaint = states[link.source][link.ip].complaint or "nothing comes back."
            trial.no_passage[link.source, link.target] = f"ssh to {agents.names[link.target]}: {complaint}"
    for host, by_peer in states.items():
        trial.deaths |= {(host, ips.index(ip)): state.death for ip, state in by_peer.items() if state.death}
    return trial
