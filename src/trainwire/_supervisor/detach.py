"""Leaves a run going: on this machine, or with its supervisor on the first of a list of hosts."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from trainwire._agent.detached import DetachedRun
from trainwire._agent.protocol import requests
from trainwire._agent.protocol.client import AgentClient
from trainwire._agent.protocol.requests import DetachedNews
from trainwire._background import Notify
from trainwire._errors import TrainingFailedError
from trainwire._hosts.placement import Node, Request, plan
from trainwire._hosts.remote.provider import RemoteProvider
from trainwire._net.explain.verdict import judge
from trainwire._net.pin import pin_for
from trainwire._net.survey import survey
from trainwire._run.config import NetworkConfig, RunConfig, ScalingConfig
from trainwire._run.config.hosts import DETACHED_VARIABLE
from trainwire._run.storage.files import read_pieces
from trainwire._run.storage.run_directory import CLIENT_FILES, LOG_FILE
from trainwire._run.view.find import storage_folder
from trainwire._run.view.history import holds_lock
from trainwire._supervisor.agents import Agents, PlacedHost
from trainwire._supervisor.checkpoints.transfer import FileTransfer
from trainwire._supervisor.context import Inputs
from trainwire._supervisor.detached_record import COPY_MARK, DetachedRecord, client_folder, load_record
from trainwire._supervisor.project.record import COMMIT_VARIABLE
from trainwire._supervisor.project.results_record import knowing_results, note_hosts
from trainwire._supervisor.project.sending import Project

_POLL_S = 0.1


def detach_here(words: Sequence[str], config: RunConfig) -> DetachedNews:
    run = DetachedRun(words, config.name or "", os.fspath(config.storage_path or ""), os.getcwd(), os.environ)
    try:
        return _await_training(lambda: {"": run.news()})
    except BaseException:
        run.end()
        raise


def detach_over_ssh(
    provider: RemoteProvider,
    options: Sequence[str],
    script: Sequence[str],
    scaling: ScalingConfig,
    config: RunConfig,
    inputs: Inputs,
    is_newer_here: bool,
    notify: Notify,
) -> DetachedNews:
    """The hosts join each other under a new secret, so that they need no login to each other, nor this machine.

    `is_newer_here`: a run directory of that name on this machine is the one to resume.
    """
    unspecified = inputs.unspecified
    with contextlib.closing(provider), contextlib.ExitStack() as held:
        scaling = provider.open(scaling, unspecified)
        nodes = provider.look().nodes
        _check_name(config, nodes[0].id, is_newer_here)
        storage, name = os.fspath(config.storage_path or ""), config.name or ""
        place = f"{storage.rstrip('/')}/{name}" if "://" in storage else str(storage_folder(storage) / name)
        selection = knowing_results(inputs.selection, Path(place) if is_newer_here else client_folder(name))
        project = Project(os.getcwd(), place, notify, False, bool(load_record(name)), selection)
        project.take_snapshot()
        provider.words_in_code = project.words
        hosts = [PlacedHost(node, AgentClient(provider.start_agent(node.id))) for node in nodes]
        for host in hosts:
            held.callback(host.agent.close)
        agents = Agents(hosts, say_if_late=notify)
        project.send(agents, FileTransfer(agents))
        home = client_folder(name)
        if is_newer_here and "://" not in place and (Path(place) / LOG_FILE).exists():
            _hand_over(Path(place), name, storage, agents, notify)
        note_hosts(home, name, project, "ssh", nodes, config)
        if inputs.start:
            inputs.start.save(home, project)
        sizes = _size_options(scaling, unspecified, nodes)
        joining = _joining_options(agents, config.network or NetworkConfig())
        variables = {"TRAINWIRE_SECRET": secrets.token_hex(32), DETACHED_VARIABLE: "1"}
        variables[COMMIT_VARIABLE] = project.snapshots[0].listing.commit
        starts = {
            host: requests.StartDetached([*options, *sizes[host], *own, *script], name, storage, os.getcwd(), variables)
            for host, own in enumerate(joining)
        }
        agents.call_all(starts)

        def news() -> dict[str, DetachedNews]:
            replies = agents.call_all(dict.fromkeys(starts, requests.CheckDetached()), DetachedNews)
            return {agents.names[host]: reply for host, reply in replies.items()}

        first = _await_training(news)
        if first.folder:
            facts = provider.facts_of(nodes[0].id)
            copy_to = "" if first.is_in_remote_storage else str(storage_folder(storage) / name)
            DetachedRecord(
                name=name,
                host=nodes[0].id,
                python=facts.python,
                search_path=facts.search_path,
                folder=first.folder,
                copy_to=copy_to,
            ).save()
        if first.exit_code is None:
            agents.call_all(dict.fromkeys(starts, requests.LeaveDetached()))
        return first


def _check_name(config: RunConfig, first_host: str, is_newer_here: bool) -> None:
    """A name resumes only from the run directory on the first host."""
    name = config.name or ""
    if not is_newer_here and (record := load_record(name)) and record.host != first_host:
        raise ValueError(
            f"the run {name!r} was left on {record.host}. Put that host first, or fetch it with `trainwire attach`."
        )


def _hand_over(here: Path, name: str, storage: str, agents: Agents, notify: Notify) -> None:
    """Sends this machine's run directory to the first host, unless that sees it or has the same."""
    if holds_lock(here):
        raise ValueError(f"the run {name!r} is going on here. Stop it first, or give this run another --name.")
    client_folder(name).mkdir(mode=0o700, parents=True, exist_ok=True)
    for file in (here / one for one in CLIENT_FILES if (here / one).exists()):
        shutil.copy2(file, client_folder(name))
    there, log_bytes = agents.call(0, requests.FindRun(name, storage), tuple[bytes, int])
    if log_bytes != (here / LOG_FILE).stat().st_size:
        notify(f"sending {here} to {agents.names[0]}, which resumes from it")
        sent = f"{os.fsdecode(there)}.sent-{secrets.token_hex(4)}"
        FileTransfer(agents).send_through_agent(0, read_pieces(here), sent)
        agents.call(0, requests.ReplaceRun(os.fsencode(sent), there))
    (here / COPY_MARK).touch()  # so `attach` may replace it


