"""Finds the line on which a process of a DataLoader has crashed or hangs. PyTorch says only that it is gone or late."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import re
import signal
import tempfile
import time
import weakref
from typing import Any

from ._trainwire_hooks import when_imported
from ._trainwire_stacks import DUMP_SIGNAL, StackFrame, frames_in_dump, short_name, stack_frame

DUMPS_VARIABLE = "TRAINWIRE_LOADER_DUMPS"  # the worker's file, as its processes can open it
_READY = re.compile(r"^ready (\d+)$", re.MULTILINE)
_CRASH = "Fatal Python error: "
_DUMP_S = 0.1
_DYING_S = 1.0
_MOST_ASKED = 16
_ECHOES = re.compile(r"Connection (reset|refused)|EOFError|No such file|Broken pipe|ancdata")
_CAUGHT = re.compile(r"Caught \w+ in DataLoader worker process \d+\.\nOriginal ")
_TRACEBACK_LINE = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)


def prepare_loader_processes() -> None:
    """In a worker, whose forks inherit this, and in any Python that it spawns."""

    def wrap(module: Any) -> None:
        real = module._set_worker_signal_handlers

        @functools.wraps(real)
        def set_handlers() -> None:
            real()
            with contextlib.suppress(KeyError, OSError):
                fd = os.open(os.environ[DUMPS_VARIABLE], os.O_WRONLY | os.O_APPEND)
                faulthandler.disable()
                faulthandler.enable(fd, all_threads=False)  # PyTorch's own handlers run after it
                faulthandler.register(DUMP_SIGNAL, fd, all_threads=False)
                os.write(fd, f"ready {os.getpid()}\n".encode())

        module._set_worker_signal_handlers = set_handlers

    when_imported("torch.utils.data._utils.signal_handling", wrap)


def stop_raising_for_loaders() -> None:
    """Once the job has failed. PyTorch raises an error wherever the main thread is when a loader's process ends."""
    if str(getattr(signal.getsignal(signal.SIGCHLD), "__module__", "")).startswith("torch.utils.data"):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


class LoaderDumps:
    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self._fd = os.dup(file.fileno())
        self._iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._latest: list[Any] = []  # the processes of the last iterator, which may be gone by the time of an error
        os.environ[DUMPS_VARIABLE] = f"/proc/{os.getpid()}/fd/{self._fd}"
        prepare_loader_processes()
        when_imported("torch.utils.data.dataloader", self._follow)

    def find_hang(self) -> list[StackFrame]:
        """The stack of a process that is in the user's code, or else of any that is loading. In any thread."""
        found: list[StackFrame] = []
        with contextlib.suppress(OSError, RuntimeError, AttributeError):
            ready = set(map(int, _READY.findall(self._text())))  # the signal would end any other
            living = [process.pid for one in list(self._iterators) for process in one._workers if process.pid in ready]
            for pid in living[:_MOST_ASKED]:
                seen = os.fstat(self._fd).st_size
                os.kill(pid, DUMP_SIGNAL)
                time.sleep(_DUMP_S)
                frames = _below_loop(frames_in_dump(self._text(seen)))
                if any(frame.is_users for frame in frames):
                    return frames
                found = found or (frames if any(frame.function == "fetch" for frame in frames) else [])
        return found

    def explain(self, summary: str, traceback: str) -> tuple[str, str]:
        """Of an error of the worker's: what has happened in a loader's process to cause it, and the stack to show."""
        what, stack = self._find_cause(summary, traceback) or ("", "")
        return what, f"In that process:\n{stack}" if stack else traceback

    def _find_cause(self, summary: str, traceback: str) -> tuple[str, str] | None:
        if _CAUGHT.search(summary):
            lines = [line for line in summary.splitlines() if line and not line.startswith(" ")]
            frames = [stack_frame(file, int(line), name) for file, line, name in _TRACEBACK_LINE.findall(summary)]
            error = next((line for line in lines[2:] if not line.startswith("Traceback")), lines[-1])
            return f"raised {error[:200]}{_where(frames)}", ""
        is_in_loader = "utils/data/dataloader.py" in traceback and _ECHOES.search(summary)
        if not (is_in_loader or "DataLoader worker (pid" in summary):
            return None
        if _CRASH in (text := self._text()):
            what, _, dump = text[text.rindex(_CRASH) + len(_CRASH) :].partition("\n")
            frames = _below_loop(frames_in_dump(dump))
            stack = "".join(f'  File "{one.file}", line {one.line}, in {one.function}\n' for one in frames)
            name = {"Segmentation fault": "a segmentation fault", "Bus error": "a bus error", "Aborted": "an abort"}
            return f"died of {name.get(what, what.lower())}{_where(frames)}", stack
        return self._explain_exit()

    def _explain_exit(self) -> tuple[str, str] | None:
        deadline = time.monotonic() + _DYING_S * bool(self._latest)
        while not (codes := [one.exitcode for one in self._latest if one.exitcode not in (None, 0, -signal.SIGTERM)]):
            if time.monotonic() >= deadline or all(one.exitcode is not None for one in self._latest):
                return None
            time.sleep(0.02)
        return f"exited with code {codes[0]}" if codes[0] > 0 else f"was killed by {signal.Signals(-codes[0]).name}", ""

    def _follow(self, module: Any) -> None:
        real = module._MultiProcessingDataLoaderIter._reset

        @functools.wraps(real)
        def note_and_reset(iterator: Any, *arguments: Any, **options: Any) -> Any:
            self._iterators.add(iterator)
            self._latest = list(iterator._workers)
            return real(iterator, *arguments, **options)

        module._MultiProcessingDataLoaderIter._reset = note_and_reset

    def _text(self, start: int = 0) -> str:
        return os.pread(self._fd, max(os.fstat(self._fd).st_size - start, 0), start).decode(errors="replace")


def _below_loop(frames: list[StackFrame]) -> list[StackFrame]:
    """A fork also has the frames in which the worker made it."""
    starts = [number for number, frame in enumerate(frames) if frame.function == "_worker_loop"]
    return frames[starts[-1] + 1 :] if starts else frames


def _where(frames: list[StackFrame]) -> str:
    frame = next((one for one in reversed(frames) if one.is_users), frames[-1] if frames else None)
    return f" at {short_name(frame.file)}:{frame.line} in {frame.function}" if frame else ""
