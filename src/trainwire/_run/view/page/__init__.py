"""Self-contained pages. They hold no script, and the templates escape all that goes into them."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from trainwire._net.explain.verdict import NetworkVerdict, judge
from trainwire._net.explain.words import count, ranks
from trainwire._net.saved import load
from trainwire._run.storage.metrics import flatten
from trainwire._run.storage.run_directory import NETWORK_FILE
from trainwire._run.view import comparison, events, text, words
from trainwire._run.view.history import History
from trainwire._run.view.page.network import describe_network
from trainwire._run.view.page.plots import Axis, plot
from trainwire._run.view.state import RECOVER, START, TRAIN, AttemptState, Incident, RunState, Span, WorkerStatus

_MAX_TEXT = 20_000
_MAX_OTHER_VALUES = 50
PHASES = (START, "place", "measure", "import", "connect", TRAIN, RECOVER)
_START_UPS = 12


def run_page(history: History) -> str:
    run, curves = history.latest, history.curves
    network, no_network = None, "The run has not measured the network."
    if (history.folder / NETWORK_FILE).exists():
        try:
            network = describe_network(judge(load(history.folder / NETWORK_FILE)))
        except ValueError as error:
            no_network = str(error)
    latest = flatten(run.leader.metrics if run.leader else {})
    by_report = Axis(1, curves.reports, [before + 0.5 for before in curves.restarts])
    restarts = [attempt.phases[0].start - run.start.time for attempt in run.attempts if attempt.number]
    by_time = Axis(0, max(curves.trends.seconds, round(run.seconds)), restarts, is_time=True)
    return _render(
        "run.html",
        history=history,
        run=run,
        curves=curves,
        output=history.last_output(),
        plots=[plot(name, curve, by_report) for name, curve in curves.by_name.items()],
        usage_plots=[plot(name, curve, by_time) for name, curve in curves.trends.by_name.items()],
        usage_text=text,
        parts=events.PARTS,
        other_values=[(name, item) for name, item in latest if name not in curves.by_name][:_MAX_OTHER_VALUES],
        timeline=timeline(run),
        hosts=_by_host(run),
        network=network,
        no_network=no_network,
    )


def comparison_page(histories: Sequence[History]) -> str:
    names, axis = comparison.names(histories), Axis(1, max(history.curves.reports for history in histories), [])
    plots = {
        metric: [(names.index(name), plot(name, curve, axis, list(curves.values()))) for name, curve in curves.items()]
        for metric, curves in comparison.curves(histories).items()
    }
    return _render(
        "comparison.html",
        names=names,
        commands=[comparison.command(history.latest) for history in histories],
        differences=comparison.differences(histories),
        facts=comparison.facts(histories),
        plots=plots,
    )


def network_page(verdict: NetworkVerdict) -> str:
    return _render("doctor.html", network=describe_network(verdict))


def _by_host(run: RunState) -> list[list[WorkerStatus]]:
    """Those with a worker that failed come first."""
    hosts: dict[object, list[WorkerStatus]] = defaultdict(list)
    for _, worker in sorted(run.workers.items()):
        hosts[worker.host, worker.addresses].append(worker)
    return sorted(hosts.values(), key=lambda workers: not any(worker.has_failed for worker in workers))


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_tidy,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(words=words, count=count, ranks=ranks, now=time.time(), zone=time.strftime("%Z"))
    return environment.get_template(template).render(values)


def _tidy(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 2)
    if isinstance(value, Path):
        value = str(value)
    if type(value) is not str:  # markup from a macro stays as it is
        return value
    half = _MAX_TEXT // 2
    return words.inert(value if len(value) <= _MAX_TEXT else f"{value[:half]}\n[...]\n{value[-half:]}")


@dataclass(frozen=True)
class Bar:
    span: Span
    left: float  # per cent
    width: float

    @property
    def style(self) -> str:
        return self.span.phase if self.span.phase in PHASES else START


@dataclass(frozen=True)
class Timeline:
    whole: list[Bar]
    marks: list[tuple[float, Incident]]
    start_ups: list[tuple[AttemptState, float, list[Bar]]]  # each with its seconds
    legend: list[str]


def timeline(run: RunState) -> Timeline:
    """A run's phases: once to scale, and once with each start-up enlarged."""

    def bars(spans: list[Span], origin: float, seconds: float) -> list[Bar]:
        return [Bar(span, _share(span.start - origin, seconds), _share(span.seconds, seconds)) for span in spans]

    whole = bars([span for attempt in run.attempts for span in attempt.phases], run.start.time, run.seconds)
    attempts = run.attempts[-_START_UPS:]
    lengths = [sum(span.seconds for span in attempt.start_up) for attempt in attempts]
    return Timeline(
        whole,
        marks=[(_share(incident.time - run.start.time, run.seconds), incident) for incident in run.incidents],
        start_ups=[
            (attempt, seconds, bars(attempt.start_up, attempt.phases[0].start, max(lengths)))
            for attempt, seconds in zip(attempts, lengths, strict=True)
        ],
        legend=[phase for phase in PHASES if any(bar.style == phase for bar in whole)],
    )


def _share(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0.0
