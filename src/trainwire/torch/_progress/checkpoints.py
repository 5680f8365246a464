"""Checkpoints in the format of `torch.distributed.checkpoint`, written in the background.

Beside PyTorch's files, each rank writes one with its place in the data and its small state.
"""

from __future__ import annotations

import contextlib
import copy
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

from trainwire._storage.checkpoint import Checkpoint
from trainwire._storage.paths import write_atomically
from trainwire._worker.context import latest_of_series
from trainwire._worker.session import Session
from trainwire._worker.uploader import Upload
from trainwire.torch._progress.packing import Meshes, freeze, unpack
from trainwire.torch._progress.state import State
from trainwire.torch._progress.team import Team

_FORMAT = b"trainwire progress, format 1\n"
_KEPT = 2


class Checkpoints:
    """They go to `directory`, or else to the run."""

    def __init__(self, session: Session | None, directory: Path | None, team: Team, serial: int) -> None:
        self._session = session
        self._series = f"progress{serial or ''}"
        self._is_first = serial == 0
        self._directory = directory
        self._team = team
        self._group: Any = None
        self._writer = ThreadPoolExecutor(1, "trainwire-checkpoint")
        self._writing: Future[None] | None = None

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

    def save(self, state: State, is_sharded: bool, is_replicated: bool) -> None:
        """Every rank calls it. It returns once the tensors are copied, and first waits for the checkpoint before."""
        self.finish()
        if is_sharded and self._group is None:
            self._group = dist.new_group(backend="gloo")  # so that the writers' collectives keep out of the script's
        tensors: dict[str, Any] = {}
        names: dict[int, str] = {}
        position = state.mark.position
        if is_sharded or self._team.rank == 0:
            given = {"progress": {"step": position.step, "epoch": position.epoch}, **state.mark.settings, **state.large}
            tensors = {
                name: _staged(value, name, names if name in state.large else {}) for name, value in given.items()
            }
        elif is_replicated:
            state = state._replace(large={})
        own = _FORMAT + freeze(state, lambda tensor: names.get(id(tensor)))
        if self._directory:
            folder = self._directory / f"step-{position.step}"
        else:
            folder = Path(tempfile.mkdtemp(prefix="trainwire-progress-"))
        self._writing = self._writer.submit(self._write, folder, tensors, own)
        if self._session and not self._directory:
            reporter, name = self._session.reporter, f"{self._series}-{'ab'[state.saves % _KEPT]}"
            index = max(self._team.gather(reporter.flush(), int))  # the script may report on one rank only
            upload = Upload(_BeingWritten(folder, self._writing), True, name, automatic_index=index)
            reporter.report_checkpoint({"step": position.step, "epoch": position.epoch}, ("", 0), upload, True, None)

    def finish(self) -> None:
        """Raises what the last write raised."""
        if writing := self._writing:
            self._writing = None
            writing.result()

    def _write(self, folder: Path, tensors: dict[str, Any], own: bytes) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if tensors:
            _call_dcp("save", tensors, folder, self._group)
        write_atomically(_rank_file(folder, self._team.rank), f"{self._team.size}\n".encode() + own)
        if self._directory and self._team.rank == 0 and len(whole := self._whole_steps()) > _KEPT:
            for step, old in self._folders().items():
                if step < whole[-_KEPT]:
                    shutil.rmtree(old, ignore_errors=True)

    def _read(self, folder: Path, meshes: Meshes) -> State:
        tensors: dict[str, torch.Tensor] = {}

        def state_of(rank: int) -> State:
            content = _rank_file(folder, rank).read_bytes().partition(b"\n")[2]
            if not content.startswith(_FORMAT):
                raise ValueError(f"Progress: {folder} was written by a newer trainwire, or is damaged.")
            state: State = unpack(content.removeprefix(_FORMAT), True, meshes, tensors.__setitem__)
            return state

        if not _rank_file(folder, 0).exists():
            raise FileNotFoundError(
                f"Progress(directory): rank {self._team.rank} does not see {folder}, as rank 0 does."
            )
        state = state_of(self._team.rank if self._team.rank < self._size_of(folder) else 0)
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
