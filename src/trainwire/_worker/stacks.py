"""Gets the stack of a worker that can no longer run Python."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from trainwire._boot._trainwire_stacks import DUMP_SIGNAL, stack_frame, trimmed
from trainwire._protocol.events import Frame

_DUMP_S = 0.5
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


@dataclass(frozen=True)
class Finding:
    """Why a worker is silent: it is stopped, or else a thread holds the GIL."""

    is_stopped: bool
    frames: tuple[Frame, ...]


def dump_stack(thread_id: int, file: Path) -> tuple[Frame, ...]:
    """From outside: the worker's main thread. Signalling our own thread leaves the user's system calls alone."""
    seen = file.stat().st_size
    os.kill(thread_id, DUMP_SIGNAL)
    deadline, text = time.monotonic() + _DUMP_S, ""
    while not text.endswith("in <module>\n") and time.monotonic() < deadline:
        time.sleep(0.01)
        text = file.read_bytes()[seen:].decode(errors="replace")
    main = text.rstrip().rpartition("\n\n")[2]
    found = [stack_frame(name, int(line), function) for name, line, function in _DUMPED_FRAME.findall(main)]
    return tuple(Frame(*frame) for frame in trimmed(found[::-1]))
