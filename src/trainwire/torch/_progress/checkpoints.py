"""When checkpoints are due, and how they are written and read."""

from __future__ import annotations

import atexit
import contextlib
import copy
import functools
import importlib
import inspect
import numbers
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainwire._agent.worker.context import latest_of_series
from trainwire._agent.worker.link import signal_main_thread
from trainwire._agent.worker.session import Session
from trainwire._agent.worker.threads import start_thread
from trainwire._agent.worker.uploader import Upload
from trainwire._background import Notify
from trainwire._run.storage.checkpoint import Checkpoint
from trainwire._run.storage.index import ANY_TRAINER
from trainwire._run.storage.paths import write_atomically
from trainwire.torch._progress.objects import are_same, sample
from trainwire.torch._progress.serialization import Meshes, freeze, unpack
from trainwire.torch._progress.state import Bookmark, LoopExit, LoopPosition, TrainingState
from trainwire.torch._progress.steps import StepTracker
from trainwire.torch._store_group import StoreGroup

_DURATION = re.compile(r"(\d+\.?\d*) *(s|sec|second|m|min|minute|h|hr|hour)s?")
_SECONDS = {"s": 1, "m": 60, "h": 3600}

# How long a rank waits for the others. They may be waiting for it, in a collective.
_AFTER_FAILURE_S = 2.0
_IN_STEP_S = 10.0
_BETWEEN_STEPS_S = 60.0
_ALL_COME_S = 1800.0

_NEXT_STEP_S = 5.0  # how long Ctrl-C is put off
_SHARE_OF_TIME = 0.02

_FORMAT = b"trainwire progress, format 3\n"
# Format 1 lacks fields that have defaults. Before format 3, a callback's state had another form: see `_trainers`.
_READABLE = (_FORMAT, b"trainwire progress, format 2\n", b"trainwire progress, format 1\n")
_KEPT = 2

_directories: list[Path] = []  # those of this process, once for each `Progress`


class Checkpointer:
    """Writes one at the times that the script asks for, at a pre-emption, and at the end. Every rank makes one."""

    def __init__(
        self,
        series: CheckpointSeries,
        every: int | timedelta | None,
        session: Session | None,
        group: StoreGroup,
        steps: StepTracker,
        tell: Notify,
        first_step: int,
        is_loaded: bool,
    ) -> None:
        """`is_loaded`: this process goes on from a checkpoint."""
        self.final: FinalCheckpoint | None = None
        self._series = series
        self._session = session
        self._group = group
        self._steps = steps
        self._is_loaded = is_loaded
        self._is_warned = False
        if (obstacle := series.obstacle(bool(steps.models))) and every:
            tell(f"Progress writes no checkpoints: {obstacle}")
        self._can_save = bool(session or series.directory) and not obstacle
        self._schedule = SaveSchedule(every if self._can_save else None, group, first_step)
        if self._can_save and every:
            may_restart = session is not None and not 0 <= session.spec.max_restarts <= session.spec.attempt
            self.final = FinalCheckpoint(group, steps, self._save_final, tell, may_restart)
            steps.keeps_marks = True
            if session:
                session.at_end = self._at_exit
            else:
                atexit.register(self._at_python_exit)

    def save_if_due(self, position: LoopPosition) -> None:
        # A loop that asks is waited for until it has saved.
        is_noticed = bool(self._can_save and self._session and self._session.preemption.poll())
        is_last_chance = is_noticed and not self._is_warned
        self._is_warned |= is_last_chance
        if self._schedule.is_due(position.step, self._steps.history.saved_at) or is_last_chance:
            self._save(self._steps.state_before(position))
        if self.final:
            self.final.stop_if_interrupted(position.step)

    def after_loop(self, loop: int, how: LoopExit, after: LoopPosition | None, may_follow: bool) -> None:
        """A sharded checkpoint is never put off, since it needs the script's process group."""
        if self.final:
            end = self._steps.mark_at(after) if after and self._steps.mark else None
            self.final.after_loop(loop, how, end, may_follow and not self._series.meshes)
        if how != "failed" and (self._series.meshes or self._series.directory):
            self._series.finish()

    def close(self) -> None:
        atexit.unregister(self._at_python_exit)
        self._at_exit(has_failed=False)
        self.final = None
        self._series.finish()

    def _save(self, state: TrainingState, is_last: bool = False) -> None:
        self._steps.updates.collectives.confirm_together()
        if not self._series.may_save(self._steps.objects.are_finite()):
            self._steps.history.saved_at = time.time()
            return
        history = self._steps.history
        history.saves, history.saved_at = history.saves + 1, time.time()
        state = state._replace(saves=history.saves, saved_at=history.saved_at)
        self._series.save(state, bool(self._steps.models), is_last)

    def _save_final(self, state: TrainingState) -> None:
        """Unless it is only the checkpoint that this run began with, whose last step has been run again."""
        if self._steps.marked or not self._is_loaded:
            is_end = state.mark.position.step > self._steps.position.step
            self._save(state if is_end else state._replace(earlier_mark=None), is_last=True)

    def _at_exit(self, has_failed: bool) -> None:
        if self.final:
            self.final.at_exit(has_failed)

    def _at_python_exit(self) -> None:
        self._at_exit(has_failed=hasattr(sys, "last_value"))


