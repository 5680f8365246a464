"""The check before training, as a run makes it."""

from __future__ import annotations

from collections.abc import Sequence

from trainwire._background import Notify
from trainwire._config.flags import spell
from trainwire._net.check.rounds import add_collectives
from trainwire._net.explain import collectives
from trainwire._net.explain.render import render_warning
from trainwire._net.explain.verdict import Verdict, judge
from trainwire._net.survey import add_checkups
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.lifecycle.messages import Checked
from trainwire._supervisor.lifecycle.state import Suspect


def check_hosts(
    agents: Agents, measured: Verdict, gpus: Sequence[Sequence[int]], notify: Notify
) -> tuple[Verdict, Checked]:
    assert measured.choice
    report = add_checkups(agents, measured.report, measured.choice)
    report = add_collectives(agents, report, measured.choice, notify, gpus)
    assert report.collectives
    verdict, findings = judge(report), list(collectives.check_findings(report))
    for finding in verdict.advice:
        if finding not in (*measured.advice, *findings):
            notify(render_warning(report, finding))
    if summary := collectives.summarise(report):
        notify(f"warning: {summary}" if report.collectives.skipped else summary)
    suspects = tuple(
        Suspect(
            agents.hosts[bad.host].node.id,
            agents.names[bad.host],
            collectives.what_is_wrong(bad),
            is_usable=bad.kind == "slow",
        )
        for bad in report.collectives.bad
    )
    text = "\n\n".join(render_warning(report, finding, "Cannot train") for finding in findings)
    text += f"\n\nTo try the job anyway, leave out {spell('check_hosts')}."
    return verdict, Checked(suspects, text, is_unexplained=bool(collectives.unexplained_failure(report.collectives)))
