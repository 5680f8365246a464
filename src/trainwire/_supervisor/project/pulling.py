"""Fetches results with a progress bar: at the end of a run from the agents that it has, and later from new ones."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path

from trainwire._agent.protocol.client import AgentClient
from trainwire._agent.protocol.events import Output
from trainwire._background import Notify, in_background
from trainwire._errors import ControllerError, TrainingFailedError
from trainwire._hosts.provider import EngineChoice, Needs
from trainwire._hosts.select import make_provider, select_engine
from trainwire._hosts.slurm_allocation import surrounding_job
from trainwire._net.explain.words import listing
from trainwire._run.config import ENGINES, ScalingConfig
from trainwire._run.view.console import Console
from trainwire._run.view.words import size
from trainwire._supervisor.agents import Agents, CallError, PlacedHost
from trainwire._supervisor.project.results import Pull, Pulled
from trainwire._supervisor.project.results_record import ResultsHost, ResultsRecord, pulling_alone

LIMIT_VARIABLE = "TRAINWIRE_PULL_LIMIT"
DEFAULT_LIMIT_GIB = 4.0
_BAR_WIDTH = 24
_CALL_S = 300.0


def limit_bytes(root: Path) -> float:
    """For results that nobody has asked for. They take at most half of what is free."""
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GIB
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return min(float(text) * 2**30, shutil.disk_usage(root).free / 2)
    raise ValueError(f"{LIMIT_VARIABLE} is {text!r}, and must be a number of GiB from 0 up.")


def pull(
    home: Path,
    hosts: Sequence[PlacedHost],
    console: Console,
    paths: Sequence[str] = (),
    limit: float = math.inf,
    sent: Mapping[str, str] | None = None,
    is_interrupted: Callable[[], bool] = lambda: False,
) -> Pulled:
    """Raises ControllerError if it is cut short."""
    agents, progress = Agents(hosts, _CALL_S, console.notify), [0, 0]

    def note_progress(done: int, total: int) -> None:
        progress[:] = done, total

    with pulling_alone(home, console.notify):
        record = ResultsRecord.load(home)
        assert record
        task = in_background(Pull(record, agents, note_progress, sent or {}).run, paths, limit)
        try:
            while not futures.wait([task], 0.1).done and not is_interrupted():
                for host in hosts:
                    host.agent.take_events()  # or its replies would wait behind them
                console.show("results", Output("stderr", _bar(*progress), transient=True))
                console.refresh()
        finally:
            agents.cancel()
            futures.wait([task], 5)
            console.show("results", Output("stderr", "", transient=True))
    try:
        return task.result(0)
    except (OSError, CallError, futures.TimeoutError) as error:
        cause = "it was interrupted" if is_interrupted() else str(error).rstrip(".")
        raise ControllerError(f"Not all results have come home: {cause}. `{record.pull_command}` goes on.") from None


def _bar(done: int, total: int) -> str:
    if not total:
        return ""
    filled = _BAR_WIDTH * done // total
    return f"{done / total:4.0%} |{'#' * filled}{'-' * (_BAR_WIDTH - filled)}| {size(done)} of {size(total)}"


@contextlib.contextmanager
def reaching(
    hosts: Sequence[ResultsHost], python: str, slurm_job: str, notify: Notify
) -> Iterator[tuple[list[PlacedHost], list[ResultsHost]]]:
    """An agent on each host that can be reached, in their order, and the others."""
    reached: dict[ResultsHost, PlacedHost] = {}
    with contextlib.ExitStack() as held:
        for engine in dict.fromkeys(host.engine for host in hosts):
            wanted = [host for host in hosts if host.engine == engine]
            needs = Needs(secrets.token_bytes(32), {"py_executable": python} if python and engine != "local" else {})
            try:
                provider = make_provider(_choice(engine, wanted, slurm_job), needs, notify)
                held.enter_context(contextlib.closing(provider)).open(ScalingConfig())
            except TrainingFailedError as error:
                notify(f"warning: {error}")
                continue
            for node in provider.look().nodes:
                # Ray gives a host a new id whenever it starts there.
                for host in (
                    one for one in wanted if one.node == node.id or (engine != "ssh" and one.name == node.name)
                ):
                    agent = held.enter_context(contextlib.closing(AgentClient(provider.start_agent(node.id))))
                    reached[host] = PlacedHost(dataclasses.replace(node, id=host.node), agent)
                    break
        yield [reached[host] for host in hosts if host in reached], [host for host in hosts if host not in reached]


def _choice(engine: str, hosts: Sequence[ResultsHost], slurm_job: str) -> EngineChoice:
    nodes = [host.node for host in hosts]
    if engine == "ssh":
        return select_engine(None, nodes)
    if engine not in ENGINES:
        raise ControllerError(f"{listing([host.name for host in hosts])} joined by itself, so nothing leads there.")
    if engine != "slurm" or surrounding_job():
        return select_engine(engine)
    os.environ.update(SLURM_JOB_ID=slurm_job, SLURM_JOB_NODELIST=",".join(nodes))  # by which srun enters a live job
    try:
        return select_engine(engine)
    except TrainingFailedError:
        again = f"salloc --nodelist {','.join(nodes)}"
        raise ControllerError(
            f"Slurm job {slurm_job} has ended. To reach {listing(nodes)}, run this under `{again}`."
        ) from None
