"""Runs' figures as Prometheus metrics. docs/monitoring.md lists them: add metrics, and never change one."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trainwire._run.storage.metrics import numbers_in
from trainwire._run.view import events, words
from trainwire._run.view.curves import MAX_CURVES
from trainwire._run.view.history import History
from trainwire._run.view.state import RunState

METRICS = {
    "run_state": "1 for the run's present state",
    "run_start_time_seconds": "When the run began",
    "workers": "Workers in the latest attempt",
    "restarts_total": "Restarts and resizes",
    "stuck": "1 while the job is stuck",
    "goodput_ratio": "The share of wall time spent on steps that counted; an upper bound unless exact is true",
    "checkpoints_total": "Checkpoints saved",
    "checkpoint_time_seconds": "When the latest checkpoint was saved",
    "metric": "The latest value of each number that rank 0 reports",
    "step_seconds": "The time of one step",
    "step_ratio": "The share of a step that goes to each part",
    "rank_step_ratio": "The same for each rank, of up to 64",
    "slow": "1 for the present cause of lost time",
    "host_measured_time_seconds": "When the host's figures were logged",
    "host_cpus_busy": "CPUs in use",
    "host_cpus": "CPUs that the job may use",
    "host_memory_bytes": "Memory in use",
    "host_memory_limit_bytes": "The most memory that the job may use",
    "host_sent_bytes_per_second": "Traffic out of the busiest interface",
    "host_received_bytes_per_second": "Traffic into the busiest interface",
    "host_gpus": "GPUs that the workers see",
    "host_gpus_busy_ratio": "The share of time in which a kernel ran, as the mean over the GPUs",
    "host_gpu_memory_bytes": "Memory in use on the fullest GPU",
    "host_gpu_memory_limit_bytes": "That GPU's memory",
}

Sample = tuple[str, float | None, dict[str, str]]


class RunCollector(Collector):
    """Each scrape reads only what the logs have gained since the last."""

    def __init__(self, find_logs: Callable[[], Mapping[str, Path]]) -> None:
        """`find_logs` gives them by the runs' names."""
        self._find_logs = find_logs
        self._histories: dict[Path, History] = {}
        self._scraping = threading.Lock()

    def collect(self) -> list[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(f"trainwire_{name}", text)
            for name, text in METRICS.items()
        }
        with self._scraping:
            for run_name, run in self._runs():
                for name, value, labels in _samples(run):
                    if value is not None:
                        labels = {key: words.inert(text) for key, text in {"run": run_name, **labels}.items()}
                        families[name].add_sample(f"trainwire_{name}", labels, float(value))
        return [family for family in families.values() if family.samples]

    def _runs(self) -> Iterator[tuple[str, RunState]]:
        known, self._histories = self._histories, {}
        for name, log in self._find_logs().items():
            history = known.get(log)
            if not history or history.is_replaced:
                history = History(log)
            with contextlib.suppress(ValueError):  # one log that cannot be read must not hide the other runs
                yield name, history.catch_up().latest
                self._histories[log] = history


def _samples(run: RunState) -> Iterator[Sample]:
    yield "run_state", 1, {"state": run.state}
    yield "run_start_time_seconds", run.start.time, {}
    yield "workers", run.attempt.workers, {}
    yield "restarts_total", run.attempt.number, {}
    yield "stuck", bool(run.is_live and run.stuck), {}
    yield "goodput_ratio", run.goodput_share, {"exact": str(run.goodput.is_exact).lower()}
    yield "checkpoints_total", run.checkpoints_saved, {}
    yield "checkpoint_time_seconds", run.last_checkpoint.time if run.last_checkpoint else None, {}
    for name, value in itertools.islice(numbers_in(run.leader.metrics if run.leader else {}).items(), MAX_CURVES):
        yield "metric", value, {"name": name}
    if not run.may_be_live:
        return
    if steps := run.steps:
        yield "step_seconds", steps.step_s, {}
        yield "slow", steps.cause != "fine", {"cause": steps.cause}
        for part, share in steps.split.shares.items():
            yield "step_ratio", share, {"part": part}
        for one in steps.ranks:
            for part, share in one.shares.items():
                yield "rank_step_ratio", share, {"rank": str(one.rank), "host": one.host, "part": part}
    for then, usage in run.usage_by_host:
        for name, figure in _host_figures(then, usage).items():
            yield f"host_{name}", figure, {"host": usage.host}


def _host_figures(then: float, usage: events.HostUsage) -> dict[str, float | None]:
    figures: dict[str, float | None] = {
        "measured_time_seconds": then,
        "cpus_busy": usage.cpus_busy,
        "cpus": usage.cpus,
        "memory_bytes": usage.memory,
        "memory_limit_bytes": usage.memory_limit,
        "sent_bytes_per_second": usage.sent,
        "received_bytes_per_second": usage.received,
    }
    if usage.gpus:
        figures |= {"gpus": usage.gpus, "gpus_busy_ratio": usage.gpus_busy}
    if usage.gpu_memory_limit:
        figures |= {"gpu_memory_bytes": usage.gpu_memory, "gpu_memory_limit_bytes": usage.gpu_memory_limit}
    return figures
