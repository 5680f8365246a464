"""What a Ray cluster has, and whether it can grow. Each private name of Ray's that this takes has a fallback."""

from __future__ import annotations

import contextlib
import json
from typing import Any

import ray

from trainwire._hosts.placement import Cluster, Node
from trainwire._net.report import parse_ip
from trainwire._net.survey import Contact

NODE_ID_LABEL = "ray.io/node-id"
_HEAD_RESOURCE = "node:__internal_head__"
_GROUP_LABEL = "ray.io/node-group"  # set by the second autoscaler, and by KubeRay
_UNAVAILABLE = (AttributeError, ImportError, TypeError, ray.exceptions.RaySystemError)  # moved, or under Ray Client


def look() -> Cluster:
    """The driver's node first, so that rank 0 writes its files where the user is."""
    here = ray.get_runtime_context().get_node_id()
    free, leaving = free_resources(), draining()
    tables = [table for table in ray.nodes() if table["Alive"] and table["NodeID"] not in leaving]
    tables.sort(key=lambda table: (table["NodeID"] != here, len(table["NodeName"]), table["NodeName"], table["NodeID"]))
    nodes = tuple(_node(table, free.get(table["NodeID"], table["Resources"])) for table in tables)
    return Cluster(nodes, any(node.labels.get(_GROUP_LABEL) for node in nodes) or _has_first_autoscaler())


def free_resources() -> dict[str, dict[str, float]]:
    """By node; empty if Ray does not say. It lags by about a tenth of a second."""
    with contextlib.suppress(*_UNAVAILABLE):
        return dict(ray._private.state.available_resources_per_node())
    return {}


def draining() -> dict[str, int]:
    with contextlib.suppress(*_UNAVAILABLE):
        return dict(ray._private.state.state.get_draining_nodes())
    return {}


def is_client() -> bool:
    """A Ray Client driver need not reach any node."""
    return bool(ray.util.client.ray.is_connected())


def is_jobs_own_driver() -> bool:
    """As opposed to an actor or a task. If Ray does not say, it is safe to assume those."""
    with contextlib.suppress(*_UNAVAILABLE):
        return bool(ray.get_runtime_context().worker.mode != ray.WORKER_MODE)
    return False


def _has_first_autoscaler() -> bool:
    with contextlib.suppress(*_UNAVAILABLE, ValueError):
        from ray.experimental.internal_kv import _internal_kv_get

        report = json.loads(_internal_kv_get("__autoscaling_status") or "{}").get("autoscaler_report") or {}
        kinds = [*report.get("active_nodes", ()), *(report.get("idle_nodes") or ())]
        # A cluster made by hand has a monitor too, which names each node's type after its id.
        is_launching = report.get("pending_nodes") or report.get("pending_launches")
        return bool(is_launching or any(not kind.startswith("node_") for kind in kinds))
    return False


def _node(table: dict[str, Any], free: dict[str, float]) -> Node:
    total = {name: amount for name, amount in table["Resources"].items() if "_group_" not in name}
    return Node(
        table["NodeID"],
        table["NodeManagerHostname"],
        total,
        {name: free.get(name, 0) for name in total},
        table.get("Labels") or {},
        _HEAD_RESOURCE in total,
        contact_of(table),
    )


def contact_of(node: dict[str, Any]) -> Contact:
    known_as = ""
    with contextlib.suppress(ValueError):  # a node may go by a name
        known_as = str(parse_ip(node["NodeManagerAddress"]))
    return Contact(known_as, (node["NodeManagerPort"],))
