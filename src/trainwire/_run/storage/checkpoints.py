"""A run's checkpoints: adding one, dropping the surplus, and finding the latest that is intact."""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from trainwire._run.config import CheckpointConfig
from trainwire._run.storage.checkpoint import (
    METADATA_FILE,
    RANKS_FOLDER,
    Checkpoint,
    ReportedCheckpointStatus,
    checkpoint_at,
)
from trainwire._run.storage.files import Manifest, find_damage, name_of
from trainwire._run.storage.index import (
    INDEX_FILE,
    LOGGED,
    Entry,
    Index,
    index_from_log,
    load_index,
    pages_for,
    save_index,
    to_keep,
)
from trainwire._run.storage.remote import MODES_FILE, UPLOAD_RETRY_S, sizes_in, with_retries
from trainwire._run.storage.stores import CheckpointStore


@dataclass(frozen=True)
class CheckpointDetails:
    """What is stored with a checkpoint's files."""

    metrics: dict[str, Any]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    validation: str = ""
    ranks: tuple[int, ...] = ()
    workers: int = 0


def share_folder(staging: Path, report: int, rank: int) -> Path:
    """Where a rank's files wait until the checkpoint is whole."""
    return staging / f"report{report}-rank{rank}"


def read_index(
    store: CheckpointStore, events: Callable[[Collection[str]], Iterable[dict[str, Any]]], warn: Callable[[str], None]
) -> Index:
    """`events` gives the log's events of the kinds that it is asked for."""
    index = load_index(store.read)
    if index and not index.is_damaged:
        return index
    if index:
        warn(f"{store.place / INDEX_FILE} is damaged, so checkpoints are listed from the log, without their checksums")
    index, logged = index or Index(), index_from_log(events(LOGGED))
    entries = {entry.name: entry for entry in logged.checkpoints if store.has(entry.name)}
    entries |= {entry.name: entry for entry in index.checkpoints}
    for entry in index.latest:  # the log's copy in remote storage may be behind
        entries[entry.name] = entries.pop(entry.name)
    unused = [replace(page, entries=[]) for page in index.pages]  # the next save deletes them
    return Index(max(index.numbered, logged.numbered), list(entries.values()), unused)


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

    def latest(self) -> Entry | None:
        """Of those that the script reported."""
        return next((entry for entry in reversed(self.entries) if not entry.series), None)

    def commit(
        self,
        shares: Mapping[int, tuple[Path, Manifest]],
        name: str | None,
        details: CheckpointDetails,
        keep: CheckpointConfig,
    ) -> tuple[Entry, list[Entry]]:
        """Joins the ranks' shares. Returns the new checkpoint, and those it pushed out."""
        with self.committing:
            whole = shares[min(shares)][0].with_name(f"commit-{secrets.token_hex(4)}") / "whole"
            files = _join(shares, whole)
            if details.metadata:
                Checkpoint(whole).set_metadata({**details.metadata, **Checkpoint(whole).get_metadata()})
            before = self.entries
            with self.store.keeping_on_failure(whole):
                entry = self._new_entry(name or self._next_name(), files, details)
                self.store.put(entry, whole, lambda stored: self._add(stored, keep))
            shutil.rmtree(whole.parent, ignore_errors=True)
            return self.entries[-1], self._remove_dropped(before)

    def adopt(self, name: str, details: CheckpointDetails, keep: CheckpointConfig) -> tuple[Entry, list[Entry]]:
        """Like `commit`, for a folder that the user's code has stored. Its files are not read."""
        with self.committing:
            place, serial, before = self.store.place / name, -1 - self._index.numbered, self.entries
            sizes = with_retries(lambda: sizes_in(place), UPLOAD_RETRY_S)
            files = {quote(os.fsencode(file)): (size, serial) for file, size in sizes.items() if size is not None}
            if not files:
                raise FileNotFoundError(f"{place} was reported as stored, but holds no file")
            entry = self._new_entry(name, files, details)
            if details.metadata:
                own = checkpoint_at(place).get_metadata()
                self.store.write(f"{name}/{METADATA_FILE}", json.dumps({**details.metadata, **own}).encode())
            self._add(entry, keep)
            return entry, self._remove_dropped(before)

    def withdraw(self, entry: Entry, folder: Path | None) -> bool:
        """Strikes one from the list, and moves its files to `folder`, if any. False if it is no longer kept."""
        with self.committing:
            # A validation replaces the entry, but leaves it its very manifest.
            others = [other for other in self.entries if other.files is not entry.files]
            if len(others) == len(self.entries):
                return False
            if folder:
                with self.store.reading(entry) as stored:
                    shutil.copytree(stored, folder, copy_function=_link_or_copy)
            self._save(others)
            if folder:
                self.store.remove(entry)
            return True

    def remove(self, entries: list[Entry]) -> None:
        with self.committing:
            before = self.entries
            self._save([entry for entry in before if entry not in entries])
            self._remove_dropped(before)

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

    def join_pages(self) -> None:
        """At a run's end, so that the whole list is one file. The caller holds `committing`."""
        if self._index.pages:
            self._replace_index(Index(self._index.numbered, self.entries))

    def _new_entry(self, name: str, files: Manifest, details: CheckpointDetails) -> Entry:
        self._refuse_nesting(name)
        files.pop(METADATA_FILE, None)  # users may change it later
        files.pop(MODES_FILE, None)  # an upload writes it anew
        entry = Entry(name, details.metrics, files, ranks=details.ranks, workers=details.workers)
        if details.validation:
            return replace(entry, validation=details.validation, status=ReportedCheckpointStatus.PENDING_VALIDATION)
        return entry

    def _add(self, entry: Entry, keep: CheckpointConfig) -> None:
        self._save(to_keep([other for other in self.entries if other.name != entry.name] + [entry], keep), 1)

    def _remove_dropped(self, before: list[Entry]) -> list[Entry]:
        """Returns those whose names are gone too."""
        if self.entries[: len(before)] == before:
            return []
        kept = {entry.name: entry.folder for entry in self.entries}
        gone = [entry for entry in before if kept.get(entry.name) != entry.folder]
        for entry in gone:
            self.store.remove(entry)
        return [entry for entry in gone if entry.name not in kept]

    def _save(self, entries: list[Entry], added: int = 0) -> None:
        self._replace_index(Index(self._index.numbered + added, entries, pages_for(entries, self._index.pages)))

    def _replace_index(self, index: Index) -> None:
        unused = save_index(index, self._index, self.store.write)
        self._index = index
        for name in unused:
            self.store.delete(name)

    def _refuse_nesting(self, name: str) -> None:
        for other in [entry.name for entry in self.entries if "/" in entry.name or "/" in name]:
            if other.startswith(f"{name}/") or name.startswith(f"{other}/"):
                raise ValueError(f"checkpoint_dir_name={name!r} and the checkpoint {other!r} lie one inside the other")

    def _next_name(self) -> str:
        while self.store.has(name := f"checkpoint_{self._index.numbered:06d}", UPLOAD_RETRY_S):
            self._index.numbered += 1
        return name


