"""Sends a rank's last collectives when they stand still, and when it ends, to be set beside the others'."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ._trainwire_flight_recorder import DdpModels, read_gradient_sums, read_groups, read_status, read_transfer
from ._trainwire_stacks import (
    LOOPS,
    StackFrame,
    blocks_around,
    break_in_loop,
    is_users,
    short_name,
    stack_frame,
    trimmed,
)
from ._trainwire_torch import PEER_ERRORS, count_all_collectives

_LOOK_EVERY_S = 0.5
_STILL_S = 1.0
_SHARE_OF_TIME = 0.003  # a full recorder takes some 40 ms to read, with the GIL held
_LONGEST_REST_S = 20.0
_BEFORE_ABORT_S = 3.0  # for the peers to send theirs, since a launcher ends them once this rank has died
_C10D = "/torch/distributed/distributed_c10d.py"
_DDP_FILES = re.compile(r"/nn/parallel/distributed\.py$|/ddp_comm_hooks/|/_trainwire_ddp/")
_BACKWARD = "_engine_run_backward"
_SA_RESETHAND = 0x80000000


class CollectiveSender:
    """`send` gets plain data in the form of `records.Records`. Nothing here raises."""

    def __init__(self, send: Callable[[dict[str, Any]], None], batches_in_epoch: Callable[[], int]) -> None:
        """Make it once `torch.distributed` is imported."""
        self._send = send
        self._batches_in_epoch = batches_in_epoch
        self._pid = os.getpid()
        self._main = threading.main_thread().ident or 0
        self._abort = AbortDelay()
        self._models = DdpModels()
        self._reading = threading.Lock()
        self._progress: tuple[int, list[bytes] | None] = (-1, None)
        self._look_at = self._moved_at = self._rest_until = 0.0
        self._abort_at: float | None = None
        self._has_sent = self._has_finished = False
        atexit.register(lambda: self.finish(getattr(sys, "last_value", None)))

    def poll(self, now: float) -> None:
        """Call it a few times a second, from another thread, with `time.monotonic()`."""
        if self._abort_at is not None:
            if now >= self._abort_at:
                self._abort.let_abort()
        elif self._abort.has_begun():
            self._abort_at, self._has_finished = now + _BEFORE_ABORT_S, True
            with self._doing_no_harm():
                self._send(self._read("aborted", self._main_stack()))
        elif now >= self._look_at:
            self._look_at = now + _LOOK_EVERY_S
            with self._doing_no_harm():
                self._look(now)

    def finish(self, error: BaseException | None = None) -> None:
        """In the main thread, when the user's code has returned or raised. If nobody calls it, Python's exit does."""
        if self._has_finished or os.getpid() != self._pid:
            return
        self._has_finished = True
        self._abort.remove()
        with self._doing_no_harm():
            if error is None:
                self._send(self._read("returned", []))
            else:
                stack = list(traceback.walk_tb(error.__traceback__))
                self._send(self._read("lost-peer" if PEER_ERRORS.search(str(error)) else "raised", stack))

    @contextlib.contextmanager
    def _doing_no_harm(self) -> Iterator[None]:
        """Where PyTorch's private names have moved, the verdict makes do with stacks."""
        with self._reading, contextlib.suppress(Exception):
            yield

    def _look(self, now: float) -> None:
        if self._has_finished or (begun := count_all_collectives()) is None:
            return
        # A job that keeps making collectives is left alone: the recorder is read only in a pause.
        progress = (begun, read_status() if begun == self._progress[0] else None)
        if progress != self._progress:
            self._progress, self._moved_at = progress, now
            if self._has_sent:
                self._has_sent = False
                self._send({"occasion": "moved"})
        elif not self._has_sent and now >= max(self._moved_at + _STILL_S, self._rest_until):
            self._has_sent, began = True, time.thread_time()
            self._send(self._read("still", self._main_stack()))
            self._rest_until = now + min((time.thread_time() - began) / _SHARE_OF_TIME, _LONGEST_REST_S)

    def _main_stack(self) -> list[tuple[FrameType, int]]:
        return list(traceback.walk_stack(sys._current_frames()[self._main]))[::-1]

    def _read(self, occasion: str, stack: list[tuple[FrameType, int]]) -> dict[str, Any]:
        return {
            **read_records(occasion, stack),
            "unused_parameters": self._models.unused_parameters() if _is_past_backward(occasion, stack) else [],
            "batches": self._batches_in_epoch(),
            "has_other_threads": self._has_other_threads(),
        }

    def _has_other_threads(self) -> bool:
        """Whether the user's code runs beside the main thread, and so might yet make a call that others wait for."""
        return any(
            is_users(frame.f_code.co_filename)
            for thread, innermost in sys._current_frames().items()
            if thread != self._main
            for frame, _ in traceback.walk_stack(innermost)
        )


