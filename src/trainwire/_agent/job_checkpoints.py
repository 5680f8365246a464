"""A host's side of sharing the checkpoints that the job's library writes, where hosts have no disk in common."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from concurrent import futures
from pathlib import Path

from trainwire._agent import transfer
from trainwire._agent.protocol import requests
from trainwire._background import in_background
from trainwire._run.storage.files import read_pieces

_WAIT_S = 0.05  # the agent answers one call at a time


class JobCheckpointFiles:
    def __init__(self, here: Callable[[str], str], as_on_driver: Callable[[str], str]) -> None:
        """Those two turn a path of the driver's into this host's, and back."""
        self._here = here
        self._as_on_driver = as_on_driver
        self._tasks: dict[bytes, futures.Future[None]] = {}

    def answer(self, request: requests.OfJobCheckpoint) -> object:
        match request:
            case requests.DescribeCheckpoint():
                return self._describe(self._path(request.path))
            case requests.MeasureRoom():
                Path(os.fsdecode(request.folder)).mkdir(parents=True, exist_ok=True)
                return shutil.disk_usage(request.folder).free
            case requests.SendFolder():
                offer = transfer.Offer(request.ip, request.port, request.secret)
                return self._is_done(request.secret, lambda: _send(Path(os.fsdecode(request.folder)), offer))
            case requests.PlaceCheckpoint():
                return self._is_done(request.token, lambda: self._place(request))
            case requests.WithdrawCheckpoint():
                return self._is_done(request.token, lambda: _withdraw(self._path(request.path), request.keeps_files))

    def _is_done(self, token: bytes, work: Callable[[], None]) -> bool:
        """The supervisor asks again until it is."""
        if token not in self._tasks:
            self._tasks[token] = in_background(work)
        if not futures.wait([self._tasks[token]], _WAIT_S).done:
            return False
        self._tasks.pop(token).result()
        return True

    def _path(self, path: bytes) -> Path:
        return Path(self._here(os.fsdecode(path)))

    def _describe(self, path: Path) -> requests.CheckpointFiles:
        files = [path] if path.is_file() else [one for one in path.rglob("*") if one.is_file()]
        folder = path.parent if path.is_file() else path
        found = {os.fsencode(one.relative_to(folder)): (one.stat().st_size, one.stat().st_mtime_ns) for one in files}
        return requests.CheckpointFiles(
            os.fsencode(self._as_on_driver(str(path))), os.fsencode(path), path.is_file(), found
        )

    def _place(self, request: requests.PlaceCheckpoint) -> None:
        """A new folder gets its name only once it is whole, and so does each file."""
        path = self._path(request.path)
        folder = path.parent if request.is_file else path if path.exists() else path.with_name(f".{path.name}.part")
        for source, names in request.sources:
            for name in map(os.fsdecode, names):
                (target := folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(Path(os.fsdecode(source), name), partial := target.with_name(f".{target.name}.part"))
                partial.replace(target)
        if folder not in (path, path.parent):
            folder.rename(path)


def _send(folder: Path, offer: transfer.Offer) -> None:
    with transfer.connect(offer) as connection:
        transfer.send_pieces(connection, read_pieces(folder))
        transfer.await_receipt(connection)


def _withdraw(path: Path, keeps_files: bool) -> None:
    """Lightning gives a file its name only once it is whole, so only folders are ever half written."""
    if path.is_dir() and keeps_files:
        shutil.rmtree(aside := path.with_name(f"incomplete-{path.name}"), ignore_errors=True)
        path.rename(aside)
    elif path.is_dir():
        shutil.rmtree(path)