def _join(shares: Mapping[int, tuple[Path, Manifest]], whole: Path) -> Manifest:
    """Of files with one name, the lowest rank's gets it. Each of the others that differs goes to its rank's folder."""
    (_, (first, files)), *others = sorted(shares.items())
    files = dict(files)
    whole.parent.mkdir()
    first.rename(whole)
    for rank, (share, manifest) in others:
        own = quote(f"{RANKS_FOLDER}/{rank}/")
        for quoted, summary in manifest.items():
            name = name_of(quoted)
            if quoted not in files:
                files[quoted] = summary
            elif files[quoted] == summary and filecmp.cmp(whole / name, share / name, shallow=False):
                (share / name).unlink()
            else:
                files[own + quoted] = summary
        _move_new_entries(share, whole)
        if share.exists():
            (whole / RANKS_FOLDER).mkdir(exist_ok=True)
            share.rename(whole / RANKS_FOLDER / str(rank))
    return files


def _move_new_entries(source: Path, target: Path) -> None:
    """Only what `target` has too stays in `source`."""
    for entry in list(source.iterdir()):
        if not (other := target / entry.name).exists():
            entry.rename(other)
        elif entry.is_dir() != other.is_dir():
            raise ValueError(f"one rank gave a file named {entry.name}, and another a folder")
        elif entry.is_dir():
            _move_new_entries(entry, other)
    if not any(source.iterdir()):
        source.rmdir()


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
