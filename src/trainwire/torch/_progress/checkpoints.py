"""Checkpoints in the format of `torch.distributed.checkpoint`, written in the background.

Beside PyTorch's files, each rank writes one with its place in the data and its small state.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainwire._agent.worker.context import latest_of_series
from trainwire._agent.worker.session import Session
from trainwire._agent.worker.uploader import Upload
from trainwire._background import Notify
from trainwire._run.storage.checkpoint import Checkpoint
from trainwire._run.storage.paths import write_atomically
from trainwire.torch._progress.packing import Meshes, freeze, unpack
from trainwire.torch._progress.state import State
from trainwire.torch._progress.team import Team

_FORMAT = b"trainwire progress, format 2\n"
_READABLE = (_FORMAT, b"trainwire progress, format 1\n")  # which lacks only fields that have defaults
_KEPT = 2


class Checkpoints:
    """They go to `directory`, or else to the run."""

    def __init__(self, session: Session | None, directory: Path | None, team: Team, serial: int, warn: Notify) -> None:
        # No file leaves a host that shares neither a secret nor a disk with the first.
        self.is_cut_off = bool(session and not (directory or session.spec.staging or session.spec.state_key))
        self._warn = warn
        self._session = session
        self._series = f"progress{serial or ''}"
        self._is_first = serial == 0
        self._directory = directory
        self._team = team
        self._group: Any = None
        self._writer = ThreadPoolExecutor(1, "trainwire-checkpoint")
        self._writing: Future[None] | None = None
        self._saved_step = -1
        if directory and not session:  # the last one may be written as Python exits, when this import would fail
            importlib.import_module("torch.distributed.checkpoint")

    def load(self, meshes: Meshes) -> State | None:
        """Every rank calls it."""
        if self._directory:
            step = self._team.gather(max(self._whole_steps(), default=-1), int)[0]
            return self._read(self._directory / f"step-{step}", meshes) if step >= 0 else None
        if not self._session:
            return None
        if checkpoint := latest_of_series(self._series):
            with checkpoint.as_directory() as folder:
                return self._read(Path(folder), meshes)
        given = self._session.spec.resume_from
        is_ours = given and self._is_first and _rank_file(Path(given), 0).exists()
        return self._read(Path(given), meshes) if is_ours else None

    def save(self, state: State, is_sharded: bool, is_replicated: bool, is_last: bool) -> None:
        """Every rank calls it. It first waits for the checkpoint before, and returns once the tensors are copied.

        The last one is stored by then, since the script may end at any moment.
        """
        self.finish()
        place = {"step": state.steps_done, "epoch": state.mark.position.epoch}
        if self._directory and not self._make_room(state.steps_done):
            return
        if is_sharded and self._group is None:
            self._group = dist.new_group(backend="gloo")  # so that the writers' collectives keep out of the script's
        tensors: dict[str, Any] = {}
        names: dict[int, str] = {}
        if is_sharded or self._team.rank == 0:
            given = {"progress": place, **state.mark.settings, **state.large}
            tensors = {
                name: _staged(value, name, names if name in state.large else {}) for name, value in given.items()
            }
        elif is_replicated:
            state = state._replace(large={})
        own = _FORMAT + freeze(state, lambda tensor: names.get(id(tensor)))
        if self._directory:
            folder = self._directory / f"step-{state.steps_done}"
        else:
            folder = Path(tempfile.mkdtemp(prefix="trainwire-progress-"))
        writing = (
            self._write_now(folder, tensors, own) if is_last else self._writer.submit(self._write, folder, tensors, own)
        )
        self._writing = writing
        if self._session and not self._directory:
            reporter, name = self._session.reporter, f"{self._series}-{'ab'[state.saves % _KEPT]}"
            index = max(self._team.gather(reporter.flush(), int))  # the script may report on one rank only
            upload = Upload(_BeingWritten(folder, writing), True, name, automatic_index=index)
            reporter.report_checkpoint(place, ("", 0), upload, not is_last, None)
        elif is_last:
            with contextlib.suppress(RuntimeError):  # rank 0 has left, with the store
                self._team.gather(None, None)  # a launcher ends all ranks once one has failed
        if is_last:
            self.finish()

    def finish(self) -> None:
        """Raises what the last write raised."""
        if writing := self._writing:
            self._writing = None
            writing.result()

    def _make_room(self, step: int) -> bool:
        """False if the directory has that step already. Writing over it could leave no checkpoint that is whole."""
        assert self._directory
        is_there, self._saved_step = step == self._saved_step, step
        if self._team.rank == 0 and not (is_there := is_there or step in self._whole_steps()):
            shutil.rmtree(self._directory / f"step-{step}", ignore_errors=True)
        return not self._team.gather(is_there, bool)[0]

    def _write_now(self, folder: Path, tensors: dict[str, Any], own: bytes) -> Future[None]:
        """As Python exits, no thread takes work any more."""
        written: Future[None] = Future()
        try:
            self._write(folder, tensors, own)
            written.set_result(None)
        except Exception as error:
            written.set_exception(error)
        return written

    def _write(self, folder: Path, tensors: dict[str, Any], own: bytes) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if tensors:
            _call_dcp("save", tensors, folder, self._group)
        if not self.is_cut_off:
            write_atomically(_rank_file(folder, self._team.rank), f"{self._team.size}\n".encode() + own)
        if self._directory and self._team.rank == 0 and len(whole := self._whole_steps()) > _KEPT:
            for step, old in self._folders().items():
                if step < whole[-_KEPT]:
                    shutil.rmtree(old, ignore_errors=True)

    def _read(self, folder: Path, meshes: Meshes) -> State:
        tensors: dict[str, torch.Tensor] = {}

        def state_of(rank: int) -> State:
            content = _rank_file(folder, rank).read_bytes().partition(b"\n")[2]
            if not content.startswith(_READABLE):
                raise ValueError(f"Progress: {folder} was written by a newer trainwire, or is damaged.")
            state: State = unpack(content.partition(b"\n")[2], True, meshes, tensors.__setitem__)
            return state

        if not _rank_file(folder, 0).exists():
            raise FileNotFoundError(
                f"Progress(directory): rank {self._team.rank} does not see {folder}, as rank 0 does."
            )
        rank = self._team.rank if self._team.rank < self._size_of(folder) else 0
        if _rank_file(folder, rank).exists():
            state = state_of(rank)
        else:
            self._warn(f"rank {rank} was cut off from the checkpoint, so it takes rank 0's small objects and buffers")
            state = state_of(0)
            state = state._replace(mark=state.mark._replace(data=b""))
        if not state.large:
            state = state._replace(large=state_of(0).large)
        if tensors:
            _call_dcp("load", tensors, folder, None)
        return state

    def _folders(self) -> dict[int, Path]:
        assert self._directory
        found = [folder for folder in self._directory.glob("step-*") if re.fullmatch(r"step-\d+", folder.name)]
        return {int(folder.name.removeprefix("step-")): folder for folder in found}

    def _whole_steps(self) -> list[int]:
        def is_whole(folder: Path) -> bool:
            with contextlib.suppress(OSError, ValueError):
                return all(_rank_file(folder, rank).exists() for rank in range(self._size_of(folder)))
            return False

        return sorted(step for step, folder in self._folders().items() if is_whole(folder))

    def _size_of(self, folder: Path) -> int:
        with _rank_file(folder, 0).open("rb") as file:
            return int(file.readline(20))


def _rank_file(folder: Path, rank: int) -> Path:
    return folder / f"progress-rank{rank}.state"


class _BeingWritten(Checkpoint):
    """It is reported at its step, so that it lines up with the other ranks', and uploaded once it is there."""

    def __init__(self, folder: Path, writing: Future[None]) -> None:
        super().__init__(folder)
        self._writing = writing

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        self._writing.result()
        yield self.path


def _staged(value: Any, path: str, names: dict[int, str]) -> Any:
    """A copy on the CPU. `names` gets the name that each tensor has in the checkpoint."""
    if isinstance(value, torch.Tensor):
        names[id(value)] = path
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {key: _staged(item, f"{path}.{key}", names) for key, item in value.items()}
    if isinstance(value, list):
        return [_staged(item, f"{path}.{index}", names) for index, item in enumerate(value)]
    return copy.deepcopy(value)


def _call_dcp(action: str, tensors: dict[str, Any], folder: Path, group: Any) -> None:
    """Without a group, this rank works alone."""
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is .* in a single process")
    storage = dcp.FileSystemWriter(folder) if action == "save" else dcp.FileSystemReader(folder)
    function = getattr(dcp, action)
    if "no_dist" not in inspect.signature(function).parameters:  # older releases have it only under the older name
        function = getattr(dcp, f"{action}_state_dict")
    where = {"storage_writer" if action == "save" else "storage_reader": storage}
    try:
        function(tensors, **where, process_group=group, no_dist=group is None)
    except dcp.CheckpointException as error:  # which is no Exception
        cause = next(iter(error.failures.values()))[0]
        raise OSError(f"Progress cannot {action} the checkpoint {folder}: {cause}") from error
