"""Measures what runs have left on their hosts, and removes what is asked for."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from trainwire._agent.protocol import requests
from trainwire._agent.protocol.project import CacheUse, WorkspaceUse
from trainwire._background import Notify
from trainwire._net.explain.words import count
from trainwire._run.view.words import size
from trainwire._supervisor.agents import Agents, CallError
from trainwire._supervisor.project.pulling import reaching
from trainwire._supervisor.project.results import not_yet_home, results_on
from trainwire._supervisor.project.results_record import ResultsHost, ResultsRecord
from trainwire._supervisor.project.sending import SCRIPT_SUFFIX


@dataclass(frozen=True)
class Removal:
    workspaces: Collection[str] | None  # None: all that are not in use
    cache: bool
    is_forced: bool


@dataclass
class RoomUsed:
    host: str
    what: str
    size: int
    state: str
    is_asked_for: bool = False
    is_removed: bool = False


def clean(
    records: Sequence[ResultsRecord], more: Sequence[ResultsHost], removal: Removal, notify: Notify
) -> tuple[list[RoomUsed], list[str]]:
    """Also returns the names of the hosts that could not be reached."""
    listed = [*(host for record in records for host in record.hosts), *more]
    wanted = list({(host.engine, host.node): host for host in listed}.values())
    python = next((record.python for record in records if record.python), "")
    slurm_job = next((record.slurm_job for record in records if record.slurm_job), "")
    uses: list[RoomUsed] = []
    with reaching(wanted, python, slurm_job, notify) as (hosts, away):
        for host in hosts:
            uses += _clean_host(Agents([host], say_if_late=notify), records, removal)
    return uses, [host.name for host in away]


def _clean_host(agents: Agents, records: Sequence[ResultsRecord], removal: Removal) -> Iterator[RoomUsed]:
    cache: CacheUse = agents.call(0, requests.MeasureCache(), CacheUse)
    host, by_workspace = agents.names[0], {record.workspace: record for record in records}
    for workspace in cache.workspaces:
        record = by_workspace.get(workspace.name.removesuffix(SCRIPT_SUFFIX))
        yield _clean_workspace(agents, workspace, record, removal)
    sent = RoomUsed(host, "(files that were sent)", cache.sent_bytes, "kept for 30 days", removal.cache)
    if removal.cache:
        agents.call(0, requests.EmptyCache())
        sent.state, sent.is_removed = "removed", True
    yield sent
    yield RoomUsed(host, "(software)", cache.software_bytes, f"in {cache.folder.decode(errors='replace')}")


def _clean_workspace(
    agents: Agents, workspace: WorkspaceUse, record: ResultsRecord | None, removal: Removal
) -> RoomUsed:
    use = RoomUsed(agents.names[0], record.name if record else workspace.name, workspace.size, "in use")
    if removal.workspaces is None:
        use.is_asked_for = not workspace.is_in_use
    else:
        use.is_asked_for = workspace.name.removesuffix(SCRIPT_SUFFIX) in removal.workspaces
    if workspace.is_in_use:
        return use
    try:
        files = results_on(agents, workspace.name, is_for_removal=True)
        missing = not_yet_home(record, files) if record and record.workspace == workspace.name else files
        use.state = "its results are home" if files else "no results"
        if missing:
            use.state = f"{count(len(missing), 'file')} ({size(sum(one.file.size for one in missing))}) not home"
        if use.is_asked_for and (removal.is_forced or not missing):
            agents.call(0, requests.RemoveWorkspace(workspace.name))
            use.state, use.is_removed = "removed", True
            if record and record.workspace == workspace.name:
                record.note_cleaned(agents.hosts[0].node.id)
    except CallError as error:
        use.state = str(error)
    return use
