"""A run's checkpoints: adding one, dropping the surplus, and finding the latest that is intact."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from trainwire._config import CheckpointConfig
from trainwire._storage.checkpoint import METADATA_FILE, Checkpoint, ReportedCheckpointStatus, checkpoint_at
from trainwire._storage.files import Manifest, find_damage, merge_into
from trainwire._storage.index import INDEX_FILE, Entry, Index, decode_index, encode_index, index_from_log, to_keep
from trainwire._storage.remote import UPLOAD_RETRY_S, sizes_in, with_retries
from trainwire._storage.stores import CheckpointStore


def share_folder(staging: Path, report: int, rank: int) -> Path:
    """Where a rank's files wait until the checkpoint is whole."""
    return staging / f"report{report}" / f"rank{rank}"


def read_index(
    store: CheckpointStore, events: Callable[[], Iterable[dict[str, Any]]], warn: Callable[[str], None]
) -> Index:
    data = store.read(INDEX_FILE)
    if data is not None and (index := decode_index(data)):
        return index
    if data is not None:
        warn(f"{store.place / INDEX_FILE} is damaged, so checkpoints are listed from the log, without their checksums")
    index = index_from_log(events())
    index.checkpoints = [entry for entry in index.checkpoints if store.has(entry.name)]
    return index


class Checkpoints:
    def __init__(self, store: CheckpointStore, index: Index) -> None:
        self.store = store
        self.committing = threading.Lock()
        self._index = index

    @property
    def entries(self) -> list[Entry]:
        """Oldest first. Those of earlier runs under this name count."""
        return self._index.checkpoints

    def of_series(self, series: str = "") -> list[Entry]:
        """By default, those that the script reported."""
        return [entry for entry in self.entries if entry.series == series]

    def commit(
        self,
        shares: Mapping[Path, Manifest],
        name: str | None,
        metrics: dict[str, Any],
        keep: CheckpointConfig,
        metadata: Mapping[str, Any] | None = None,
        validation: str = "",
    ) -> tuple[Entry, list[Entry]]:
        """Joins the shares, of which a later one wins a clash. Returns the new checkpoint, and those it pushed out."""
        with self.committing:
            whole = next(iter(shares)).with_name("whole")
            files: Manifest = {}
            for share, manifest in shares.items():
                merge_into(whole, share)
                files |= manifest
            if metadata:
                Checkpoint(whole).set_metadata({**metadata, **Checkpoint(whole).get_metadata()})
            before = self.entries
            with self.store.keeping_on_failure(whole):
                entry = self._new_entry(name or self._next_name(), metrics, files, validation)
                self.store.put(entry, whole, lambda stored: self._add(stored, keep))
            shutil.rmtree(whole.parent, ignore_errors=True)
            return self.entries[-1], self._remove_dropped(before)

    def adopt(
        self, name: str, metrics: dict[str, Any], keep: CheckpointConfig, metadata: Mapping[str, Any], validation: str
    ) -> tuple[Entry, list[Entry]]:
        """Like `commit`, for a folder that the user's code has stored. Its files are not read."""
        with self.committing:
            place, serial, before = self.store.place / name, -1 - self._index.numbered, self.entries
            sizes = with_retries(lambda: sizes_in(place), UPLOAD_RETRY_S)
            files = {quote(os.fsencode(file)): (size, serial) for file, size in sizes.items() if size is not None}
            if not files:
                raise FileNotFoundError(f"{place} was reported as stored, but holds no file")
            entry = self._new_entry(name, metrics, files, validation)
            if metadata:
                own = checkpoint_at(place).get_metadata()
                self.store.write(f"{name}/{METADATA_FILE}", json.dumps({**metadata, **own}).encode())
            self._add(entry, keep)
            return entry, self._remove_dropped(before)

    def add_validation(
        self, entry: Entry, status: ReportedCheckpointStatus, metrics: dict[str, Any], keep: CheckpointConfig
    ) -> list[Entry]:
        """Returns the checkpoints that are no longer kept."""
        validated = replace(entry, metrics=entry.metrics | metrics, validation="", status=status)
        with self.committing:
            before = self.entries
            self._save(to_keep([validated if other is entry else other for other in before], keep))
            return self._remove_dropped(before)

    @contextlib.contextmanager
    def reading(self, entry: Entry) -> Iterator[Path]:
        """A local folder with its files, for any thread. Raises OSError if a commit took them away meanwhile."""
        with self.store.reading(entry) as folder:
            try:
                yield folder
            finally:
                # A commit changes the list before it touches an older checkpoint's files.
                if not any(kept is entry for kept in self.entries) and find_damage(folder, entry.files):
                    raise FileNotFoundError(f"The checkpoint {entry.name} is no longer kept.")

    def latest_intact(self, on_damage: Callable[[Entry, str], None], series: str = "") -> Path | None:
        """For a new attempt: a local folder with its files, which stays until the next or until it is not kept.

        Damaged ones are struck from the list, and their files left to the user.
        """
        while entries := self.of_series(series):
            with self.store.reading(entry := entries[-1]) as folder:
                if not series:
                    self.store.release_local_copies()
                if not (damage := find_damage(folder, entry.files)):
                    return self.store.local_copy(entry)
            with self.committing:
                self._save([other for other in self.entries if other.name != entry.name])
            on_damage(entry, damage)
        return None

    def _new_entry(self, name: str, metrics: dict[str, Any], files: Manifest, validation: str) -> Entry:
        self._refuse_nesting(name)
        files.pop(METADATA_FILE, None)  # users may change it later
        status = ReportedCheckpointStatus.PENDING_VALIDATION if validation else ReportedCheckpointStatus.COMMITTED
        return Entry(name, metrics, files, validation=validation, status=status)

    def _add(self, entry: Entry, keep: CheckpointConfig) -> None:
        self._save(to_keep([*(other for other in self.entries if other.name != entry.name), entry], keep), 1)

    def _remove_dropped(self, before: list[Entry]) -> list[Entry]:
        """Returns those whose names are gone too."""
        kept = {entry.name: entry.folder for entry in self.entries}
        gone = [entry for entry in before if kept.get(entry.name) != entry.folder]
        for entry in gone:
            self.store.remove(entry)
        return [entry for entry in gone if entry.name not in kept]

    def _save(self, entries: list[Entry], added: int = 0) -> None:
        index = Index(numbered=self._index.numbered + added, checkpoints=entries)
        self.store.write(INDEX_FILE, encode_index(index))
        self._index = index

    def _refuse_nesting(self, name: str) -> None:
        for other in (entry.name for entry in self.entries):
            if other.startswith(f"{name}/") or name.startswith(f"{other}/"):
                raise ValueError(f"checkpoint_dir_name={name!r} and the checkpoint {other!r} lie one inside the other")

    def _next_name(self) -> str:
        while self.store.has(name := f"checkpoint_{self._index.numbered:06d}", UPLOAD_RETRY_S):
            self._index.numbered += 1
        return name
