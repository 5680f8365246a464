"""What stays the same through all attempts of a run."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainwire._agent.worker.jobs import Job
from trainwire._errors import ControllerError
from trainwire._hosts.placement import Node
from trainwire._hosts.provider import EngineChoice, HostProvider
from trainwire._net.explain.verdict import NetworkVerdict
from trainwire._net.timing import Speeds, TimedLink
from trainwire._run.config import RunConfig
from trainwire._run.config.run import ValidationConfig
from trainwire._run.storage.checkpoint import Checkpoint
from trainwire._run.storage.index import Entry
from trainwire._run.storage.run_directory import RunDirectory
from trainwire._run.view.find import storage_folder
from trainwire._supervisor.callbacks import TrainRunContext
from trainwire._supervisor.checkpoints.jobs_own import JobCheckpoints
from trainwire._supervisor.datasets import DataConfig
from trainwire._supervisor.project.results_record import note_hosts
from trainwire._supervisor.project.sending import Project
from trainwire._supervisor.project.snapshot import Selection
from trainwire._supervisor.project.start import TypedStart
from trainwire._supervisor.recorder import Recorder


@dataclass(frozen=True)
class Inputs:
    """What a run brings beside its job."""

    train_loop_config: Mapping[str, Any] | None = None
    datasets: Mapping[str, Any] = field(default_factory=dict)
    data_config: DataConfig = field(default_factory=DataConfig)
    metadata: dict[str, Any] = field(default_factory=dict)
    first_checkpoint: Checkpoint | None = None
    saved_files: Mapping[str, bytes] = field(default_factory=dict)  # for `restore`
    unspecified: Collection[str] = ()  # see `HostProvider.open`
    provided: tuple[EngineChoice, HostProvider] | None = None  # hosts that have come together already
    has_no_size: bool = False  # a trainer without a ScalingConfig: see `HostProvider.decides_size`
    may_restart: bool = True  # not a WorkerGroup, whose workers hold state
    validation: ValidationConfig | None = None
    measured: tuple[NetworkVerdict, TimedLink | None] | None = None  # where the hosts have met before the run
    selection: Selection = field(default_factory=Selection)
    start: TypedStart | None = None  # where `trainwire resume` can repeat it


@dataclass(frozen=True)
class RunContext:
    job: Job
    inputs: Inputs
    public: TrainRunContext  # what callbacks are given
    run: RunDirectory
    recorder: Recorder
    provider: HostProvider
    project: Project
    engine: str
    job_checkpoints: JobCheckpoints
    resumes_trainers: bool = False
    state_key: bytes = field(default_factory=secrets.token_bytes, repr=False)  # see `WorkerSpec`
    link_speeds: Speeds = field(default_factory=dict)
    slow_causes_told: set[str] = field(default_factory=set)
    findings_told: set[tuple[str, ...]] = field(default_factory=set)
    ranks_with_progress: set[int] = field(default_factory=set)  # that have used `Progress`, in any attempt
    series_in_use: set[str] = field(default_factory=set)  # of checkpoints that workers have asked to resume from
    written_by_job: set[bytes] = field(default_factory=set)  # see `events.Wrote`

    @property
    def config(self) -> RunConfig:
        return self.public.run_config

    @property
    def identity(self) -> dict[str, object]:
        """The fields of `run_started`, but for the job's size."""
        keep = self.config.checkpoint_config
        ranking = {"score": keep.checkpoint_score_attribute, "score_order": keep.checkpoint_score_order}
        return {
            "name": self.run.name,
            "engine": self.engine,
            "pid": os.getpid(),
            "host": socket.gethostname(),
            **ranking,
        }

    @property
    def typed_name(self) -> str:
        """By which a command finds this run."""
        return self.run.name if self.run.path == storage_folder(None) / self.run.name else str(self.run.path)

    def note_hosts(self, nodes: Sequence[Node]) -> None:
        note_hosts(self.run.path, self.typed_name, self.project, self.engine, nodes, self.config)

    def note_damage(self, entry: Entry, damage: str) -> None:
        place = self.run.checkpoints.store.place_of(entry)
        self.recorder.note("checkpoint_removed", name=entry.name, reason="damaged")
        self.recorder.notify(f"warning: {place} is damaged, and will not be used: {damage}")

    @contextlib.contextmanager
    def using_run_directory(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise ControllerError(f"Cannot use the run directory {self.run.place}: {cause}.", error) from None
