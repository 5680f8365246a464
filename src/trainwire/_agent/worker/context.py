"""What a training function calls."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from trainwire._agent.protocol.events import GATHER, Annotated, Fetch, ListCheckpoints, Meet, Value
from trainwire._agent.worker.ray_link import default_to_device
from trainwire._agent.worker.session import current_session
from trainwire._agent.worker.specs import WorkerSpec
from trainwire._agent.worker.uploader import Upload
from trainwire._boot._trainwire_stacks import short_name
from trainwire._errors import PreemptionInfo
from trainwire._run.config import check_choice, refuse_if
from trainwire._run.config.run import ValidationTaskConfig, encode_task
from trainwire._run.storage.checkpoint import (
    RANKS_FOLDER,
    Checkpoint,
    CheckpointConsistencyMode,
    CheckpointUploadMode,
    ReportedCheckpoint,
    ReportedCheckpointStatus,
    own_checkpoint,
)
from trainwire._run.storage.paths import Place, local_filesystem

_VALIDATION_POLL_S = 0.25


@dataclass(frozen=True)
class Storage:
    experiment_dir_name: str
    storage_fs_path: str
    experiment_fs_path: str
    storage_filesystem: Any


class TrainContext:
    """This worker's place in the run. Get it from `get_context()`."""

    def get_experiment_name(self) -> str:
        """Returns the run's name."""
        return current_spec("get_experiment_name").run_name

    def get_world_size(self) -> int:
        """Returns the number of workers on all hosts."""
        return current_spec("get_world_size").world_size

    def get_world_rank(self) -> int:
        """Returns this worker's number among all workers, from 0."""
        return current_spec("get_world_rank").rank

    def get_local_rank(self) -> int:
        """Returns this worker's number on its host, from 0."""
        return current_spec("get_local_rank").local_rank

    def get_local_world_size(self) -> int:
        """Returns the number of workers on this host."""
        return current_spec("get_local_world_size").local_world_size

    def get_node_rank(self) -> int:
        """Returns this host's number, from 0."""
        return current_spec("get_node_rank").node_rank

    def get_storage(self) -> Storage:
        """Where the driver stores the run. It needs pyarrow."""
        spec = current_spec("get_storage")
        storage: Place = pickle.loads(spec.storage)
        filesystem = storage.filesystem or local_filesystem()
        return Storage(spec.run_name, storage.path, (storage / spec.run_name).path, filesystem)

    def get_metadata(self) -> dict[str, Any]:
        """The trainer's `metadata`."""
        return dict(current_spec("get_metadata").metadata)

    def get_trial_name(self) -> str:
        """Returns the run's name. Older scripts know a run as a trial."""
        return self.get_experiment_name()

    def get_trial_id(self) -> str:
        """Returns the run's name."""
        return self.get_experiment_name()

    def get_trial_dir(self) -> str:
        """Returns the run directory."""
        return current_spec("get_trial_dir").run_path


def get_context() -> TrainContext:
    """Returns this worker's rank, the number of workers, and the like."""
    current_session("get_context")
    return TrainContext()


