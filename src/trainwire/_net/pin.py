"""Turns a choice into what each host tells its framework."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from trainwire._net.choose import Choice, Mesh
from trainwire._net.nat import lookalikes, outside_address, port_shares
from trainwire._net.report import PortRange, Record, Report
from trainwire._net.settings import NCCL_FAMILIES


class Confinement(Record, frozen=True):
    """Where a host that has a range of ports listens, and how it reaches its peers."""

    ips: tuple[str, ...]
    ports: PortRange
    detours: tuple[tuple[str, int, int, str], ...] = ()  # a peer's own address, its ports, and what to dial instead
    has_lookalikes: bool = False  # some of the job's hosts hold the same address


class Pin(Record, frozen=True):
    ips: tuple[str, ...]  # one for each of Gloo's meshes
    variables: dict[str, str]
    confinement: Confinement | None = None

    @property
    def ports(self) -> PortRange | None:
        return self.confinement.ports if self.confinement else None


def pin_for(report: Report, choice: Choice, host: int) -> Pin:
    gloo = [picks[host].address for mesh in choice.meshes if mesh.backend == "gloo" for picks in mesh.networks]
    confinement = _confinement(report, choice, host)
    if report.backend == "grpc":
        # An empty grpc_proxy keeps gRPC off the proxy, and leaves it in place for downloads.
        return Pin((choice.meshes[0].picks[host].address.ip,), {"grpc_proxy": ""}, confinement)
    # Gloo's variable serves child processes, and a PyTorch whose private API has moved.
    variables = {"GLOO_SOCKET_IFNAME": ",".join(address.interface for address in gloo)}
    for mesh in choice.meshes:
        if mesh.backend == "nccl":
            variables |= _nccl_variables(mesh, host, user_listed=bool(report.hosts[host].settings.nccl_ifname))
    return Pin(tuple(address.ip for address in gloo), variables, confinement)


def exports_for(report: Report, choice: Choice, host: int) -> dict[str, str]:
    """The nearest that environment variables alone come to the choice."""
    variables = pin_for(report, choice, host).variables
    if report.backend == "grpc":
        return variables
    if report.backend != "nccl":
        variables |= _nccl_variables(choice.meshes[0], host, user_listed=False)
    return {**variables, "MASTER_ADDR": choice.store.address.ip}


def tf_config(cluster: Mapping[str, Sequence[str]], task_type: str, index: int, **others: object) -> str:
    return json.dumps({**others, "cluster": cluster, "task": {"type": task_type, "index": index}})


def _confinement(report: Report, choice: Choice, host: int) -> Confinement | None:
    if not (ports := report.hosts[host].settings.ports):
        return None
    picks = choice.picks
    # A user's NCCL setting may keep any address that works.
    spare = [option for mesh in choice.meshes if mesh.backend == "nccl" for option in mesh.working[host]]
    ips = tuple(dict.fromkeys(option.address.ip for option in (*picks, *spare) if option.host == host))
    if not any(pick.is_translated for pick in picks):
        return Confinement(ips, ports)
    shares = port_shares(report, picks)
    detours = dict.fromkeys(
        (pick.address.ip, *share, outside)
        for pick in picks
        if (outside := outside_address(pick, host)) and (share := shares[pick.host])
    )
    return Confinement(ips, shares[host] or ports, tuple(detours), bool(lookalikes(picks)))


def _nccl_variables(mesh: Mesh, host: int, user_listed: bool) -> dict[str, str]:
    # NCCL spreads traffic over all the interfaces that a user's setting matches. Keep those that work.
    chosen = mesh.picks[host]
    options = (chosen, *mesh.working[host]) if user_listed else [picks[host] for picks in mesh.networks]
    interfaces = dict.fromkeys(option.address.interface for option in options)
    return {
        "NCCL_SOCKET_IFNAME": "=" + ",".join(interfaces),
        "NCCL_SOCKET_FAMILY": NCCL_FAMILIES[chosen.address.family],
    }