def parse_interval(value: Any) -> int | timedelta | None:
    if value is None or value is False or value == 0:
        return None
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0:
        return int(value)
    if isinstance(value, str) and not value.endswith("ms") and (found := _DURATION.fullmatch(value.strip().lower())):
        value = timedelta(seconds=float(found[1]) * _SECONDS[found[2][0]])
    if isinstance(value, timedelta) and value > timedelta():
        return value
    raise ValueError(
        f'Progress(save_every={value!r}): give a number of steps, a duration such as "30s", "10min" or "2h", or None.'
    )


class SaveSchedule:
    """Clocks differ, so the first rank to reach an agreed step decides whether to save, or when to ask again."""

    def __init__(self, every: int | timedelta | None, group: StoreGroup, step: int, name: str = "save") -> None:
        self._name = name
        self._every = every
        self._group = group
        self._start = (step, time.monotonic())
        self.due = (step // every + 1) * every if isinstance(every, int) else step + 1

    def is_due(self, step: int, saved_at: float) -> bool:
        if self._every is None or step < self.due:
            return False
        if isinstance(self._every, int):
            self.due = (step // self._every + 1) * self._every
            return True
        steps, left_s = step - self._start[0], saved_at + self._every.total_seconds() - time.time()
        half_way = int(left_s * steps / (time.monotonic() - self._start[1]) / 2)
        wait = self._group.decide(f"{self._name}/{step}", max(1, min(half_way, steps)) if left_s > 0 else 0)
        self.due = step + max(1, wait)
        return wait == 0


class FinalCheckpoint:
    """Written however training ends: with its loop, by a `break` or an exception, or by Ctrl-C.

    It is written only if all ranks end at the same place, and no rank waits for ever to learn that.
    """

    def __init__(
        self,
        group: StoreGroup,
        steps: StepTracker,
        save: Callable[[TrainingState], None],
        warn: Notify,
        may_restart: bool,
    ) -> None:
        """`may_restart`: a failure leads to another attempt, which gets the state from memory, and sooner."""
        self._group = group
        self._steps = steps
        self._objects = steps.objects
        self._updates = steps.updates
        self._save = save
        self._warn = warn
        self._may_restart = may_restart
        self._interruption = DeferredInterrupt(group)
        self._thread = (os.getpid(), threading.get_ident())
        self._is_needed = self._is_deferred = self._has_failed = self._is_step_broken = False
        self._end: tuple[Bookmark, list[torch.Tensor]] | None = None  # with a sample of the weights there
        self._how: LoopExit = "left"
        self._epochs = 0
        self._step_began, self._longest_step_s = time.monotonic(), 0.0
        self._not_before = 0.0

    def begin_epoch(self) -> None:
        if self._group.size > 1:
            self._epochs = self._group.count(f"epochs/{self._group.rank}", 1)

    def begin_step(self) -> None:
        now = time.monotonic()
        self._step_began, self._longest_step_s = now, max(self._longest_step_s, now - self._step_began)
        self._is_needed, self._end = True, None
        self._is_deferred = self._has_failed = self._is_step_broken = False
        self._interruption.put_off()

    def note_broken_step(self) -> None:
        self._is_step_broken = True

    def stop_if_interrupted(self, step: int) -> None:
        """At a mark."""
        if self._interruption.is_due(step):
            try:
                self._try("interrupted", _IN_STEP_S + 2 * self._longest_step_s)
            finally:
                self._is_needed = False
                self._interruption.end()
            raise KeyboardInterrupt

    def after_loop(self, loop: int, how: LoopExit, end: Bookmark | None, may_follow: bool) -> None:
        """Without an `end`, a later run first finishes the last step. `may_follow`: many such loops may."""
        if self._thread != (os.getpid(), threading.get_ident()):  # the garbage collector has closed the loop
            return
        self._interruption.is_saving = True
        try:
            self._end = end and (end, sample(self._objects.trained.values()))
            self._how, self._has_failed = how, how == "failed"
            self._save_after_loop(f"end/{loop}", how, may_follow)
        except KeyboardInterrupt:
            self._is_needed, self._interruption.is_pending = False, True
        if self._interruption.end():
            if how == "finished":
                raise KeyboardInterrupt
            start_thread(functools.partial(_interrupt_after, 0.05))  # a generator that is being closed cannot raise

    def at_exit(self, has_failed: bool) -> None:
        """For what was put off, and for a loop whose generator the script still holds."""
        if self._thread[0] != os.getpid():
            return
        if self._is_needed and not (has_failed and (self._has_failed or self._awaits_restart)):
            self._is_step_broken |= has_failed and not self._steps.is_between_steps
            self._has_failed, self._interruption.is_saving = has_failed, True
            patience_s = _AFTER_FAILURE_S if has_failed else _ALL_COME_S if self._is_deferred else _BETWEEN_STEPS_S
            self._try("exit", patience_s)
            if self._is_needed:
                self._give_up("not all ranks have come to the end")
        self._is_needed = False
        self._interruption.end()

    @property
    def _awaits_restart(self) -> bool:
        return self._may_restart and not self._interruption.has_come

    def _save_after_loop(self, name: str, how: LoopExit, may_follow: bool) -> None:
        if not self._is_needed or (how == "failed" and self._awaits_restart):
            if not self._is_step_broken:
                with contextlib.suppress(RuntimeError):  # the store has gone with its host
                    self._group.decline(name)
            return
        if may_follow and self._group.decide(name, time.monotonic() < self._not_before):
            self._is_deferred = True
            return
        patience_s = (_BETWEEN_STEPS_S if self._steps.is_between_steps else _IN_STEP_S) + 2 * self._longest_step_s
        if how == "failed":
            patience_s = _AFTER_FAILURE_S
        elif how == "finished" and not may_follow:  # or others may have more batches, and need this rank for them
            patience_s = _ALL_COME_S
        began = time.monotonic()
        self._try(name, patience_s)
        self._not_before = began + (time.monotonic() - began) / _SHARE_OF_TIME

    def _try(self, name: str, patience_s: float) -> None:
        """It raises no error, since the script may be about to save its model itself."""
        try:
            outcome = self._group.meet(name, self._place(), patience_s, self._has_peer_gone_on)
            if outcome == "apart":
                self._give_up("the ranks have left their loop at different steps")
            elif outcome == "met":
                self._is_needed = False
                self._save_if_whole()
        except Exception as error:
            self._is_needed = False
            self._warn(f"Progress has written no last checkpoint: {error}")

    def _save_if_whole(self) -> None:
        state, problem = None, ""
        try:
            state = self._whole_state()
        except Exception as error:
            problem = str(error) or type(error).__name__
        if problem := max(self._group.gather(problem, str)):
            self._give_up(problem)
        elif state:
            self._save(state._replace(ending=self._how))

    def _whole_state(self) -> TrainingState:
        self._updates.collectives.confirm()
        if self._updates.is_under_way:
            raise RuntimeError("an optimizer was in the middle of its update")
        if self._end:
            end, weights = self._end
            if not are_same(weights, sample(self._objects.trained.values())):
                raise RuntimeError("the script has put other weights into the model since its last step")
            return self._steps.state_after(end)
        state = self._steps.state()
        # Only an optimizer says when it has finished its change.
        if self._is_step_broken and (state.updated.changed or (state.large and not self._objects.optimizers)):
            raise RuntimeError("the last step failed while it may have been changing weights")
        return state

    def _place(self) -> str:
        mark = self._end[0] if self._end else self._steps.mark
        assert mark
        updated = self._steps.position.step if self._updates.count > mark.updates else None
        # After a failure, a collective that only some ranks have begun would keep their GPUs waiting.
        begun = self._updates.collectives.count() if self._has_failed else 0
        return repr((mark.position.step, mark.position.inner_loop, self._updates.count, updated, begun))

    def _has_peer_gone_on(self) -> bool:
        return any(self._group.count(f"epochs/{rank}") > self._epochs for rank in range(self._group.size))

    def _give_up(self, reason: str) -> None:
        self._is_needed = False
        if not self._has_failed or self._interruption.has_come:  # or the error says more
            self._warn(f"Progress has written no last checkpoint: {reason}")


class DeferredInterrupt:
    """Puts Ctrl-C off until a step at which all ranks can save. A handler of the script's own is left alone."""

    def __init__(self, group: StoreGroup) -> None:
        self.has_come = self.is_pending = self.is_saving = False
        self._group = group
        self._pid = os.getpid()
        self._is_listening = False
        self._step_began, self._longest_step_s = 0.0, 0.0

    def put_off(self, for_whole_steps: bool = False) -> None:
        """At each step. `for_whole_steps`: however long they take, since nothing can be saved in between."""
        if for_whole_steps:
            now = time.monotonic()
            self._step_began, self._longest_step_s = now, max(self._longest_step_s, now - (self._step_began or now))
        if not (self._is_listening or self.has_come) and threading.current_thread() is threading.main_thread():
            self._is_listening = True
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, self._note)

    def is_due(self, step: int) -> bool:
        if self.is_pending:
            self.is_saving = self._group.all_ask("interrupted", step)
        return self.is_pending and self.is_saving

    def end(self) -> bool:
        """Returns whether the script has yet to get its KeyboardInterrupt."""
        if signal.getsignal(signal.SIGINT) == self._note and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.default_int_handler)
        was_pending, self.is_pending, self.is_saving, self._is_listening = self.is_pending, False, False, False
        return was_pending

    def _note(self, number: int, frame: object) -> None:
        if self.has_come or os.getpid() != self._pid:
            self.is_pending = False
            raise KeyboardInterrupt
        self.has_come = self.is_pending = True
        start_thread(self._insist)

    def _insist(self) -> None:
        time.sleep(_NEXT_STEP_S + 3 * self._longest_step_s)
        if self.is_pending and not self.is_saving:
            signal_main_thread(signal.SIGINT)