def report(
    metrics: Mapping[str, Any],
    checkpoint: Checkpoint | None = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.SYNC,
    delete_local_checkpoint_after_upload: bool | None = None,
    checkpoint_upload_fn: Callable[[Checkpoint, str], Checkpoint] | None = None,
    validation: bool | ValidationTaskConfig = False,
) -> None:
    """Records metrics, and stores the checkpoint's files. It is no barrier.

    The files that ranks give in the same call form one checkpoint. A rank that has none need not call it.

    Args:
        metrics: Numbers, tensors, text and the like, by name.
        checkpoint: This worker's files.
        checkpoint_dir_name: The checkpoint's name in the run directory. By default, checkpoints are numbered.
        checkpoint_upload_mode: With `ASYNC`, leave the folder alone afterwards. With `NO_UPLOAD`, `checkpoint` is a
            folder that you have made in the run directory.
        delete_local_checkpoint_after_upload: By default, only `ASYNC` deletes the folder once it is stored.
        checkpoint_upload_fn: Stores the files in your own way. It takes `checkpoint` and a name that is the same on
            all ranks, and returns the `Checkpoint` that it has made in the run directory.
        validation: Whether the trainer's `validation_config` is to score this checkpoint, or with which settings.
    """
    session, caller = current_session("report"), sys._getframe(1)
    site = (short_name(caller.f_code.co_filename), caller.f_lineno)
    if checkpoint is None:
        if validation:
            raise ValueError("report(validation) needs a checkpoint. Leave it out on the ranks that give none.")
        session.reporter.report(metrics, site)
        return
    given = getattr(checkpoint_upload_mode, "value", checkpoint_upload_mode)
    check_choice("report(checkpoint_upload_mode={!r})", given, CheckpointUploadMode.__members__)
    mode, delete = CheckpointUploadMode(given), delete_local_checkpoint_after_upload
    if delete is None:
        delete = mode.default_delete_local_checkpoint_after_upload()
    upload = Upload(
        own_checkpoint("report(checkpoint)", checkpoint), delete, checkpoint_dir_name, encode_task(validation)
    )
    upload_function = _leave_in_place if mode is CheckpointUploadMode.NO_UPLOAD else checkpoint_upload_fn
    session.reporter.report_checkpoint(metrics, site, upload, mode is CheckpointUploadMode.ASYNC, upload_function)


def _leave_in_place(checkpoint: Checkpoint, name: str) -> Checkpoint:
    return checkpoint


def get_checkpoint() -> Checkpoint | None:
    """The checkpoint to resume from or, once this worker has reported one, the latest."""
    session = current_session("get_checkpoint")
    if session.reporter.gave_checkpoint and (reported := _list_checkpoints("get_checkpoint", None)):
        return reported[-1].checkpoint
    return _RanksCheckpoint(session.spec.resume_from) if session.spec.resume_from else None


def get_all_reported_checkpoints(
    consistency_mode: CheckpointConsistencyMode = CheckpointConsistencyMode.VALIDATED, timeout_s: float | None = None
) -> list[ReportedCheckpoint]:
    """The kept checkpoints, oldest first. It waits, up to `timeout_s`, for those that this worker has reported."""
    mode = getattr(consistency_mode, "value", consistency_mode)
    check_choice("get_all_reported_checkpoints(consistency_mode={!r})", mode, ("COMMITTED", "VALIDATED"))
    caller, deadline = "get_all_reported_checkpoints", time.monotonic() + (math.inf if timeout_s is None else timeout_s)
    listed = _list_checkpoints(caller, timeout_s)
    if mode == "VALIDATED" and current_session(caller).reporter.has_validations:
        pending = ReportedCheckpointStatus.PENDING_VALIDATION
        while any(one.status is pending for one in listed) and time.monotonic() < deadline:
            time.sleep(_VALIDATION_POLL_S)
            listed = _list_checkpoints(caller, 0)
    return listed


def get_dataset_shard(dataset_name: str | None = None, state_dict: dict[str, Any] | None = None) -> Any:
    """This worker's iterator over one of the trainer's `datasets`. With only one, the name may be left out."""
    session = current_session("get_dataset_shard")
    refuse_if(state_dict is not None, "get_dataset_shard(state_dict)", "a restart reads the dataset from its start.")
    packed = session.spec.shards
    name = next(iter(packed)) if dataset_name is None and len(packed) == 1 else dataset_name
    if name not in packed:
        raise KeyError(f"The trainer's `datasets` has no {name!r}. It has: {', '.join(packed) or 'nothing'}.")
    if name not in session.shards:
        session.shards[name] = pickle.loads(packed[name])
        if session.spec.gpus:
            default_to_device(session.shards[name], f"cuda:{session.spec.gpus[0]}")
    return session.shards[name]


def get_preemption_info() -> PreemptionInfo | None:
    """None until a worker or the driver gets SIGTERM, or Ray drains a host of the run.

    Call it equally often on every rank, and all see the notice at the same call. It waits for no peer until then.
    """
    return current_session("get_preemption_info").preemption.get()


