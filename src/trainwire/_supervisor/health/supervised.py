"""The checks of an attempt that know its agents: for hangs, for broken links, and for reports that are out of step."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from trainwire._agent.protocol.requests import Examine
from trainwire._background import Spawn
from trainwire._errors import WorkerGroupError
from trainwire._net.explain.render import describe_choice
from trainwire._net.explain.verdict import NetworkVerdict
from trainwire._net.explain.words import count, ranks
from trainwire._net.timing import broken_links, describe_broken
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.checkpoints.aligner import CheckpointDraft, ReportAligner, Row
from trainwire._supervisor.context import RunContext
from trainwire._supervisor.health.hangs import Controls, Findings, HangDetector
from trainwire._supervisor.lifecycle import messages
from trainwire._supervisor.lifecycle.messages import LinksChecked
from trainwire._supervisor.tunnels import check_tunnels

_ADVICE = "Make each call to report() that takes a checkpoint on every rank that has files for it."


def supervised_detector(
    context: RunContext, agents: Agents, spawn: Spawn, post: Callable[[object], None]
) -> HangDetector:
    def examine(ranks: list[int], then: Callable[[Findings], None]) -> None:
        by_host = defaultdict(list)
        for rank in ranks:
            by_host[agents.host_of_rank[rank]].append(rank)
        asked = {host: Examine(group) for host, group in by_host.items()}
        spawn(
            lambda: agents.call_those_heard(asked, Findings),
            lambda replies: then({rank: one for found in replies for rank, one in found.items()}),
        )

    controls = Controls(
        note=context.recorder.note,
        save=context.recorder.save,
        examine=examine,
        check_links=lambda: post(messages.Stalled()),
        fail=lambda fault: post(messages.Failed(fault)),
    )
    job, config = context.job, context.config.failure_config
    return HangDetector(
        agents.name_of_rank,
        config,
        controls,
        output_is_progress=job.output_is_progress,
        ends_on_proof=not job.is_only_watched,
    )


def check_links(
    agents: Agents, in_use: NetworkVerdict | None, measure: Callable[[], NetworkVerdict] | None
) -> LinksChecked:
    """Tells a broken network from a stuck program. It blocks. With `measure`, a new measurement must agree."""
    if in_use and in_use.report.tunnels:
        fault = check_tunnels(agents, in_use.report)
        return LinksChecked(WorkerGroupError(fault) if fault else None)
    if not (in_use and in_use.choice and (broken := broken_links(agents, in_use.report, in_use.choice))):
        return LinksChecked()
    if not measure:
        return LinksChecked(WorkerGroupError(describe_broken(broken, agents.names)))
    verdict, names = measure(), agents.names
    working = {(link.source, link.target, link.ip) for link in verdict.report.links if link.ok}
    if not (broken := [link for link in broken if (link.source, link.target, link.ip) not in working]):
        return LinksChecked()
    if verdict.choice is None or verdict.choice.one_way:
        return LinksChecked(verdict.error())
    what = describe_broken(broken, names)
    return LinksChecked(
        WorkerGroupError(f"The network failed: {what}."), describe_choice(verdict.report, verdict.choice)
    )


class ReportCheck:
    """Finds a rank whose reports are out of step with the others'. It speaks once in an attempt."""

    def __init__(self, hangs: HangDetector, agents: Agents, note: Callable[..., None], patience_s: float) -> None:
        self._hangs = hangs
        self._agents = agents
        self._note = note
        self._patience_s = patience_s
        self._rows = deque([Row(-1)], maxlen=3)
        self._oldest_checkpoint: tuple[CheckpointDraft | None, float] = (None, 0.0)
        self._has_told = False

    def hear_row(self, row: Row) -> None:
        self._rows.append(row)
        if not self._has_told and (skipped := _skipped_call(self._rows)):
            self._tell(*skipped)

    def check_checkpoints(self, aligner: ReportAligner, now: float, is_excused: bool) -> None:
        """While the job moves on, a rank that has stopped giving its share holds every checkpoint back."""
        oldest = next(iter(aligner.drafts), None)
        if oldest is not self._oldest_checkpoint[0]:
            self._oldest_checkpoint = (oldest, now)
        is_overdue = self._hangs.progress_at - self._oldest_checkpoint[1] >= self._patience_s
        if not oldest or self._has_told or is_excused or not is_overdue:
            return
        if behind := aligner.awaited(oldest):
            made, most = self._hangs.reports[behind[0]], max(self._hangs.reports.values())
            place = self._hangs.place_of(behind[0])
            what = f"made {count(made, 'report')} against {most}" if made < most else "gave no files with any report"
            self._tell(behind, f"{what}, and holds a checkpoint back; it is in {place}")

    def _tell(self, late: list[int], what: str) -> None:
        self._has_told = True
        hosts = self._agents.names.of(self._agents.host_of_rank[rank] for rank in late)
        self._note("stall", text=f"{ranks(late)} on {hosts} {what}. {_ADVICE}")


def _skipped_call(rows: Sequence[Row]) -> tuple[list[int], str] | None:
    """The ranks at fault in the last row but one, and what they did.

    Some made that report at the very collective at which the others made their next. Either they skipped a
    report, or the others skipped a collective, in which case the others' step was shorter than their next.
    """
    if len({report.collectives for report in rows[-2].reports.values()}) < 2:
        return None
    *earlier, row, following = ({rank: report.collectives for rank, report in one.reports.items()} for one in rows)
    counts = {rank: count for rank, count in row.items() if count is not None}
    first = min(counts, key=counts.__getitem__)
    then, before = following.get(first), earlier[-1].get(first) if earlier else None
    late = [rank for rank, count in counts.items() if count == then != counts[first]]
    if not (late and then):
        return None
    file, line = rows[-2].reports[first].site
    others, place = sorted(counts.keys() - set(late)), f"{file}:{line}"
    if before is not None and counts[first] - before < then - counts[first]:
        return others, f"skipped a collective before the report() at {place}, or made one report too many"
    return late, f"skipped the report() that {ranks(others)} made at {place}"
