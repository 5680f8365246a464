"""Turns a choice into what each host tells its framework."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from trainwire._net.choose import Choice, Mesh
from trainwire._net.messages import Confinement as Confinement
from trainwire._net.messages import Pin as Pin
from trainwire._net.nat import lookalikes, outside_address, port_shares
from trainwire._net.reach import is_exposed, needs_of
from trainwire._net.report import TAKES_ADDRESSES, Address, Backend, Host, Report
from trainwire._net.settings import NCCL_FAMILIES

# An empty grpc_proxy keeps gRPC off the proxy, and leaves it in place for downloads.
OFF_PROXY = {"grpc_proxy": ""}


def pin_for(report: Report, choice: Choice, host: int) -> Pin:
    if report.tunnels:
        own = report.tunnels.ips[host]
        variables = OFF_PROXY if report.backend == "grpc" else {"GLOO_SOCKET_IFNAME": "lo"}
        return Pin((own,), variables, tunnelled=tuple(ip for ip in report.tunnels.ips if ip != own))
    gloo = [picks[host].address for mesh in choice.meshes if mesh.backend == "gloo" for picks in mesh.networks]
    confinement = _confinement(report, choice, host)
    if report.backend in TAKES_ADDRESSES:
        address = choice.meshes[0].picks[host].address
        # TensorFlow and XGBoost may hand their collectives to NCCL.
        nccl = _nccl_beside(report.hosts[host], address) if report.hosts[host].has_gpu else {}
        return Pin((address.ip,), OFF_PROXY | nccl if report.backend == "grpc" else nccl, confinement)
    # Gloo's variable serves child processes, and a PyTorch whose private API has moved.
    variables = {"GLOO_SOCKET_IFNAME": ",".join(address.interface for address in gloo)}
    for mesh in choice.meshes:
        if mesh.is_as_configured:  # repeated, since the setting may have come from the driver
            settings = report.hosts[host].settings
            given = {"NCCL_SOCKET_IFNAME": settings.nccl_ifname, "NCCL_SOCKET_FAMILY": settings.nccl_family}
            variables |= {name: value for name, value in given.items() if value}
        elif mesh.backend == "nccl":
            variables |= _nccl_variables(mesh, host)
    expects_fabric = report.backend == "nccl" and len(report.hosts) > 1 and report.hosts[host].has_fabric
    return Pin(tuple(address.ip for address in gloo), variables, confinement, expects_fabric=expects_fabric)


def unmeasured_pin(host: Host, backend: Backend | None, to_rendezvous: str, to_outside: str) -> Pin | None:
    """For a host with no peer to measure against, given the source addresses of its routes. None: it has none."""

    def demerits(address: Address) -> tuple[int, ...]:
        elsewhere = address.ip != to_rendezvous
        return address.is_loopback, elsewhere, is_exposed(host, address), address.ip != to_outside, address.family

    may_use_nccl = backend is None and host.has_gpu and bool(needs_of([host], "nccl")[-1].allowed[0])
    uses_nccl = backend == "nccl" or may_use_nccl
    if not (allowed := needs_of([host], "nccl" if uses_nccl else "gloo")[0].allowed[0]):
        return None
    address = min(allowed, key=demerits)
    variables = {"GLOO_SOCKET_IFNAME": address.interface} | (_nccl_beside(host, address) if uses_nccl else {})
    confinement = Confinement((address.ip,), host.settings.ports) if host.settings.ports else None
    return Pin((address.ip,), variables, confinement)


def exports_for(report: Report, choice: Choice, host: int) -> dict[str, str]:
    """The nearest that environment variables alone come to the choice."""
    if report.tunnels:
        return {}
    variables = pin_for(report, choice, host).variables
    if report.backend == "grpc":
        return variables
    if report.backend != "nccl":
        variables |= _nccl_variables(choice.meshes[0], host)
    return {**variables, "MASTER_ADDR": choice.store.address.ip}


def pin_with_nccl(report: Report, choice: Choice, host: int) -> Pin | None:
    """With the variables for NCCL that the doctor prints. None where it prints none."""
    variables = exports_for(report, choice, host)
    variables.pop("MASTER_ADDR", None)
    if report.tunnels or report.backend in TAKES_ADDRESSES or report.nccl_failure:
        return None
    return replace(pin_for(report, choice, host), variables=variables)


def tf_config(cluster: Mapping[str, Sequence[str]], task_type: str, index: int) -> str:
    return json.dumps({"cluster": cluster, "task": {"type": task_type, "index": index}})


def _confinement(report: Report, choice: Choice, host: int) -> Confinement | None:
    if not (ports := report.hosts[host].settings.ports):
        return None
    picks = choice.picks
    ips = choice.ips_of(host)
    if not any(pick.is_translated for pick in picks):
        return Confinement(ips, ports)
    shares = port_shares(report, picks)
    detours = dict.fromkeys(
        (pick.address.ip, *share, outside)
        for pick in picks
        if (outside := outside_address(pick, host)) and (share := shares[pick.host])
    )
    return Confinement(ips, shares[host] or ports, tuple(detours), bool(lookalikes(picks)))


def _nccl_variables(mesh: Mesh, host: int) -> dict[str, str]:
    return _nccl_on([option.address for option in mesh.in_use(host)])


def _nccl_beside(host: Host, address: Address) -> dict[str, str]:
    """Where NCCL had no mesh of its own in the choice, the user's settings for it stay as they are."""
    return {} if host.settings.nccl_ifname or host.settings.nccl_family else _nccl_on([address])


def _nccl_on(addresses: Sequence[Address]) -> dict[str, str]:
    return {
        "NCCL_SOCKET_IFNAME": "=" + ",".join(dict.fromkeys(address.interface for address in addresses)),
        "NCCL_SOCKET_FAMILY": NCCL_FAMILIES[addresses[0].family],
    }