def annotate(message: str, severity: str = "info", rank_zero_only: bool = True, **fields: Any) -> None:
    """Notes an event in the run's log and on the terminal."""
    session = current_session("annotate")
    check_choice("annotate(severity={!r})", severity, ("info", "warning", "error"))
    if session.spec.rank == 0 or not rank_zero_only:
        details = "".join(f" {name}={value!r}" for name, value in fields.items())
        session.link.send(Annotated(f"{severity}: {message}{details}"))


def current_spec(caller: str) -> WorkerSpec:
    return current_session(caller).spec


class _RanksCheckpoint(Checkpoint):
    """Where ranks gave different files under one name, this worker sees its own, in a folder of links."""

    def __init__(self, path: str) -> None:
        self._place = Place(path)
        self._own: Path | None = None

    @property
    def path(self) -> str:
        has_own_files = os.path.isdir(os.path.join(self._place.path, RANKS_FOLDER))
        return str(self._files()) if has_own_files else self._place.path

    def _files(self) -> Path:
        folder = self._folder()
        if not (folder / RANKS_FOLDER).is_dir():
            return folder
        if not self._own:
            session = current_session("get_checkpoint")
            own = Path(tempfile.mkdtemp(prefix="checkpoint_", dir=session.reporter.scratch))
            _link_files(folder, own)
            if (differing := folder / RANKS_FOLDER / str(session.spec.rank)).is_dir():
                _link_files(differing, own)
            self._own = own
        return self._own

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self._place.path,)


def _link_files(source: Path, target: Path) -> None:
    def link(file: str, name: str) -> None:
        Path(name).unlink(missing_ok=True)
        os.symlink(file, name)

    def leave_out(parent: str, names: list[str]) -> list[str]:
        return [RANKS_FOLDER] if Path(parent) == source else []

    shutil.copytree(source, target, ignore=leave_out, copy_function=link, dirs_exist_ok=True)


class _DriversCheckpoint(_RanksCheckpoint):
    """Lies where this host cannot see it, and is fetched when its files are first needed."""

    def __init__(self, path: str, name: str, remote_storage: bytes) -> None:
        super().__init__(path)
        self._name = name
        self._remote_storage = remote_storage

    @property
    def path(self) -> str:
        return self._place.path

    def _folder(self) -> Path:
        return Path(os.fsdecode(current_session("as_directory").link.ask(Fetch(self._name)).folder))

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.path, pickle.loads(self._remote_storage).filesystem if self._remote_storage else None)


def latest_of_series(series: str) -> ReportedCheckpoint | None:
    """For `Progress`."""
    return next(iter(_list_checkpoints("Progress", None, series)), None)


def _list_checkpoints(caller: str, seconds: float | None, series: str = "") -> list[ReportedCheckpoint]:
    session = current_session(caller)
    listed = None
    with contextlib.suppress(futures.TimeoutError):
        listed = session.link.ask(ListCheckpoints(session.reporter.flush(), series), caller, seconds)
    listed = listed or session.link.ask(ListCheckpoints(0))
    is_visible = listed.is_local and session.spec.staging
    remote_storage = b"" if listed.is_local else session.spec.storage
    reported = []
    for one in listed.checkpoints:
        path = os.fsdecode(one.path)
        checkpoint = _RanksCheckpoint(path) if is_visible else _DriversCheckpoint(path, one.name, remote_storage)
        reported.append(ReportedCheckpoint(checkpoint, one.metrics, ReportedCheckpointStatus[one.status]))
    return reported


# Lets workers exchange their addresses, for a framework that has no store of its own.


def gather_from_all(value: Any) -> list[Any]:
    """By rank. Each value must be plain data, since hosts without a secret exchange nothing else."""
    gathered = current_session(GATHER).link.ask(Meet(GATHER, Value(msgspec.msgpack.encode(value))), GATHER)
    return [msgspec.msgpack.decode(one) for one in msgspec.msgpack.decode(gathered.plain)]