def read_records(occasion: str, stack: list[tuple[FrameType, int]]) -> dict[str, Any]:
    """`stack` is the main thread's, outermost first."""
    frames = [stack_frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in stack]
    groups = [*read_groups(), *read_gradient_sums()]
    calls = [call for group in groups for call in group.get("calls", ())]
    transfer = read_transfer(stack[-1][0]) if stack else None
    if occasion == "lost-peer":
        _reopen_failed_call(calls, frames)
    stacks = {tuple(trimmed(frames)): 0}
    for call in calls:
        # On a GPU, a backward pass runs in a thread that has none of the user's frames.
        own = call.pop("frames", [])
        if not call["is_done"] and not any(frame.is_users for frame in own):
            own = [*frames, *own]
        call.update(_origin(own), stack=stacks.setdefault(tuple(trimmed(own)), len(stacks)))
    lines = {(frame.file, frame.line) for one in stacks for frame in one if frame.is_users}
    loops = {(file, opened) for file, line in lines for kind, opened in blocks_around(file, line) if kind in LOOPS}
    dist = sys.modules["torch.distributed"]
    return {
        "breaks": {f"{short_name(file)}:{line}": end for file, line in loops if (end := break_in_loop(file, line))},
        "occasion": occasion,
        "rank": dist.get_rank() if dist.is_initialized() else None,
        "world_size": dist.get_world_size() if dist.is_initialized() else None,
        "groups": groups,
        "transfer": transfer,
        "stacks": list(stacks),
        "blocks": {f"{file}:{line}": found for file, line in lines if (found := blocks_around(file, line))},
    }


def _reopen_failed_call(calls: list[dict[str, Any]], frames: list[StackFrame]) -> None:
    """The recorder counts a call that failed as done."""
    last = max(calls, key=lambda call: call["time_ns"], default={})
    if "frames" in last and _users_line(last["frames"]) == _users_line(frames):
        last["is_done"] = False


def _users_line(frames: list[StackFrame]) -> list[StackFrame]:
    """The innermost, if there is one."""
    return [frame for frame in frames if frame.is_users][-1:]


def _is_past_backward(occasion: str, stack: list[tuple[FrameType, int]]) -> bool:
    """Whether the main thread is in no backward pass, and will stay out of DDP while we ask it."""
    if any(frame.f_code.co_name == _BACKWARD for frame, _ in stack):
        return False
    files = [frame.f_code.co_filename for frame, _ in stack]
    if occasion in ("still", "aborted"):
        return files[-1].endswith(_C10D) and not any(map(_DDP_FILES.search, files))
    return True


def _origin(frames: list[StackFrame]) -> dict[str, Any]:
    """Who made a call, and under what name: Gloo records a `reduce_scatter` as the `all_reduce` that it makes of it."""
    inner = []
    for frame in reversed(frames):
        if frame.is_users:
            break
        inner.append(frame)
    origin: dict[str, Any] = {"in_backward": any(frame.function == _BACKWARD for frame in frames)}
    if names := [frame.function for frame in inner if frame.file.endswith(_C10D)]:
        origin["name"] = names[-1]
    if any("/fsdp/" in frame.file for frame in inner):
        origin["caller"] = "FSDP"
    elif any(_DDP_FILES.search(frame.file) for frame in inner) or (inner and inner[0].function == _BACKWARD):
        origin["caller"] = "DDP"
    return origin


# Gives Python a moment to act when a C++ thread aborts the process, as Gloo's does on a message of the wrong size.


class _Action(ctypes.Structure):
    """Linux's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    )


class AbortDelay:
    """Python's own handlers would run too late, and a ctypes callback could wait for the GIL for ever.

    So the handler is C's `sleep`, which takes the signal's number as its argument: the aborting thread stops for 6 s at
    most, and the process then dies whatever Python does. The kernel clears the handler as it calls it, and keeps its
    flags, which is how another thread can tell.
    """

    def __init__(self) -> None:
        self._libc = ctypes.PyDLL(None)
        self._sleep = ctypes.cast(self._libc.sleep, ctypes.c_void_p).value
        self._before = _Action()
        self._is_set = sys.platform == "linux" and signal.getsignal(signal.SIGABRT) in (signal.SIG_DFL, None)
        if self._is_set:
            ours = _Action(handler=self._sleep, flags=_SA_RESETHAND)
            self._libc.sigaction(signal.SIGABRT, ctypes.byref(ours), ctypes.byref(self._before))
            os.register_at_fork(after_in_child=self.remove)

    def has_begun(self) -> bool:
        if not self._is_set:
            return False
        present = self._present()
        return present.handler is None and bool(present.flags & _SA_RESETHAND)

    def let_abort(self) -> None:
        self._libc.sigaction(signal.SIGABRT, ctypes.byref(self._before), None)
        os.kill(os.getpid(), signal.SIGABRT)

    def remove(self) -> None:
        """A handler that has been set since stays."""
        if self._is_set and self._present().handler == self._sleep:
            self._libc.sigaction(signal.SIGABRT, ctypes.byref(self._before), None)

    def _present(self) -> _Action:
        action = _Action()
        self._libc.sigaction(signal.SIGABRT, None, ctypes.byref(action))
        return action
