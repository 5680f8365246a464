"""Fills the templates."""

from __future__ import annotations

import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2

from trainwire._net.explain.verdict import Verdict, judge
from trainwire._net.explain.words import count, ranks
from trainwire._net.saved import load
from trainwire._storage.metrics import flatten
from trainwire._storage.run_directory import NETWORK_FILE
from trainwire._view import events, usage_text, words
from trainwire._view.history import History
from trainwire._view.page.network import describe_network
from trainwire._view.page.plots import Axis, plot
from trainwire._view.page.timeline import timeline
from trainwire._view.state import RunState, Worker

_MAX_TEXT = 20_000
_MAX_OTHER_VALUES = 50


def run_page(history: History) -> str:
    run, curves = history.latest, history.curves
    assert curves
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
        plots=[plot(name, curve, by_report) for name, curve in curves.by_name.items()],
        usage_plots=[plot(name, curve, by_time) for name, curve in curves.trends.by_name.items()],
        usage_text=usage_text,
        parts=events.PARTS,
        other_values=[(name, item) for name, item in latest if name not in curves.by_name][:_MAX_OTHER_VALUES],
        timeline=timeline(run),
        hosts=_by_host(run),
        network=network,
        no_network=no_network,
    )


def network_page(verdict: Verdict) -> str:
    return _render("doctor.html", network=describe_network(verdict))


def _by_host(run: RunState) -> list[list[Worker]]:
    """Those with a worker that failed come first."""
    hosts: dict[object, list[Worker]] = defaultdict(list)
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
