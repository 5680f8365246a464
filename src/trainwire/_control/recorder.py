"""Puts what workers say into the run directory and onto the terminal."""

from __future__ import annotations

from collections import defaultdict, deque

from trainwire._control.console import Console
from trainwire._control.ledger import Ledger
from trainwire._errors import TrainingFailedError
from trainwire._storage.files import write_piece
from trainwire._storage.run_directory import RunDirectory, share_folder
from trainwire._worker import events

_LAST_LINES = 15


class Recorder:
    def __init__(self, run: RunDirectory, console: Console, world_size: int) -> None:
        self.ledger = Ledger(world_size)
        self.return_value: bytes | None = None
        self._run = run
        self._console = console
        self._last_lines: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_LAST_LINES))

    def notify(self, text: str) -> None:
        self._console.notify(text)
        self._run.log.append("notice", text=text)
        self._run.log.flush()

    def record(self, rank: int | None, host: str, event: events.Event) -> None:
        log = self._run.log
        if isinstance(event, events.Output):
            self._console.show(_speaker(rank, host), event)
            if not event.transient:
                log.append("output", rank=rank, host=host, stream=event.stream, text=event.text)
                self._last_lines[_speaker(rank, host)].append(event.text)
            return
        if rank is None:
            return
        match event:
            case events.Reported():
                log.append("report", event.time, rank=rank, report=event.index, metrics=event.metrics)
                try:
                    self.ledger.add(rank, event)
                except ValueError as error:
                    raise TrainingFailedError(str(error)) from None
            case events.CheckpointPiece():
                write_piece(share_folder(self._run.staging, event.index, rank), event.piece)
            case events.Loaded():
                log.append("worker_started", rank=rank, host=host, pid=event.pid)
            case events.Returned():
                log.append("worker_returned", rank=rank)
                self.ledger.finish(rank)
                self.return_value = event.value or self.return_value
            case events.Raised():
                log.append("worker_raised", rank=rank, host=host, summary=event.summary, traceback=event.traceback)
            case events.Exited():
                log.append("worker_exited", rank=rank, code=event.code, out_of_memory=event.out_of_memory)

    def flush(self) -> None:
        for checkpoint in self.ledger.take_whole():
            self._run.commit(checkpoint.report, checkpoint.ranks, checkpoint.name, checkpoint.metrics)
        self._run.log.flush()
        self._console.refresh()

    def last_lines(self, rank: int | None, host: str) -> tuple[str, ...]:
        return tuple(self._last_lines[_speaker(rank, host)])


def _speaker(rank: int | None, host: str) -> str:
    return host if rank is None else f"rank {rank}"
