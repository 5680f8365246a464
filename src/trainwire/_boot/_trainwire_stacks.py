"""Python stacks, cut down to the user's frames and the edges of each library call."""

from __future__ import annotations

import faulthandler
import functools
import linecache
import os
import re
import signal
import sys
import sysconfig
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# Not SIGUSR1 or SIGUSR2, which Slurm and Lightning use.
DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGURG + 3) - 3
_MAX_FRAMES = 24
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_LOOP = re.compile(r"(async\s+)?(for|while)\b")
_BREAK = re.compile(r"(^|:\s*)break$")
LOOPS = ("batches", "loop")
_BATCHES = re.compile(r"batch|loader", re.IGNORECASE)
_BRANCH = re.compile(r"(if|elif|else)\b")
_RANK = re.compile(r"rank|is_(main|master|chief|leader|global_zero)|main_process", re.IGNORECASE)
_FUNCTION = re.compile(r"(async\s+)?def\b|class\b")


class StackFrame(NamedTuple):
    file: str
    line: int
    function: str
    is_users: bool


def stack_from(frame: FrameType | None) -> list[StackFrame]:
    """Innermost last."""
    frames = []
    while frame:
        frames.append(stack_frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return trimmed(frames[::-1])


def allow_dumps(fd: int) -> None:
    """The handler is in C, so it runs even while another thread holds the GIL."""
    faulthandler.register(DUMP_SIGNAL, fd, all_threads=True)


def frames_in_dump(text: str) -> list[StackFrame]:
    """Of one thread, as `faulthandler` has written it. Innermost last."""
    return [stack_frame(name, int(line), function) for name, line, function in _DUMPED_FRAME.findall(text)][::-1]


def stack_frame(file: str, line: int, function: str) -> StackFrame:
    return StackFrame(_printable(file), line, function, is_users(file))


@functools.lru_cache(maxsize=4096)
def short_name(file: str) -> str:
    return os.path.basename(_printable(file))


@functools.lru_cache(maxsize=4096)
def _printable(file: str) -> str:
    return file.encode(errors="replace").decode()


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    """Code that a library has generated, as `dataclasses` does, has no file. Nor has that of `python -c`."""
    if file.startswith("<"):
        return file.startswith(("<stdin", "<ipython")) or (
            file == "<string>" and sys.argv[:1] == ["-c"] and _is_typed()
        )
    return not ("-packages/" in file or file.startswith((OUR_FOLDER, sysconfig.get_path("stdlib"))))


def _is_typed() -> bool:
    """A fork server is started with `-c` too."""
    return "trainwire._agent.fork_server" not in sys.modules


def trimmed(frames: Sequence[StackFrame]) -> list[StackFrame]:
    start = next((index for index, frame in enumerate(frames) if frame.function == "run_worker"), -1) + 1
    frames = [frame for frame in frames[start:] if not frame.file.startswith("<frozen")]
    while frames and frames[0].file.startswith(OUR_FOLDER):
        frames = frames[1:]
    last = len(frames) - 1
    kept = [
        frame
        for index, frame in enumerate(frames)
        if frame.is_users or index == 0 or index >= last - 2 or frames[index - 1].is_users
    ]
    return kept[-_MAX_FRAMES:]


# The loops and branches that a line of the user's lies in. It goes by indentation. Parsing would be exact, but Python
# 3.11's parser can fail when two threads use it at once.


@functools.lru_cache(maxsize=1024)
def blocks_around(file: str, line: int) -> list[tuple[str, int]]:
    """Within its function, outermost first. Each is a `records.Block`."""
    blocks = []
    statements = _statements_upwards(file, line)
    depth = statements[0][1] if statements else 0
    for index, (number, indent, text) in enumerate(statements):
        if indent >= depth and index > 0:
            continue
        depth = indent
        if _FUNCTION.match(text):
            break
        if _LOOP.match(text):
            blocks.append(("batches" if _BATCHES.search(text) else "loop", number))
        elif _BRANCH.match(text):
            blocks.append(("rank" if _tests_rank(statements[index:]) else "branch", number))
    return blocks[::-1]


@functools.lru_cache(maxsize=1024)
def break_in_loop(file: str, line: int) -> int:
    """The line of the first `break` that leaves the loop which opens at that line, or 0."""
    lines = linecache.getlines(file)
    depth = len(lines[line - 1]) - len(lines[line - 1].lstrip())
    for number, whole in enumerate(lines[line:], start=line + 1):
        text = whole.partition("#")[0].strip()
        if text and text[0] not in ")]}" and len(whole) - len(whole.lstrip()) <= depth:
            break
        loops = [opened for kind, opened in blocks_around(file, number) if kind in LOOPS] if _BREAK.search(text) else []
        if loops[-1:] == [line]:
            return number
    return 0


def _statements_upwards(file: str, line: int) -> list[tuple[int, int, str]]:
    """Each with its number and indentation."""
    found = []
    for number, whole in enumerate(linecache.getlines(file)[:line], start=1):
        text = whole.lstrip()
        if text and text[0] not in "#)]}":
            found.append((number, len(whole) - len(text), text.partition("#")[0]))
    return found[::-1]


def _tests_rank(upwards: list[tuple[int, int, str]]) -> bool:
    """An `else` also depends on the tests before it."""
    for _, indent, text in upwards:
        if indent == upwards[0][1]:
            if _RANK.search(text):
                return True
            if not text.startswith(("elif", "else")):
                break
    return False
