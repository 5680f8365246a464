"""Finds a host that causes one fault after another."""

from __future__ import annotations

import re

from msgspec.structs import replace

from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.failures import Fault
from trainwire._supervisor.lifecycle.messages import Actions, say
from trainwire._supervisor.lifecycle.state import State, Suspect


def note_fault(state: State, fault: Fault) -> Actions:
    """Call it when a restart has been decided on."""
    if fault.kind in ("preempted", "resize"):
        return
    record, layout, symptom = state.counts.hosts, state.layout, _symptom(fault)
    # A bug in the script strikes wherever its rank runs, and must not cost the job one host after another.
    if record.on_trial and symptom and symptom == record.on_trial.symptom:
        yield say(f"the same fault has happened without {record.on_trial.name}, so that host may be used again")
        yield m.TakeBack(record.on_trial.node)
        record = replace(record, jobs_own=record.jobs_own | {symptom})
    is_hosts_own = fault.host in layout.names and not fault.is_widespread and symptom not in record.jobs_own
    host = layout.names.index(fault.host) if is_hosts_own else None
    node = "" if host is None else layout.nodes[host]
    state.counts = replace(state.counts, hosts=replace(record, last_at_fault=node, on_trial=None))
    if host is not None and node == record.last_at_fault:
        reason = "has caused two faults in a row"
        state.suspects = (Suspect(node, layout.names[host], reason, is_usable=True, symptom=symptom),)
        yield m.FindRoomWithout(frozenset({node}))


def _symptom(fault: Fault) -> str:
    """What would be the same on another host. Empty for a fault that no script can cause."""
    if fault.kind == "host-lost" or fault.is_hardware:
        return ""
    return re.sub(r"\d+", "N", fault.summary.replace(fault.host or "", ""))
