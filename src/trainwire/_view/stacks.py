"""Asks a live run where its ranks are: by a file in its directory, which the driver answers in the log."""

from __future__ import annotations

import contextlib
import time

from trainwire._storage.run_directory import STACKS_REQUEST_FILE
from trainwire._view import events
from trainwire._view.history import POLL_S, History

DEADLINE_S = 15.0
_FIRST_STACK_S = 2.0  # a worker sends its first about a second after it starts


class NoAnswerError(Exception):
    """The run cannot say where its ranks are."""


def ask_for_stacks(history: History) -> events.Stacks:
    if not history.latest.may_be_live:
        raise NoAnswerError(f"the run is {history.latest.state}, so it has no stacks")
    stacks, deadline = _ask(history), time.monotonic() + _FIRST_STACK_S
    with contextlib.suppress(NoAnswerError):
        while not _is_complete(stacks) and time.monotonic() < deadline:
            stacks = _ask(history)
    return stacks


def _is_complete(stacks: events.Stacks) -> bool:
    return all(rank.get("frames") or rank.get("state") != "running" for rank in stacks.ranks)


def _ask(history: History) -> events.Stacks:
    request, deadline = history.folder / STACKS_REQUEST_FILE, time.monotonic() + DEADLINE_S
    try:
        request.touch()
    except OSError as error:
        raise NoAnswerError(f"cannot ask for stacks, which needs to write {request}: {error.strerror}") from None
    while history.latest.may_be_live and time.monotonic() < deadline:
        time.sleep(POLL_S)
        if answers := [event for event, _ in history.read() if isinstance(event, events.Stacks)]:
            return answers[-1]  # the driver has removed the file, and one that is there now is another shell's
    with contextlib.suppress(OSError):
        request.unlink()
    if not history.latest.may_be_live:
        raise NoAnswerError("the run ended before it gave its stacks")
    raise NoAnswerError(
        f"the driver (process {history.latest.start.pid}) gave no stacks within {DEADLINE_S:g} s. "
        "It may be stopped, or its workers may not have started yet."
    )
