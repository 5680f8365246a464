"""A run's own version of the folder that it was started from."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from trainwire._agent.protocol.project import (
    CODE_SUFFIXES,
    TEXT_BYTES,
    ProjectEntry,
    digest_of,
)
from trainwire._run.storage.files import Piece, file_pieces
from trainwire._supervisor.project import listing as rules

_TEXTS_IN_ALL_BYTES = 64 << 20
_MAX_OTHER_TEXTS = 2000  # beside the code; more would be a data set
QUOTED = re.compile(rb"""["']([\w./-]{1,100})(?=["'])""")
_IN_SETTINGS = re.compile(rb"\$\{?(?:(?:oc\.)?env: *)?(\w+)|([\w-]+\.(?:json|txt))\b")


@dataclass(frozen=True)
class Selection:
    """What the user has asked of a snapshot."""

    include: Sequence[str] = ()  # relative names
    private: Sequence[str] = ()  # files that are known to hold secrets
    own_code: Mapping[str, tuple[int, bytes]] = field(default_factory=dict)  # of an earlier start: modes and texts
    # What has come home from an earlier start. That is no code, whatever its name.
    results: Collection[str] = ()
    deleted_results: Collection[str] = ()  # by the job, since they came
    moved_results: Mapping[str, str] = field(default_factory=dict)  # by the job's name at the top, the one here

    def snapshot(self, root: Path, max_ignored_bytes: int) -> ProjectSnapshot:
        listing = rules.list_project(root, max_ignored_bytes)
        rules.add_included(listing, self.include)
        for name in listing.entries.keys() & set(self.private):
            listing.entries[name] = replace(listing.entries[name], is_private=True)
        for name in listing.entries.keys() & set(self.results):
            listing.entries[name] = replace(listing.entries[name], is_code=False)
        for name in listing.entries.keys() & set(self.deleted_results):
            del listing.entries[name]
        snapshot = ProjectSnapshot(listing)
        for name, here in self.moved_results.items():
            snapshot.take_from(name, here)
        for name, (mode, text) in self.own_code.items():
            if snapshot.text_of(name) != text:
                snapshot.restore(name, mode, text)
        return snapshot


class ProjectSnapshot:
    """It holds code and settings as they were at the start. Other files are read when a host needs them."""

    def __init__(self, listing: rules.Listing) -> None:
        self.listing = listing
        self.root = listing.root
        self.texts: dict[str, bytes] = {}
        self.withheld = set(listing.credentials)
        self.restored: set[str] = set()  # the folder has another version of these, or none
        self._sources: dict[str, str] = {}  # see `take_from`
        self._described: dict[str, tuple[tuple[int, int], ProjectEntry]] = {}
        self._describing = threading.Lock()  # spares are made ready side by side
        small = [one for one in listing.entries.values() if one.kind == "file" and one.size <= TEXT_BYTES]
        others = sorted((one for one in small if not one.is_code and rules.is_text(one.name)), key=_depth)
        size = 0
        for entry in [*(one for one in small if one.is_code), *others[:_MAX_OTHER_TEXTS]]:
            if (size := size + entry.size) <= _TEXTS_IN_ALL_BYTES:
                with contextlib.suppress(OSError):
                    self.texts[entry.name] = (self.root / entry.name).read_bytes()

    def text_of(self, name: str) -> bytes | None:
        """Of any small file that would be sent."""
        entry = self.listing.entries.get(name)
        with contextlib.suppress(OSError):
            if entry and entry.kind == "file" and entry.size <= TEXT_BYTES:
                return self.texts[name] if name in self.texts else self._path(name).read_bytes()
        return None

    def take_from(self, top: str, source: str) -> None:
        """Has what lies under `source` here appear under `top`, whose own files are another run's, or the user's."""
        entries = self.listing.entries
        if source not in entries:
            return
        for name in [name for name in entries if name.partition(os.sep)[0] == source]:
            new, entry = top + name.removeprefix(source), entries.pop(name)
            if entry.kind == "left_out":  # then the job must not find the others either
                for other in [other for other in entries if Path(other).is_relative_to(new)]:
                    del entries[other]
            entries[new], self._sources[new] = replace(entry, path=os.fsencode(new)), name
            self.texts.pop(name, None)
            self.texts.pop(new, None)

    def _path(self, name: str) -> Path:
        return self.root / self._sources.get(name, name)

    def restore(self, name: str, mode: int, text: bytes) -> None:
        entries = self.listing.entries
        for folder in map(str, Path(name).parents[:-1]):
            if folder not in entries or entries[folder].kind != "folder":
                entries[folder] = ProjectEntry(os.fsencode(folder), "folder", 0o755)
        entries[name] = ProjectEntry(os.fsencode(name), "file", mode, len(text), int(time.time()), is_code=True)
        self.texts[name] = text
        self.restored.add(name)

    def entries(self) -> list[ProjectEntry]:
        """What hosts are told: with digests, and without private keys."""
        described = []
        with self._describing:
            for _, entry in sorted(self.listing.entries.items()):
                with contextlib.suppress(OSError):  # it has gone since
                    described.append(self._describe(entry) if entry.kind == "file" else entry)
        return [entry for entry in described if entry.name not in self.withheld]

    @functools.cached_property
    def words(self) -> set[str]:
        """The names of variables and files that the code may use, among much else."""
        found = (word for name, text in self.texts.items() if name.endswith(".py") for word in QUOTED.findall(text))
        return {os.path.basename(word.decode()) for word in found} | self.named_in_settings

    @functools.cached_property
    def named_in_settings(self) -> set[str]:
        texts = (text for name, text in self.texts.items() if name.endswith(CODE_SUFFIXES) and not name.endswith(".py"))
        return {b"".join(groups).decode() for text in texts for groups in _IN_SETTINGS.findall(text)}

    def names_by_digest(self) -> dict[str, str]:
        """Of the files that hosts have been told of."""
        with self._describing:
            return {entry.digest: self._sources.get(name, name) for name, (_, entry) in self._described.items()}

    def pieces(self, entries: Sequence[ProjectEntry], digests: Iterable[str]) -> Iterator[Piece]:
        """Of files that were alike, one is taken that still is: a log may have been as empty as `__init__.py`."""
        alike: dict[str, list[str]] = defaultdict(list)
        for entry in entries:
            alike[entry.digest].append(entry.name)
        for digest in digests:
            name = next(filter(self._is_as_described, alike[digest]), alike[digest][0])
            if name in self.texts:
                yield Piece(digest.encode(), data=self.texts[name])
            else:
                with contextlib.suppress(FileNotFoundError):  # as when another run here drops an old checkpoint
                    yield from file_pieces(self._path(name), digest.encode())

    def judge_extra(self, extra: Iterable[bytes]) -> tuple[set[str], set[str]]:
        """Of code that only hosts have: what is left over from another version, and what git expects each to have."""
        names = {name for name in map(os.fsdecode, extra) if not rules.may_be_secret(name)}
        names = {name for name in names if not os.path.lexists(self.root / name) or f"{name}.py" in self.texts}
        ignored = rules.ignored_among(self.root, sorted(names)) if names else set()
        return names - ignored, ignored

    def edits(self, written_by_job: Collection[bytes]) -> Iterator[tuple[str, str]]:
        """Each name, with the digest that the file has now."""
        for name, original in self.texts.items():
            path = self.root / name
            with contextlib.suppress(OSError):
                if path.stat().st_size > 2 * TEXT_BYTES or os.fsencode(path) in written_by_job:
                    continue
                now = path.read_bytes()
                has_more_lines = now.startswith(original) and original[-1:] in (b"", b"\n", b"\r")
                is_log = has_more_lines and not self.listing.entries[name].is_code
                if now != original and not is_log:
                    yield name, hashlib.sha256(now).hexdigest()

    def _is_as_described(self, name: str) -> bool:
        with contextlib.suppress(OSError):
            return name in self.texts or self._described[name][0] == _state(self._path(name).stat())
        return False

    def _describe(self, entry: ProjectEntry) -> ProjectEntry:
        path, text = self._path(entry.name), self.texts.get(entry.name)
        if text is None:
            status = path.stat()
            state, entry = _state(status), replace(entry, mtime_s=int(status.st_mtime))
        else:
            state = (len(text), 0)
        if entry.name not in self._described or self._described[entry.name][0] != state:
            if text is None and state[0] <= TEXT_BYTES:
                text = path.read_bytes()
            if text and rules.holds_private_key(text):
                if entry.name.endswith(".py"):  # the job cannot run without it
                    entry = replace(entry, is_private=True)
                else:
                    self.withheld.add(entry.name)
            digest = digest_of(path) if text is None else hashlib.sha256(text).hexdigest()
            self._described[entry.name] = (state, replace(entry, size=state[0], digest=digest))
        return self._described[entry.name][1]


def _state(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_ctime_ns


def _depth(entry: ProjectEntry) -> int:
    return entry.path.count(b"/")
