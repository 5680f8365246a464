"""Takes placed hosts to running workers: prepare, measure, choose, pin, start."""

from __future__ import annotations

import os
from collections.abc import Sequence

from trainwire._config import NetworkConfig
from trainwire._control.crew import START_DEADLINE_S, Crew
from trainwire._control.shipping import ship_checkpoint, ship_working_directory
from trainwire._engines.base import Notify
from trainwire._engines.gpus import number_devices
from trainwire._net.explain.render import describe_choice
from trainwire._net.explain.verdict import Verdict, judge
from trainwire._net.explain.words import count
from trainwire._net.pin import Pin, pin_for, tf_config
from trainwire._net.report import endpoint
from trainwire._net.saved import to_json
from trainwire._net.survey import survey
from trainwire._storage.run_directory import LOG_FILE, NETWORK_FILE, RunDirectory
from trainwire._worker.agent import HostAgent
from trainwire._worker.process import Job
from trainwire._worker.sources import collect_sources
from trainwire._worker.specs import HostSpec, WorkerSpec


class Launch:
    def __init__(self, crew: Crew, run: RunDirectory, job: Job, notify: Notify) -> None:
        self._crew = crew
        self._run = run
        self._job = job
        self._notify = notify
        self._world_size = sum(len(host.gpus_by_worker) for host in crew.hosts)
        self._devices = [number_devices(host.gpus_by_worker) for host in crew.hosts]
        self._shares_gpu = any(sum(map(len, by_worker)) > len(visible) for visible, by_worker in self._devices)

    def start(self, network: NetworkConfig) -> Verdict:
        # The hosts import the framework while the network is measured.
        sees_run = self._prepare_hosts()
        verdict = self._measure(network)
        specs = self._worker_specs(verdict, sees_run, self._hand_out_checkpoint(sees_run))
        for spec in (spec for on_host in specs for spec in on_host):
            host = self._crew.names[spec.node_rank]
            extra = {"TF_CONFIG": spec.tf_config} if spec.tf_config else {}
            self._run.log.append(
                "worker_placed", None, rank=spec.rank, host=host, addresses=list(spec.pin.ips), **extra
            )
        submit = self._crew.engine.submit
        starts = {host: submit(host, HostAgent.start_workers, self._job, on_host) for host, on_host in enumerate(specs)}
        self._crew.gather(starts, "start workers", START_DEADLINE_S)
        return verdict

    def _prepare_hosts(self) -> dict[int, bool]:
        engine = self._crew.engine
        sources = None if engine.shares_interpreter else collect_sources(self._job.script_folder)
        if sources and self._job.is_script:
            ship_working_directory(self._crew, self._notify)
        calls = {}
        for index, (host, (visible, _)) in enumerate(zip(self._crew.hosts, self._devices, strict=True)):
            # A Ray node's GPUs belong to those who reserved them.
            variables = {"CUDA_VISIBLE_DEVICES": ",".join(visible)} if visible or sources else {}
            spec = HostSpec(
                self._job.framework.preload,
                variables,
                host.threads,
                os.getcwd(),
                str(self._run.staging),
                sources,
                self._job.is_script,
            )
            calls[index] = engine.submit(index, HostAgent.prepare, spec)
        return self._crew.gather(calls, "start", START_DEADLINE_S)

    def _measure(self, network: NetworkConfig) -> Verdict:
        use_gpu = any(visible for visible, _ in self._devices)
        backend = self._job.framework.backend(use_gpu, self._shares_gpu)
        if self._shares_gpu and backend == "gloo":
            self._notify("workers share a GPU, which NCCL does not allow, so they use Gloo")
        verdict = judge(survey(self._crew, backend, tuple(network.use), tuple(network.avoid)))
        (self._run.path / NETWORK_FILE).write_text(to_json(verdict), encoding="utf-8")
        if verdict.choice is None:
            raise verdict.error()
        workers, hosts = count(self._world_size, "worker"), count(len(self._crew.hosts), "host")
        self._notify(f"{workers} on {hosts}, {describe_choice(verdict.report, verdict.choice)}")
        for warning in verdict.warnings():
            self._notify(warning)
        return verdict

    def _hand_out_checkpoint(self, sees_run: dict[int, bool]) -> dict[int, str]:
        """By host: where the checkpoint to resume from lies."""
        if not self._run.checkpoints:
            return {}
        latest = self._run.checkpoints[-1][0]
        self._notify(f"resuming from {latest}")
        lacking = [host for host, sees in sees_run.items() if not sees]
        return dict.fromkeys(sees_run, str(latest)) | ship_checkpoint(self._crew, lacking, latest)

    def _tf_configs(self, pins: Sequence[Pin]) -> list[str]:
        """By rank."""
        if not self._job.framework.writes_tf_config:
            return [""] * self._world_size
        submit, hosts = self._crew.engine.submit, list(enumerate(self._crew.hosts))
        calls = {index: submit(index, HostAgent.reserve_ports, len(host.gpus_by_worker)) for index, host in hosts}
        ports = self._crew.gather(calls, "reserve ports", START_DEADLINE_S)
        workers = [endpoint(pin.ips[0], port) for host, pin in enumerate(pins) for port in ports[host]]
        self._notify(f"each worker's TF_CONFIG is in {self._run.path / LOG_FILE}")
        return [tf_config({"worker": workers}, "worker", rank) for rank in range(self._world_size)]

    def _worker_specs(
        self, verdict: Verdict, sees_run: dict[int, bool], resume_from: dict[int, str]
    ) -> list[Sequence[WorkerSpec]]:
        assert verdict.choice
        store = verdict.choice.store
        doubt = verdict.doubt() if self._job.is_script else ""  # the watch covers a trainer
        store_port = 0
        if self._job.framework.has_store:
            store_port = self._crew.call(store.host, HostAgent.open_store, store.address.ip)
        pins = [pin_for(verdict.report, verdict.choice, host) for host in range(len(self._devices))]
        tf_configs = self._tf_configs(pins)
        specs: list[Sequence[WorkerSpec]] = []
        first_rank = 0
        for host, (_, by_worker) in enumerate(self._devices):
            specs.append(
                [
                    WorkerSpec(
                        run_name=self._run.name,
                        rank=first_rank + local_rank,
                        world_size=self._world_size,
                        local_rank=local_rank,
                        local_world_size=len(by_worker),
                        node_rank=host,
                        node_count=len(self._devices),
                        gpus=gpus,
                        shares_gpu=self._shares_gpu,
                        pin=pins[host],
                        store_ip=store.address.ip,
                        store_port=store_port,
                        doubt=doubt,
                        tf_config=tf_configs[first_rank + local_rank],
                        staging=str(self._run.staging) if sees_run[host] else "",
                        resume_from=resume_from.get(host, ""),
                    )
                    for local_rank, gpus in enumerate(by_worker)
                ]
            )
            first_rank += len(by_worker)
        return specs
