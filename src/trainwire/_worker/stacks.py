"""Python stacks, cut down to the user's frames and the edges of each library call."""

from __future__ import annotations

import faulthandler
import functools
import os
import re
import signal
import sysconfig
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from trainwire._protocol.events import Frame

# Not SIGUSR1 or SIGUSR2, which Slurm and Lightning use.
_DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGURG + 3) - 3
_DUMP_S = 0.5
_MAX_FRAMES = 24
_OURS = str(Path(__file__).parent.parent) + os.sep
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


@dataclass(frozen=True)
class Finding:
    """Why a worker is silent: it is stopped, or else a thread holds the GIL."""

    is_stopped: bool
    frames: tuple[Frame, ...]


def stack_from(frame: FrameType | None) -> tuple[Frame, ...]:
    frames = []
    while frame:
        frames.append(_frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return _trimmed(frames[::-1])


def allow_dumps(file: Path) -> None:
    """In a worker. The handler is in C, so it runs even while another thread holds the GIL."""
    faulthandler.register(_DUMP_SIGNAL, os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), all_threads=True)


def dump_stack(thread_id: int, file: Path) -> tuple[Frame, ...]:
    """In the agent: the worker's main thread. Signalling our own thread leaves the user's system calls alone."""
    seen = file.stat().st_size
    os.kill(thread_id, _DUMP_SIGNAL)
    deadline, text = time.monotonic() + _DUMP_S, ""
    while not text.endswith("in <module>\n") and time.monotonic() < deadline:
        time.sleep(0.01)
        text = file.read_bytes()[seen:].decode(errors="replace")
    main = text.rstrip().rpartition("\n\n")[2]
    return _trimmed([_frame(name, int(line), function) for name, line, function in _DUMPED_FRAME.findall(main)][::-1])


def _frame(file: str, line: int, function: str) -> Frame:
    return Frame(_printable(file), line, function, _is_users(file))


@functools.lru_cache(maxsize=4096)
def short_name(file: str) -> str:
    return os.path.basename(_printable(file))


@functools.lru_cache(maxsize=4096)
def _printable(file: str) -> str:
    return file.encode(errors="replace").decode()


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    installed = file.startswith((_OURS, "<frozen", sysconfig.get_path("stdlib"))) or "-packages/" in file
    return not installed


def _trimmed(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    start = next((index for index, frame in enumerate(frames) if frame.function == "run_worker"), -1) + 1
    frames = [frame for frame in frames[start:] if not frame.file.startswith("<frozen")]
    while frames and frames[0].file.startswith(_OURS):
        frames = frames[1:]
    last = len(frames) - 1
    kept = [
        frame
        for index, frame in enumerate(frames)
        if frame.is_users or index == 0 or index >= last - 2 or frames[index - 1].is_users
    ]
    return tuple(kept[-_MAX_FRAMES:])
