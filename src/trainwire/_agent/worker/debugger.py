"""Brings the prompt of `breakpoint()`, and of any other use of pdb, to the terminal of the driver."""

from __future__ import annotations

import functools
import io
import os
import sys
from typing import Any

from trainwire._agent.protocol.events import ReadLine
from trainwire._agent.worker.link import AgentPipe
from trainwire._boot._trainwire_hooks import when_imported
from trainwire._run.storage.metrics import valid_text


def prompt_through(link: AgentPipe) -> None:
    pid = os.getpid()

    def lead_to_driver(pdb: Any) -> None:
        init = pdb.Pdb.__init__

        @functools.wraps(init)
        def init_with_terminal(self: Any, *arguments: Any, **options: Any) -> None:
            init(self, *arguments, **options)
            if os.getpid() == pid and self.stdin is sys.stdin and self.stdout is sys.stdout:
                self.stdin = self.stdout = _DriversTerminal(link)
                self.use_rawinput, self.nosigint = False, True  # Ctrl-C still ends the run

        pdb.Pdb.__init__ = init_with_terminal

    when_imported("pdb", lead_to_driver)


class _DriversTerminal(io.StringIO):
    """What is written travels with the next question, so that the two cannot overtake each other."""

    def __init__(self, link: AgentPipe) -> None:
        super().__init__()
        self._link = link

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        text = valid_text(self.getvalue())
        self.seek(0)
        self.truncate()
        typed = self._link.ask(ReadLine(text))
        return str(typed.line) if typed else "continue\n"
