"""Takes placed hosts to running workers: prepare, measure, choose, pin, start."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Sequence
from pathlib import Path

from trainwire._config import NetworkConfig
from trainwire._control.courier import Courier
from trainwire._control.crew import START_DEADLINE_S, Crew
from trainwire._control.datasets import Shards
from trainwire._control.setting import Setting
from trainwire._engines.gpus import number_devices
from trainwire._net.explain.render import describe_choice
from trainwire._net.explain.verdict import Verdict, judge
from trainwire._net.explain.words import count
from trainwire._net.pin import Pin, pin_for, tf_config
from trainwire._net.report import endpoint
from trainwire._net.saved import to_json
from trainwire._net.settings import PORTS_VARIABLE
from trainwire._net.survey import survey
from trainwire._storage.index import Entry
from trainwire._storage.run_directory import LOG_FILE, NETWORK_FILE
from trainwire._worker.agent import CHECKPOINTS_FOLDER, HostAgent
from trainwire._worker.sources import collect_sources
from trainwire._worker.specs import HostSpec, WorkerSpec


class Launch:
    def __init__(self, setting: Setting, crew: Crew, courier: Courier, staging: Path, attempt: int) -> None:
        self.inboxes: dict[int, str] = {}  # by host, a folder for checkpoints
        self._distant: list[int] = []  # the hosts that do not see the run directory
        self._setting = setting
        self._job = setting.job
        self._network = setting.config.network or NetworkConfig()
        self._notify = setting.recorder.notify
        self._crew = crew
        self._courier = courier
        self._staging = staging
        self._attempt = attempt
        self._world_size = len(crew.host_of_rank)
        self._devices = [number_devices(host.gpus_by_worker) for host in crew.hosts]
        self._shares_gpu = any(sum(map(len, by_worker)) > len(visible) for visible, by_worker in self._devices)
        self._backend = self._job.framework.backend(any(visible for visible, _ in self._devices), self._shares_gpu)

    def prepare(self) -> Verdict | None:
        """The hosts import the framework while the network is measured. Raises NetworkError."""
        self._prepare_hosts()
        if self._backend is None:
            return None
        self._setting.recorder.note("phase", name="measure")
        if self._shares_gpu and self._backend != "grpc":
            is_settled = self._backend == "gloo" and not self._job.is_script
            outcome = "so they use Gloo" if is_settled else "so use Gloo or give each worker a whole GPU"
            self._notify(f"{'warning: ' * (not is_settled)}workers share a GPU, which NCCL does not allow, {outcome}")
        verdict = self.measure()
        if verdict.choice is None:
            raise verdict.error()
        workers, hosts = count(self._world_size, "worker"), count(len(self._crew.hosts), "host")
        self._notify(f"{workers} on {hosts}, {describe_choice(verdict.report, verdict.choice)}")
        for warning in verdict.warnings():
            self._notify(warning)
        return verdict

    def measure(self) -> Verdict:
        verdict = judge(survey(self._crew, self._backend, self._network._settings()))
        (self._setting.run.path / NETWORK_FILE).write_text(to_json(verdict), encoding="utf-8")
        return verdict

    def start(self, verdict: Verdict | None, shards: Shards) -> None:
        hosts = range(len(self._crew.hosts))
        pins = [
            pin_for(verdict.report, verdict.choice, h) if verdict and verdict.choice else Pin((), {}) for h in hosts
        ]
        if len(pins) > 1:
            self._courier.addresses = {host: (pin.ips[0], pin.ports) for host, pin in enumerate(pins) if pin.ips}
        specs = self._worker_specs(verdict, pins, shards)
        for spec in specs:
            self._setting.run.log.append(
                "worker_placed",
                None,
                rank=spec.rank,
                host=self._crew.names[spec.node_rank],
                addresses=list(spec.pin.ips),
                device=f"cuda:{spec.gpus[0]}" if spec.gpus else "cpu",
                **({"TF_CONFIG": spec.tf_config} if spec.tf_config else {}),
            )
        on_host = {host: [spec for spec in specs if spec.node_rank == host] for host in hosts}
        starts = {host: self._crew.submit(host, HostAgent.start_workers, self._job, on_host[host]) for host in hosts}
        self._crew.gather(starts, "start workers", START_DEADLINE_S)

    def _prepare_hosts(self) -> None:
        sources = None if self._crew.engine.shares_interpreter else collect_sources(self._job.script_folder)
        if sources and self._job.is_script:
            self._courier.ship_working_directory(self._notify)
        calls = {}
        for index, (host, (visible, _)) in enumerate(zip(self._crew.hosts, self._devices, strict=True)):
            # A Ray node's GPUs belong to those who reserved them.
            variables = {"CUDA_VISIBLE_DEVICES": ",".join(visible)} if visible or sources else {}
            spec = HostSpec(
                self._job.framework.preload,
                variables,
                host.threads,
                os.getcwd(),
                str(self._staging),
                sources,
                self._job.is_script,
                has_port_range=bool(self._network.ports or os.environ.get(PORTS_VARIABLE)),
            )
            calls[index] = self._crew.submit(index, HostAgent.prepare, spec)
        for index, (sees_run, scratch) in self._crew.gather(calls, "start", START_DEADLINE_S).items():
            self.inboxes[index] = f"{scratch}/{CHECKPOINTS_FOLDER}/{self._attempt}"
            self._distant += [] if sees_run else [index]

    def _hand_out_checkpoint(self) -> dict[int, str]:
        """By host: where the checkpoint to resume from lies."""
        checkpoints, first = self._setting.run.checkpoints, self._setting.inputs.first_checkpoint

        def warn(entry: Entry, damage: str) -> None:
            self._setting.recorder.note("checkpoint_removed", name=entry.name, reason="damaged")
            self._notify(f"warning: {checkpoints.store.place_of(entry)} is damaged, and will not be used: {damage}")

        if folder := checkpoints.latest_intact(warn):
            self._notify(f"resuming from {checkpoints.store.place_of(checkpoints.entries[-1])}")
        elif first:
            # Hosts that see the run directory need not see this, so it is copied in.
            self._notify(f"starting from {first.path}")
            folder = Path(first.to_directory(self._staging / "first"))
        else:
            return {}
        sent = self._courier.push_to_all(folder, {host: f"{self.inboxes[host]}/resume" for host in self._distant})
        return dict.fromkeys(range(len(self._crew.hosts)), str(folder)) | sent

    def _tf_configs(self, pins: Sequence[Pin]) -> list[str]:
        """By rank."""
        if not self._job.framework.writes_tf_config:
            return [""] * self._world_size
        submit, hosts = self._crew.submit, list(enumerate(self._crew.hosts))
        calls = {
            index: submit(index, HostAgent.reserve_ports, len(host.gpus_by_worker), pins[index].ports)
            for index, host in hosts
        }
        ports = self._crew.gather(calls, "reserve ports", START_DEADLINE_S)
        workers = [endpoint(pin.ips[0], port) for host, pin in enumerate(pins) for port in ports[host]]
        self._notify(f"each worker's TF_CONFIG is in {self._setting.run.path / LOG_FILE}")
        return [tf_config({"worker": workers}, "worker", rank) for rank in range(self._world_size)]

    def _worker_specs(self, verdict: Verdict | None, pins: Sequence[Pin], shards: Shards) -> list[WorkerSpec]:
        run, resume_from = self._setting.run, self._hand_out_checkpoint()
        store = verdict.choice.store if verdict and verdict.choice else None
        store_port = 0
        if store and self._job.framework.has_store:
            store_port = self._crew.call(store.host, HostAgent.open_store, store.address.ip, pins[store.host].ports)
        doubt = verdict.doubt() if verdict and self._job.is_script else ""  # the watch covers a trainer
        tf_configs = self._tf_configs(pins)
        storage = b""
        with contextlib.suppress(Exception):  # a custom file system need not pickle
            storage = pickle.dumps(run.storage)
        seats = [(host, *seat) for host, (_, by_worker) in enumerate(self._devices) for seat in enumerate(by_worker)]
        return [
            WorkerSpec(
                run_name=run.name,
                run_path=str(run.path),
                storage=storage,
                attempt=self._attempt,
                max_restarts=self._setting.config.failure_config.max_failures,
                rank=rank,
                world_size=self._world_size,
                local_rank=local_rank,
                local_world_size=len(self._devices[host][1]),
                node_rank=host,
                node_count=len(self._devices),
                gpus=gpus,
                shares_gpu=self._shares_gpu,
                pin=pins[host],
                store_ip=store.address.ip if store else "",
                store_port=store_port,
                store_is_first=bool(store and store.host == 0),
                doubt=doubt,
                tf_config=tf_configs[rank],
                staging="" if host in self._distant else str(self._staging),
                resume_from=resume_from.get(host, ""),
                shards=shards.packed_for(rank),
                metadata=self._setting.inputs.metadata,
            )
            for rank, (host, local_rank, gpus) in enumerate(seats)
        ]