def _interrupt_after(seconds: float) -> None:
    time.sleep(seconds)
    signal_main_thread(signal.SIGINT)


class CheckpointSeries:
    """In the format of `torch.distributed.checkpoint`, written in the background to `directory` or else to the run.

    Beside PyTorch's files, each rank writes one with its place in the data and its small state.
    """

    def __init__(
        self,
        session: Session | None,
        directory: Path | None,
        group: StoreGroup,
        serial: int,
        meshes: Meshes,
        warn: Notify,
        name: str = "",
    ) -> None:
        # No file leaves a host that shares neither a secret nor a disk with the first.
        self.is_cut_off = bool(session and not (directory or session.spec.staging or session.spec.state_key))
        self._warn = warn
        self._session = session
        self._series = name or f"progress{serial or ''}"
        self._is_first = serial == 0
        self.directory = directory and _own_part_of(directory)
        self.meshes = meshes
        self._group = group
        self._writers: Any = None
        self._writer = ThreadPoolExecutor(1, "trainwire-checkpoint")
        self._writing: Future[None] | None = None
        self._saved_step = -1
        self._has_refused = False
        if directory and not session:  # the last one may be written as Python exits, when this import would fail
            importlib.import_module("torch.distributed.checkpoint")

    def obstacle(self, is_replicated: bool) -> str:
        """Why none can be written. Every rank calls it."""
        if not self._session or self._session.spec.state_key:
            return ""
        cut_off = self._group.gather(self.is_cut_off, bool)
        if self.meshes:
            return "for a sharded model, that needs TRAINWIRE_SECRET on every host"
        if cut_off[0] or (any(cut_off) and not is_replicated):
            return "without DDP, that needs TRAINWIRE_SECRET on every host, or a shared disk"
        return ""

    def may_save(self, is_finite: bool) -> bool:
        """Every rank calls it. Weights that are not finite must not take the place of the last good ones."""
        if all(self._group.gather(is_finite, bool)):
            return True
        if self._group.rank == 0 and not self._has_refused:
            self._warn("the weights are not finite, so no checkpoint is written, and the last good one stays")
        self._has_refused = True
        return False

    def newest_metrics(self) -> dict[str, Any] | None:
        """Of the checkpoint that `load` would read, if there is one. Every rank calls it."""
        if self.directory:
            return {} if self._group.gather(bool(self._whole_steps()), bool)[0] else None
        listed = latest_of_series(self._series) if self._session else None
        if not listed and self._given_folder():
            return {}
        return listed.metrics if listed else None

    def metrics_of_others(self) -> list[dict[str, Any]]:
        """Of the run's checkpoints of other trainers."""
        listed = latest_of_series(ANY_TRAINER) if self._session else None
        return [listed.metrics] if listed else []

    def load(self) -> TrainingState | None:
        """Every rank calls it."""
        if self.directory:
            step = self._group.gather(max(self._whole_steps(), default=-1), int)[0]
            return self._read(self.directory / f"step-{step}") if step >= 0 else None
        if not self._session:
            return None
        if listed := latest_of_series(self._series):
            with listed.checkpoint.as_directory() as folder:
                return self._read(Path(folder))
        return self._read(given) if (given := self._given_folder()) else None

    def save(self, state: TrainingState, is_replicated: bool, is_last: bool, more: Mapping[str, str] = {}) -> None:
        """Every rank calls it. It first waits for the checkpoint before, and returns once the tensors are copied.

        The last one is stored by then, since the script may end at any moment.
        """
        self.finish()
        place = {"step": state.steps_done, "epoch": state.mark.position.epoch}
        if self.directory and not self._make_room(state.steps_done):
            return
        if self.meshes and self._writers is None:
            self._writers = dist.new_group(backend="gloo")  # so that the writers' collectives keep out of the script's
        tensors: dict[str, Any] = {}
        names: dict[int, str] = {}
        if self.meshes or self._group.rank == 0:
            given = {"progress": place, **state.mark.settings, **state.large}
            tensors = {
                name: _staged(value, name, names if name in state.large else {}) for name, value in given.items()
            }
        elif is_replicated:
            state = state._replace(large={})
        own = _FORMAT + freeze(state, lambda tensor: names.get(id(tensor)))
        if self.directory:
            folder = self.directory / f"step-{state.steps_done}"
        else:
            folder = Path(tempfile.mkdtemp(prefix="trainwire-progress-"))
        writing = (
            self._write_now(folder, tensors, own) if is_last else self._writer.submit(self._write, folder, tensors, own)
        )
        self._writing = writing
        if self._session and not self.directory:
            reporter, name = self._session.reporter, f"{self._series}-{'ab'[state.saves % _KEPT]}"
            index = max(self._group.gather(reporter.flush(), int))  # the script may report on one rank only
            upload = Upload(_BeingWritten(folder, writing), True, name, automatic_index=index)
            reporter.report_checkpoint({**place, **more}, ("", 0), upload, not is_last, None)
        elif is_last:
            with contextlib.suppress(RuntimeError):  # rank 0 has left, with the store
                self._group.gather(None, None)  # a launcher ends all ranks once one has failed
        if is_last:
            self.finish()

    def finish(self) -> None:
        """Raises what the last write raised."""
        if writing := self._writing:
            self._writing = None
            writing.result()

    def _given_folder(self) -> Path | None:
        given = self._session.spec.resume_from if self._session else ""
        return Path(given) if given and self._is_first and _rank_file(Path(given), 0).exists() else None

    def _make_room(self, step: int) -> bool:
        """False if the directory has that step already. Writing over it could leave no checkpoint that is whole."""
        assert self.directory
        is_there, self._saved_step = step == self._saved_step, step
        if self._group.rank == 0 and not (is_there := is_there or step in self._whole_steps()):
            shutil.rmtree(self.directory / f"step-{step}", ignore_errors=True)
        return not self._group.gather(is_there, bool)[0]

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
            _call_dcp("save", tensors, folder, self._writers)
        if not self.is_cut_off:
            write_atomically(_rank_file(folder, self._group.rank), f"{self._group.size}\n".encode() + own)
        if self.directory and self._group.rank == 0 and len(whole := self._whole_steps()) > _KEPT:
            for step, old in self._folders().items():
                if step < whole[-_KEPT]:
                    shutil.rmtree(old, ignore_errors=True)

    def _read(self, folder: Path) -> TrainingState:
        tensors: dict[str, torch.Tensor] = {}

        def state_of(rank: int) -> TrainingState:
            content = _rank_file(folder, rank).read_bytes().partition(b"\n")[2]
            if not content.startswith(_READABLE):
                raise ValueError(f"Progress: {folder} was written by a newer trainwire, or is damaged.")
            state: TrainingState = unpack(content.partition(b"\n")[2], True, self.meshes, tensors.__setitem__)
            return state

        if not _rank_file(folder, 0).exists():
            raise FileNotFoundError(
                f"Progress(directory): rank {self._group.rank} does not see {folder}, as rank 0 does."
            )
        rank = self._group.rank if self._group.rank < self._size_of(folder) else 0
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
        assert self.directory
        found = [folder for folder in self.directory.glob("step-*") if re.fullmatch(r"step-\d+", folder.name)]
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


def _own_part_of(directory: Path) -> Path:
    """A script may give one directory to several, as for each fold. None may resume from another's checkpoint."""
    earlier = _directories.count(real := directory.resolve())
    _directories.append(real)
    return directory / f"progress{earlier}" if earlier else directory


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
