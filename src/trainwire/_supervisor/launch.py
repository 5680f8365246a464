"""Takes placed hosts to running workers: prepare, measure, choose, pin, start."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import itertools
import os
import pickle
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainwire._agent.protocol import requests
from trainwire._agent.protocol.events import JobCheckpoint
from trainwire._agent.worker.edits import ProjectFiles
from trainwire._agent.worker.specs import JobInputs, tf_config_of
from trainwire._background import Notify
from trainwire._boot._trainwire_ddp.settings import variables_for_workers
from trainwire._boot._trainwire_nccl import network_in, sockets_warning
from trainwire._boot._trainwire_training.watch import ON_WRONG_VARIABLE, on_wrong
from trainwire._errors import ControllerError
from trainwire._hosts.provider import number_devices
from trainwire._net.check.rounds import add_collectives
from trainwire._net.explain import collectives
from trainwire._net.explain.render import describe_choice, render_warning
from trainwire._net.explain.verdict import NetworkVerdict, judge
from trainwire._net.explain.words import count
from trainwire._net.pin import Pin, pin_for
from trainwire._net.report import endpoint
from trainwire._net.saved import to_json
from trainwire._net.settings import PORTS_VARIABLE
from trainwire._net.survey import add_checkups, survey
from trainwire._net.timing import TimedLink, slowest_link
from trainwire._run.config import NetworkConfig, RunConfig, ScalingConfig
from trainwire._run.config.checks import spell
from trainwire._run.storage.run_directory import LOG_FILE, NETWORK_FILE
from trainwire._supervisor.agents import Agents, CallError
from trainwire._supervisor.checkpoints.transfer import FileTransfer
from trainwire._supervisor.context import RunContext
from trainwire._supervisor.datasets import Shards
from trainwire._supervisor.lifecycle.messages import Checked, Measured, Reached
from trainwire._supervisor.lifecycle.state import Suspect
from trainwire._supervisor.tunnels import consider_tunnels

_SETTING = re.compile(r"NCCL INFO (NCCL_\w+) set by environment to (\w+)")


def may_restart(config: RunConfig, scaling: ScalingConfig) -> bool:
    """After a fault. For an elastic run, the loss of a host counts as none."""
    return config.failure_config.max_failures != 0 or scaling.elasticity_enabled


class Launch:
    """Its calls block."""

    def __init__(self, context: RunContext, agents: Agents, transfer: FileTransfer, attempt: int) -> None:
        self.staging = context.run.staging / f"attempt{attempt}"
        self.verdict: NetworkVerdict | None = None
        self.slowest_link: TimedLink | None = None
        if context.inputs.measured:
            self.verdict, self.slowest_link = context.inputs.measured
        self.nccl_log = PrintedNcclLog(context.recorder.notify)
        self.cannot_resume: ControllerError | None = None  # raised if `Progress` finds no state of its own either
        self.shards: Shards | None = None
        self.may_restart = may_restart(context.config, context.public.scaling_config)
        self._places: list[requests.WorkerPlace] = []
        self._distant: list[int] = []  # the hosts that do not see the run directory
        self._context = context
        self._job = context.job
        self._provider = context.provider
        self._network = context.config.network or NetworkConfig()
        self._notify = context.recorder.notify
        self._agents = agents
        self._transfer = transfer
        self._attempt = attempt
        self._world_size = len(agents.host_of_rank)
        self._devices = [number_devices(host.gpus_by_worker) for host in agents.hosts]
        self._shares_gpu = any(sum(map(len, by_worker)) > len(visible) for visible, by_worker in self._devices)
        self._backend = self._job.framework.backend(any(visible for visible, _ in self._devices), self._shares_gpu)

    def prepare(self) -> Measured:
        """The hosts import the framework while the network is measured."""
        with self._context.using_run_directory():
            self._renew_staging()
        self.prepare_hosts()
        if self._backend is None:
            return Measured()
        self._context.recorder.note("phase", name="measure")
        if self._shares_gpu and self._backend == "gloo" and not self._job.connects_itself:
            self._notify("workers share a GPU, which NCCL does not allow, so they use Gloo")
        elif self._shares_gpu and self._backend not in ("grpc", "tcp4"):
            self._notify(
                "warning: workers share a GPU, which NCCL does not allow, so use Gloo or give each worker a whole GPU"
            )
        self.verdict = verdict = self.measure()
        if verdict.choice is None:
            return Measured(verdict.error(), may_work=False)
        workers, hosts = count(self._world_size, "worker"), count(len(self._agents.hosts), "host")
        self._notify(f"{workers} on {hosts}, {describe_choice(verdict.report, verdict.choice)}")
        for warning in verdict.warnings():
            self._notify(warning)
        self.slowest_link = slowest_link(self._agents, verdict.report, verdict.choice, self._context.link_speeds)
        return Measured(verdict.error() if verdict.choice.one_way else None)

    def measure(self) -> NetworkVerdict:
        is_guess = self._job.connects_itself and not getattr(self._job.framework, "group_backend", None)
        given = self._network._settings(self._provider.can_tunnel)
        report = survey(self._agents, self._backend, given, is_guess=is_guess, beside_job=self.verdict is not None)
        verdict = judge(consider_tunnels(self._agents, report, self._network) if self._provider.can_tunnel else report)
        self._save(verdict)
        return verdict

    def check(self) -> Checked:
        if not self.verdict or not self._job.framework.can_be_checked:
            self._notify("warning: not checked: the check is for PyTorch jobs")
            return Checked()
        gpus = [range(len(visible)) for visible, _ in self._devices]
        verdict, outcome = check_hosts(self._agents, self.verdict, gpus, self._notify)
        self._save(verdict)
        return outcome

    def start(self) -> Reached:
        verdict, hosts = self.verdict, range(len(self._agents.hosts))
        pins = [
            pin_for(verdict.report, verdict.choice, h) if verdict and verdict.choice else Pin((), {}) for h in hosts
        ]
        self.nccl_log.hosts_with_fabric = {self._agents.names[host] for host in hosts if pins[host].expects_fabric}
        if len(pins) > 1 and self._provider.sends_files_directly:
            self._transfer.addresses = {host: (pin.ips[0], pin.ports) for host, pin in enumerate(pins) if pin.ips}
        shards, resume_from = self._share_out_datasets(), self._hand_out_checkpoint()
        places = self._worker_places(verdict, pins)
        self._places = places
        self._context.note_hosts([host.node for host in self._agents.hosts])
        for place in places:
            self._note_place(place)
        asked = self._start_requests(places, shards, resume_from)
        self._context.recorder.note("phase", name="import")
        self._agents.call_all(asked)
        return Reached("started")

    def note_found(self, rank: int, host: int) -> None:
        """A command's own launcher has put this rank there."""
        first = next(place for place in self._places if place.node_rank == host)
        local_rank = self._agents.host_of_rank[:rank].count(host)
        self._note_place(dataclasses.replace(first, rank=rank, gpus=first.gpus and (local_rank,)))

    def _note_place(self, place: requests.WorkerPlace) -> None:
        self._context.recorder.note(
            "worker_placed",
            rank=place.rank,
            host=self._agents.names[place.node_rank],
            addresses=list(place.pin.ips),
            device=f"cuda:{place.gpus[0]}" if place.gpus else "cpu",
            **({"TF_CONFIG": tf_config_of(place)} if place.servers else {}),
        )

    def close(self) -> None:
        if shards := self.shards:
            self.shards = None
            shards.close()

    def _renew_staging(self) -> None:
        """A full disk matters only once there is something to store, and whoever stores it then makes the folder."""
        for earlier in set(self._context.run.staging.iterdir()) - {self.staging}:
            shutil.rmtree(earlier, ignore_errors=True)
        try:
            self.staging.mkdir(exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise

    def _save(self, verdict: NetworkVerdict) -> None:
        self._context.recorder.save(NETWORK_FILE, to_json(verdict).encode())

    def prepare_hosts(self) -> None:
        project = self._context.project
        sources = project.sources() if project.is_unlike_folder or not self._provider.shares_interpreter else None
        if sources:
            project.send(self._agents, self._transfer)
        has_cpus = "CPU" in (self._context.public.scaling_config.resources_per_worker or {})
        # As under torchrun, where a worker may use more GPUs than one.
        sees_all = "gpus" in self._context.inputs.unspecified and self._context.public.scaling_config.workers_per_host
        asked = {}
        for index, (host, (visible, _)) in enumerate(zip(self._agents.hosts, self._devices, strict=True)):
            # A shared host's GPUs belong to those who reserved them.
            is_confined = self._provider.is_shared or (visible and not sees_all)
            usual_threads = self._job.framework.default_threads(len(host.gpus_by_worker))
            asked[index] = requests.Prepare(
                gpus=visible if is_confined else None,
                threads=host.threads if has_cpus or usual_threads is None else usual_threads,
                has_port_range=bool(self._network.ports or self._network.tunnel or os.environ.get(PORTS_VARIABLE)),
                staging=os.fsencode(self.staging),
                preload=self._job.framework.preload,
                variables=variables_for_workers(os.environ) | {ON_WRONG_VARIABLE: on_wrong(os.environ)},
                cwd=os.getcwdb(),
                sources=sources,
                reads_stdin=self._job.reads_stdin,
            )
        prepared = self._agents.call_all(asked, tuple[bool, bytes])
        self._transfer.inboxes = {host: os.fsdecode(inbox) for host, (_, inbox) in prepared.items()}
        self._distant = [host for host, (sees_run, _) in prepared.items() if not sees_run]

    def _share_out_datasets(self) -> Shards:
        inputs, nodes = self._context.inputs, [self._agents.hosts[host].node.id for host in self._agents.host_of_rank]
        if inputs.datasets and not self._provider.carries_files:
            raise ControllerError("datasets: sending them to the other hosts needs TRAINWIRE_SECRET on every host.")
        try:
            self.shards = Shards(inputs.datasets, inputs.data_config, nodes, self._provider.has_ray)
        except Exception as error:
            raise ControllerError(f"datasets: cannot share them out: {error!r}", error) from error
        return self.shards

    def _hand_out_checkpoint(self) -> dict[int, str]:
        """By host: where the checkpoint to resume from lies."""
        checkpoints, first = self._context.run.checkpoints, self._context.inputs.first_checkpoint
        with self._context.using_run_directory():
            folder = checkpoints.latest_intact(self._context.note_damage)
        if (folder or first) and self._distant and not self._provider.carries_files:
            self._go_without_checkpoint()
            return {}
        if folder:
            self._notify(f"resuming from {checkpoints.store.place_of(checkpoints.of_series()[-1])}")
        elif first:
            # Hosts that see the run directory need not see this, so it is copied in.
            self._notify(f"starting from {first.path}")
            folder = Path(first.to_directory(self.staging / "first"))
        else:
            return {}
        sent = self._transfer.push_to_all(folder, self._distant)
        return {host: sent.get(host, str(folder)) for host in range(len(self._agents.hosts))}

    def _hand_out_jobs_own(self) -> dict[int, JobCheckpoint]:
        try:
            return self._context.job_checkpoints.hand_out(self._agents, self._transfer)
        except (OSError, CallError) as error:
            self._agents.check_cancelled()
            self._notify(f"warning: not every host has the job's own checkpoint: {error}")
            return {}

    def _go_without_checkpoint(self) -> None:
        """All ranks must start alike, and none afresh over earlier work. Only `Progress` has another way to go on."""
        self.cannot_resume = ControllerError(
            f"Cannot resume: the checkpoint cannot reach {self._agents.names.of(self._distant)}. Set TRAINWIRE_SECRET "
            "on every host, or give all a storage path on a shared disk. To start afresh, give the run another name."
        )
        if not self._context.ranks_with_progress:
            raise self.cannot_resume

    def _tensorflow_servers(self, pins: Sequence[Pin]) -> tuple[str, ...]:
        """By rank."""
        if not self._job.framework.writes_tf_config:
            return ()
        sizes = [len(host.gpus_by_worker) for host in self._agents.hosts]
        asked = {host: requests.ReservePorts(sizes[host], pin.ports) for host, pin in enumerate(pins)}
        ports = self._agents.call_all(asked, list[int])
        if self._backend == "grpc":  # a script of an unknown framework gets it too, and is most likely PyTorch's
            self._notify(f"each worker's TF_CONFIG is in {self._context.run.path / LOG_FILE}")
        return tuple(endpoint(pin.ips[0], port) for host, pin in enumerate(pins) for port in ports[host])

    def _worker_places(self, verdict: NetworkVerdict | None, pins: Sequence[Pin]) -> list[requests.WorkerPlace]:
        store = verdict.choice.store if verdict and verdict.choice else None
        store_ip, store_port = store.address.ip if store else "", 0
        if store and self._job.finds_workers:  # launchers take the first host for it, and bind the port themselves
            store_ip = pins[0].ips[0] if store.host else store_ip
            (store_port,) = self._agents.call(0, requests.ReservePorts(1, pins[0].ports), list[int])
        elif store and self._job.framework.has_store:
            store_port = self._agents.call(
                store.host, requests.OpenStore(store.address.ip, pins[store.host].ports), int
            )
        # Where we connect the workers, the life cycle keeps the deadline.
        connect_error = verdict.connect_error() if verdict and self._job.connects_itself else ""
        servers = self._tensorflow_servers(pins)
        sizes = tuple(len(by_worker) for _, by_worker in self._devices)
        slots = [(host, *slot) for host, (_, by_worker) in enumerate(self._devices) for slot in enumerate(by_worker)]
        return [
            requests.WorkerPlace(
                attempt=self._attempt,
                max_restarts=self._context.config.failure_config.max_failures,
                rank=rank,
                world_size=self._world_size,
                local_rank=local_rank,
                local_world_size=len(self._devices[host][1]),
                node_rank=host,
                node_count=len(self._devices),
                workers_by_host=sizes,
                gpus=gpus,
                shares_gpu=self._shares_gpu,
                pin=pins[host],
                store_ip=store_ip,
                store_port=store_port,
                store_is_first=bool(store and store.host == 0),
                servers=servers,
                connect_error=connect_error,
                may_restart=self.may_restart,
                resumes_trainers=self._context.resumes_trainers,
            )
            for rank, (host, local_rank, gpus) in enumerate(slots)
        ]

    def _start_requests(
        self, places: Sequence[requests.WorkerPlace], shards: Shards, resume_from: Mapping[int, str]
    ) -> dict[int, requests.StartWorkers]:
        context, job = self._context, pickle.dumps(self._job)
        # All ranks must read alike, and hosts that carry no files cannot be given the originals.
        files = ProjectFiles()
        if self._provider.carries_files:
            files = context.project.files_for_workers(context.written_by_job, self._attempt > 0)
        storage = b""
        with contextlib.suppress(Exception):  # a custom file system need not pickle
            storage = pickle.dumps(context.run.storage)
        asked, job_checkpoints = {}, self._hand_out_jobs_own()
        for host, group in itertools.groupby(places, lambda place: place.node_rank):
            on_host = list(group)
            packed = {place.rank: shards.packed_for(place.rank) for place in on_host}
            asked[host] = requests.StartWorkers(
                on_host,
                resume_from=os.fsencode(resume_from.get(host, "")),
                staging=b"" if host in self._distant else os.fsencode(self.staging),
                run_name=os.fsencode(context.run.name),
                run_path=os.fsencode(context.run.path),
                run_id=context.public.run_id,
                state_key=context.state_key if self._provider.carries_files else b"",
                job=job,
                inputs=pickle.dumps(JobInputs(storage, context.inputs.metadata, packed, files)),
                is_command=self._job.finds_workers,
                job_checkpoint=job_checkpoints.get(host),
            )
        return asked


def check_hosts(
    agents: Agents, measured: NetworkVerdict, gpus: Sequence[Sequence[int]], notify: Notify
) -> tuple[NetworkVerdict, Checked]:
    """The check before training, as a run makes it."""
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


class PrintedNcclLog:
    """NCCL's log, where NCCL_DEBUG=INFO sends it to the workers' output. A worker reads any other log itself."""

    def __init__(self, notify: Notify) -> None:
        self.hosts_with_fabric: set[str] = set()
        self._notify = notify
        self._settings: dict[str, str] = {}

    def hear(self, host: str, line: str) -> None:
        if host not in self.hosts_with_fabric or "NCCL INFO" not in line:
            return
        self._settings.update(_SETTING.findall(line))
        if network_in(line + "\n") == "Socket":
            self.hosts_with_fabric = set()  # once is enough
            if text := sockets_warning(host, self._settings):
                self._notify(text)
