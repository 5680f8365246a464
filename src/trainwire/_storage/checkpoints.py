"""A run's checkpoints: adding one, dropping the surplus, and finding the latest that is intact."""

from __future__ import annotations

import contextlib
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trainwire._config import CheckpointConfig
from trainwire._storage.checkpoint import METADATA_FILE, Checkpoint
from trainwire._storage.files import Manifest, find_damage, merge_into
from trainwire._storage.index import INDEX_FILE, Entry, Index, decode_index, encode_index, index_from_log, to_keep
from trainwire._storage.remote import UPLOAD_RETRY_S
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

    def commit(
        self,
        shares: Mapping[Path, Manifest],
        name: str | None,
        metrics: dict[str, Any],
        keep: CheckpointConfig,
        metadata: Mapping[str, Any] | None = None,
    ) -> tuple[Entry, list[Entry]]:
        """Joins the shares, of which a later one wins a clash. Returns the new checkpoint, and those it pushed out."""
        with self.committing:
            return self._commit(shares, name, metrics, keep, metadata)

    def _commit(
        self,
        shares: Mapping[Path, Manifest],
        name: str | None,
        metrics: dict[str, Any],
        keep: CheckpointConfig,
        metadata: Mapping[str, Any] | None,
    ) -> tuple[Entry, list[Entry]]:
        whole = next(iter(shares)).with_name("whole")
        files: Manifest = {}
        for share, manifest in shares.items():
            merge_into(whole, share)
            files |= manifest
        files.pop(METADATA_FILE, None)  # users may change it later
        if metadata:
            Checkpoint(whole).set_metadata({**metadata, **Checkpoint(whole).get_metadata()})
        before = self.entries

        def add_to_index(entry: Entry) -> None:
            self._save(to_keep([*(other for other in before if other.name != entry.name), entry], keep), 1)

        with self.store.keeping_on_failure(whole):
            name = name or self._next_name()
            self._refuse_nesting(name)
            self.store.put(Entry(name, metrics, files), whole, add_to_index)
        shutil.rmtree(whole.parent, ignore_errors=True)
        kept = {(entry.name, entry.folder) for entry in self.entries}
        gone = [entry for entry in before if (entry.name, entry.folder) not in kept]
        for entry in gone:
            self.store.remove(entry)
        return self.entries[-1], [entry for entry in gone if entry.name != name]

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

    def latest_intact(self, on_damage: Callable[[Entry, str], None]) -> Path | None:
        """For a new attempt: a local folder with its files, which stays until the next or until it is not kept.

        Damaged ones are struck from the list, and their files left to the user.
        """
        while self.entries:
            with self.store.reading(entry := self.entries[-1]) as folder:
                self.store.release_local_copies()
                if not (damage := find_damage(folder, entry.files)):
                    return self.store.local_copy(entry)
            self._save(self.entries[:-1])
            on_damage(entry, damage)
        return None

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
