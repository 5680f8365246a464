"""Turns a choice into what each host tells its framework."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from trainwire._net.choose import Choice, Mesh
from trainwire._net.report import Record, Report
from trainwire._net.settings import NCCL_FAMILIES


class Pin(Record, frozen=True):
    ips: tuple[str, ...]  # one for each of Gloo's meshes
    variables: dict[str, str]


def pin_for(report: Report, choice: Choice, host: int) -> Pin:
    gloo = [mesh.picks[host].address for mesh in choice.meshes if mesh.backend == "gloo"]
    # Gloo's variable serves child processes, and a PyTorch whose private API has moved.
    if report.backend == "grpc":
        # An empty grpc_proxy keeps gRPC off the proxy, and leaves it in place for downloads.
        return Pin((choice.meshes[0].picks[host].address.ip,), {"grpc_proxy": ""})
    variables = {"GLOO_SOCKET_IFNAME": ",".join(address.interface for address in gloo)}
    for mesh in choice.meshes:
        if mesh.backend == "nccl":
            variables |= _nccl_variables(mesh, host, user_listed=bool(report.hosts[host].settings.nccl_ifname))
    return Pin(tuple(address.ip for address in gloo), variables)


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


def _nccl_variables(mesh: Mesh, host: int, user_listed: bool) -> dict[str, str]:
    # NCCL spreads traffic over all the interfaces that a user's setting matches. Keep those that work.
    chosen = mesh.picks[host]
    options = (chosen, *mesh.working[host]) if user_listed else (chosen,)
    interfaces = dict.fromkeys(option.address.interface for option in options)
    return {
        "NCCL_SOCKET_IFNAME": "=" + ",".join(interfaces),
        "NCCL_SOCKET_FAMILY": NCCL_FAMILIES[chosen.address.family],
    }