def _size_options(scaling: ScalingConfig, unspecified: Collection[str], nodes: Sequence[Node]) -> list[list[str]]:
    """By host. Where the list has decided the size, each host is told its own share, which only the list knows."""
    gpus = f"--gpus={scaling.num_gpus_per_worker}"
    found = plan(Request.of(scaling), nodes) if "workers" in unspecified and not scaling.workers_per_host else None
    if found and len(found.workers) == len(nodes):
        return [[gpus, f"--nproc-per-node={found.workers[node.id]}"] for node in nodes]
    size = f"{scaling.min_workers}:{scaling.max_workers}" if scaling.elasticity_enabled else scaling.max_workers
    return [[gpus, f"--workers={size}"]] * len(nodes)


def _joining_options(agents: Agents, network: NetworkConfig) -> list[list[str]]:
    """By host. The first one's address is measured, since the one that ssh took may lead there only from here."""
    if len(agents.hosts) == 1:
        return [["--engine=local"]]
    verdict = judge(survey(agents, "gloo", network._settings()))
    if verdict.choice is None:
        raise verdict.error()
    pin = pin_for(verdict.report, verdict.choice, 0)
    (port,) = agents.call(0, requests.ReservePorts(1, pin.ports), list[int])
    agents.call(0, requests.EndWorkers())  # which frees the port
    shared = [f"--nnodes={len(agents.hosts)}", f"--master-addr={pin.ips[0]}", f"--master-port={port}"]
    return [[*shared, f"--node-rank={rank}"] for rank in range(len(agents.hosts))]


def _await_training(ask: Callable[[], Mapping[str, DetachedNews]]) -> DetachedNews:
    """Passes on what the supervisor says, so a job that cannot start fails here. Its own deadlines end the wait."""
    others_said: dict[str, str] = {}
    while True:
        (_, first), *others = ask().items()
        sys.stderr.write(first.text)
        if first.is_training or (first.exit_code is not None and not first.text):
            return first
        for name, news in others:
            others_said[name] = others_said.get(name, "") + news.text
            if news.exit_code == 2:  # it has refused the command, and will never join
                raise TrainingFailedError(f"On {name}: {others_said[name].strip()}")
        time.sleep(_POLL_S)
