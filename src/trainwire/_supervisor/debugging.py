"""Shows the prompts of the ranks' debuggers on the driver's terminal, one at a time, and reads what the user types."""

from __future__ import annotations

import contextlib
import os
import select
import threading
from collections.abc import Callable
from concurrent.futures import Future

from trainwire._agent.protocol.events import Typed
from trainwire._background import Notify, in_background

_SAME_RANK_S = 1.0  # after that, the rank may be waiting in a collective for one that is at a prompt itself
_POLL_S = 0.2


class DebuggerPrompts:
    def __init__(self, show: Callable[[str, str | None], None], notify: Notify) -> None:
        """`show` gets the speaker and its text, and None once the user has answered."""
        self._show = show
        self._notify = notify
        self._waiting: dict[int, tuple[str, Future[Typed | None]]] = {}  # by rank
        self._changed = threading.Condition()
        self._is_serving = self._has_warned = False

    def ask(self, rank: int, text: str) -> Future[Typed | None]:
        answer: Future[Typed | None] = Future()
        with self._changed:
            self._waiting[rank] = (text, answer)
            self._changed.notify()
            if not self._is_serving:
                self._is_serving = True
                in_background(self._serve)
        return answer

    def forget(self) -> None:
        """The ranks that have asked are gone."""
        with self._changed:
            self._waiting.clear()

    def _serve(self) -> None:
        rank = -1
        while True:
            with self._changed:
                self._changed.wait_for(lambda last=rank: last < 0 or last in self._waiting, _SAME_RANK_S)  # type: ignore[misc]
                if not self._waiting:
                    self._is_serving = False
                    return
                rank = rank if rank in self._waiting else min(self._waiting)
                question = self._waiting[rank]
            self._show(f"rank {rank}", question[0])
            line = self._read_line(rank, question)
            self._show(f"rank {rank}", None)
            with self._changed:
                if self._waiting.get(rank) is not question:
                    continue
                del self._waiting[rank]
            can_answer = bool(line) or os.isatty(0)
            if not (can_answer or self._has_warned):
                self._has_warned = True
                self._notify(f"warning: rank {rank} is at a breakpoint, and there is no input to read, so it goes on")
            question[1].set_result(Typed(line) if can_answer else None)

    def _read_line(self, rank: int, question: object) -> str:
        """Byte by byte, so that what follows stays for the workers that share this input."""
        line = b""
        with contextlib.suppress(OSError):
            while not line.endswith(b"\n") and self._waiting.get(rank) is question:
                if select.select([0], [], [], _POLL_S)[0]:
                    if not (byte := os.read(0, 1)):
                        break
                    line += byte
        return line.decode(errors="replace")
