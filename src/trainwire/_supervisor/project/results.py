"""Brings home what a job wrote on its hosts. No file of the user's is overwritten, and none is fetched twice."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import shlex
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from msgspec.structs import replace

from trainwire._agent.protocol import requests
from trainwire._agent.protocol.project import MARKER_PREFIX, SKIPPED, ResultFile, digest_of
from trainwire._background import in_background
from trainwire._net.explain.words import count, listing, printable
from trainwire._run.storage.files import CHUNK_BYTES, name_of
from trainwire._run.view.words import size as size_words
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.project.listing import may_be_secret
from trainwire._supervisor.project.results_record import Arrival, ResultsRecord, quoted

_CALL_BYTES = 8 * CHUNK_BYTES
_DIGEST_BYTES = 4 << 30  # for one call, which must end within its limit on a slow disk too
_SAVE_EVERY_S = 2.0
_LEAST_COST = 16 << 10  # of a file, so that a call holds no more than a few hundred


@dataclass
class HostFile:
    host: int
    node: str
    file: ResultFile
    digest: str = ""

    @property
    def name(self) -> str:
        return os.fsdecode(self.file.path)

    @property
    def top(self) -> str:
        return self.name.partition(os.sep)[0]


@dataclass
class Pulled:
    record: ResultsRecord
    files: int = 0
    size: int = 0
    places: set[str] = field(default_factory=set)  # the names in the project's folder that got something
    left: list[HostFile] = field(default_factory=list)  # for their size
    beside: list[str] = field(default_factory=list)  # the new names of files whose own was taken
    changed: list[str] = field(default_factory=list)  # while they were fetched

    def lines(self) -> Iterator[str]:
        """The last says where the results are."""
        record, root = self.record, self.record.folder
        if self.changed:
            yield f"warning: {listing(self.changed)} changed on the way; `{record.pull_command}` fetches the rest"
        if renamed := {old: new for old, new in record.renamed().items() if new in self.places}:
            pairs = listing([f"{old} is {new}" for old, new in sorted(renamed.items())])
            yield f"so that your own files stay as they are, the job's {pairs} here"
        if self.beside:
            yield printable(
                f"where a name was taken by another version, the host's is beside it: {listing(self.beside)}"
            )
        parts = []
        if places := self.places | record.tops_written_in_place():
            names = [name + os.sep * (root / name).is_dir() for name in sorted(places)]
            where = root / min(places) if len(names) == 1 else f"{root}: {listing(names)}"
            fetched = f"{count(self.files, 'file')}, {size_words(self.size)}"
            amount = f" ({fetched} from other hosts)" if record.in_place_since_ns else f" ({fetched})"
            parts.append(f"the results{amount if self.files else ''} are in {where}")
        if self.left:
            sizes = sorted(_sizes_of_units(self.left).items(), key=lambda item: -item[1])
            units = listing([f"{name} ({size_words(size)})" for name, size in sizes])
            parts.append(
                f"left on the hosts for their size: {units}. `{record.pull_command}` fetches it all, and "
                f"`{record.pull_command} {shlex.quote(sizes[0][0])}` a part"
            )
        yield from map(printable, parts)


def results_on(agents: Agents, workspace: str, is_for_removal: bool = False) -> list[HostFile]:
    """In the order of the hosts. A host is trusted to run the job, and not to say where files go here."""
    asked = dict.fromkeys(range(len(agents.hosts)), requests.ListResults(workspace, is_for_removal))
    found = []
    for host, files in agents.call_all(asked, list[ResultFile]).items():
        for file in sorted(files, key=lambda file: file.path):
            name, target = os.fsdecode(file.path), os.fsdecode(file.target)
            is_safe = _stays_inside(name) and (
                not target or _stays_inside(os.path.normpath(Path(name).parent / target))
            )
            if is_safe or (is_for_removal and not target):
                found.append(HostFile(host, agents.hosts[host].node.id, file))
    return found


def not_yet_home(record: ResultsRecord, files: Iterable[HostFile]) -> list[HostFile]:
    def is_home(one: HostFile) -> bool:
        arrival = record.arrivals.get(one.node, {}).get(quoted(one.name))
        if not arrival or (arrival.size, arrival.mtime_ns) != (one.file.size, one.file.mtime_ns):
            return False
        path = record.folder / arrival.name
        is_alike = path.is_file() and path.stat().st_size == arrival.size
        return arrival.is_untouched(record.folder) or (is_alike and digest_of(path) == arrival.digest)

    return [one for one in files if not is_home(one)]


class Pull:
    """Its calls block, and raise OSError or CallError. What has arrived by then is kept."""

    def __init__(
        self, record: ResultsRecord, agents: Agents, show: Callable[[int, int], None], sent: Mapping[str, str]
    ) -> None:
        """`show` gets the bytes so far, and in all. `sent`: by digest, the project's own files."""
        self._record = record
        self._root = record.folder
        self._agents = agents
        self._show = show
        self._outcome = Pulled(record)
        self._ours = {one.name: one for by_name in record.arrivals.values() for one in by_name.values()}
        self._here = {**sent, **{one.digest: one.name for one in self._ours.values()}}  # names, by digest
        self._digests: dict[Path, str] = {}
        self._moved_in: set[str] = set()
        self._copied: set[str] = set()  # their drafts are whole
        self._saved_at = time.monotonic()
        self._done = self._total = 0

    def run(self, paths: Sequence[str], limit_bytes: float) -> Pulled:
        """Without `paths`, all. Raises ValueError for one that the job has not written."""
        files = results_on(self._agents, self._record.workspace)
        for path in paths:
            if not any(PurePath(one.name).is_relative_to(path) for one in files):
                known = listing(sorted({one.top for one in files})) or "nothing"
                raise ValueError(printable(f"the job has written no {path}. It has written {known}."))
        self._note_gone(files)
        tops = {one.top for one in files}
        files = [one for one in files if not paths or any(map(PurePath(one.name).is_relative_to, paths))]
        # A second `.env` under another name would be neither ignored by git nor sent privately.
        files = [one for one in files if not (may_be_secret(one.name) and self._is_users(one.name))]
        wanted = self._choose(files, limit_bytes)
        if self._choose_places(wanted, tops):
            wanted = self._choose(files, limit_bytes)
        try:
            self._record.save_arrivals()
            self._bring(self._destinations(wanted))
        finally:
            self._record.save_arrivals()
        return self._outcome

    def _choose(self, files: list[HostFile], limit_bytes: float) -> list[HostFile]:
        wanted, self._outcome.left = _within(not_yet_home(self._record, files), limit_bytes)
        self._add_digests([one for one in wanted if not one.digest])
        return [one for one in wanted if one.digest]

    def _is_users(self, name: str) -> bool:
        return os.path.lexists(self._root / name) and name not in self._ours

    def _note_gone(self, files: list[HostFile]) -> None:
        """What the job has deleted since stays here, and must not be sent back to it."""
        listed = {(one.node, quoted(one.name)) for one in files}
        for node in {one.node for one in files} & self._record.arrivals.keys():
            arrivals = self._record.arrivals[node]
            arrivals |= {path: replace(one, is_gone=(node, path) not in listed) for path, one in arrivals.items()}
        self._ours = {one.name: one for by_name in self._record.arrivals.values() for one in by_name.values()}

    def _add_digests(self, files: list[HostFile]) -> None:
        def ask(host: int) -> None:
            own = [one for one in files if one.host == host and not one.file.target]
            for batch in _batches(own, lambda one: max(one.file.size, CHUNK_BYTES), _DIGEST_BYTES):
                request = requests.DigestResults(self._record.workspace, [(b.file.path, b.file.size) for b in batch])
                for one, digest in zip(batch, self._agents.call(host, request, list[str]), strict=True):
                    one.digest = digest if re.fullmatch(r"[0-9a-f]{64}", digest) else ""

        for asking in [in_background(ask, host) for host in {one.host for one in files}]:
            asking.result()
        for one in files:
            if one.file.target:
                one.digest = _link_digest(os.fsdecode(one.file.target))

    def _choose_places(self, files: list[HostFile], tops: Collection[str]) -> bool:
        """A folder that would mix the job's files with other versions of the user's goes beside it as a whole.

        Returns whether that has happened to one of which a part had come already.
        """
        record, label = self._record, re.sub(r"[^\w.-]+", "-", Path(self._record.name).name)
        by_top, has_moved = defaultdict(list), False
        for one in files:
            by_top[one.top].append(one)
        for top, inside in by_top.items():
            place = record.places.get(quoted(top))
            not_ours = (one for one in inside if not (one.name in self._ours or record.is_written_in_place(one.name)))
            has_room = all(self._has_room(one.name, one) for one in not_ours)
            if has_room or place not in (None, quoted(top)):
                record.places.setdefault(quoted(top), quoted(top))
                continue
            others = (name for name in _variants(top, label, inside[0].name == top) if name not in tops)
            record.places[quoted(top)] = quoted(next(name for name in others if not os.path.lexists(self._root / name)))
            for arrivals in record.arrivals.values():
                for path in [path for path in arrivals if PurePath(name_of(path)).parts[0] == top]:
                    del arrivals[path]
                    has_moved = True
        return has_moved

    def _destinations(self, files: list[HostFile]) -> list[tuple[HostFile, str]]:
        record = self._record
        taken: dict[str, str] = {}  # digests, by name
        destinations = []
        for one in files:
            usual = record.place_of(one.top) + one.name.removeprefix(one.top)
            earlier = record.arrivals.get(one.node, {}).get(quoted(one.name))
            host = re.sub(r"[^\w.-]+", "-", self._agents.names[one.host])
            names = itertools.chain([earlier.name] if earlier else [], [usual], _variants(usual, host, True))
            name = next(n for n in names if taken.get(n, one.digest) == one.digest and self._has_room(n, one, True))
            taken[name] = one.digest
            if name != usual:
                self._outcome.beside.append(name)
            destinations.append((one, name))
        return destinations

    def _has_room(self, name: str, one: HostFile, is_last_choice: bool = False) -> bool:
        """Whether nothing is there, or the same, or else an older version that we brought and nobody has changed."""
        path = self._root / name
        if not os.path.lexists(path):
            return is_last_choice or all(not os.path.lexists(up) or up.is_dir() for up in path.parents)
        if self._holds(path, one):
            return True
        if not ((ours := self._ours.get(name)) and ours.is_untouched(self._root)):
            return False
        # What stands for another host's file too is replaced only by the host of rank 0, which may have moved there.
        others = (by_name for node, by_name in self._record.arrivals.items() if node != one.node)
        is_shared = any((other := by_name.get(quoted(one.name))) and other.name == name for by_name in others)
        return not is_shared or one.node == self._record.hosts[0].node

    def _holds(self, path: Path, one: HostFile) -> bool:
        if one.file.target:
            return path.is_symlink() and _link_digest(os.readlink(path)) == one.digest
        if not path.is_file() or path.stat().st_size != one.file.size:
            return False
        if path not in self._digests:
            self._digests[path] = digest_of(path)
        return self._digests[path] == one.digest

    def _bring(self, destinations: list[tuple[HostFile, str]]) -> None:
        """Copies come first, since a fetch may replace their source. Links come last, so nothing goes through one."""
        first: dict[str, tuple[HostFile, str]] = {}
        for one, name in destinations:
            if not (one.file.target or self._holds(self._root / name, one) or self._copy_to_draft(one, name)):
                first.setdefault(one.digest, (one, name))
        self._total = sum(one.file.size for one, _ in first.values())
        for host, group in itertools.groupby(first.values(), lambda pair: pair[0].host):
            self._fetch(host, list(group))
        for one, name in sorted(destinations, key=lambda pair: bool(pair[0].file.target)):
            path, draft = self._root / name, self._draft(one, name)
            if not self._holds(path, one):
                if one.file.target:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    draft.unlink(missing_ok=True)
                    draft.symlink_to(os.fsdecode(one.file.target))
                elif not (name in self._copied or self._copy_to_draft(one, name)):
                    self._outcome.changed.append(one.name)
                    continue
                self._move_in(one, name)
            self._note_arrival(one, name)
        names = {name: one.file.size for one, name in destinations if one.name not in self._outcome.changed}
        self._outcome.files, self._outcome.size = len(names), sum(names.values())
        self._outcome.places = {name.partition(os.sep)[0] for name in names}

    def _copy_to_draft(self, one: HostFile, name: str) -> bool:
        """Returns whether the same content is here already."""
        source, draft = self._here.get(one.digest), self._draft(one, name)
        if not (source and self._holds(self._root / source, one)):
            return False
        draft.parent.mkdir(parents=True, exist_ok=True)
        _open_privately(draft).close()
        shutil.copyfile(self._root / source, draft)
        self._copied.add(name)
        return True

    def _fetch(self, host: int, wanted: list[tuple[HostFile, str]]) -> None:
        def ranges() -> Iterator[tuple[HostFile, str, int, int]]:
            for one, name in wanted:
                draft, size = self._draft(one, name), one.file.size
                start = min(draft.stat().st_size if draft.exists() else 0, size)  # where a break has left it
                self._done += start
                for offset in range(start, size, _CALL_BYTES) or [size]:
                    yield one, name, offset, min(_CALL_BYTES, size - offset)

        for batch in _batches(ranges(), lambda part: max(part[3], _LEAST_COST), _CALL_BYTES):
            request = requests.ReadResults(self._record.workspace, [(p[0].file.path, *p[2:]) for p in batch])
            replies = self._agents.call(host, request, list[bytes])
            for (one, name, offset, size), data in zip(batch, replies, strict=True):
                draft = self._draft(one, name)
                draft.parent.mkdir(parents=True, exist_ok=True)
                with _open_privately(draft) as file:
                    file.write(data[:size])
                self._done += size
                if offset + size == one.file.size and digest_of(draft) == one.digest:
                    self._move_in(one, name)
                    self._note_arrival(one, name)
                elif offset + size == one.file.size:
                    draft.unlink()
            self._show(self._done, self._total)
            if time.monotonic() - self._saved_at >= _SAVE_EVERY_S:  # the process may be killed
                self._record.save_arrivals()
                self._saved_at = time.monotonic()

    def _draft(self, one: HostFile, name: str) -> Path:
        key = hashlib.sha256(os.fsencode(f"{one.digest} {name}")).hexdigest()[:32]
        return (self._root / name).with_name(f"{MARKER_PREFIX}{key}.part")

    def _move_in(self, one: HostFile, name: str) -> None:
        draft, path = self._draft(one, name), self._root / name
        if not one.file.target:
            with draft.open("rb") as file:
                os.fsync(file.fileno())  # `clean` goes by the record of its arrival
            with contextlib.suppress(OSError):  # a mounted bucket has neither
                draft.chmod(one.file.mode & 0o777 | 0o400)
                os.utime(draft, ns=(one.file.mtime_ns, one.file.mtime_ns))
        if not self._has_room(name, one, True):
            raise OSError(f"{path} has appeared meanwhile, and stays as it is")
        draft.replace(path)
        self._digests[path], self._here[one.digest] = one.digest, name
        self._moved_in.add(name)

    def _note_arrival(self, one: HostFile, name: str) -> None:
        """A file of the user's that merely is the same does not become ours to replace."""
        status, earlier = (self._root / name).lstat(), self._ours.get(name)
        state = (status.st_size, status.st_mtime_ns)
        is_ours = name in self._moved_in or (earlier is not None and earlier.state_here == state)
        arrival = Arrival(quoted(name), one.file.size, one.file.mtime_ns, one.digest, state if is_ours else None)
        self._record.arrivals.setdefault(one.node, {})[quoted(one.name)] = self._ours[name] = arrival


def _stays_inside(name: str) -> bool:
    parts = PurePath(name).parts
    return bool(parts) and not os.path.isabs(name) and not {os.pardir, *SKIPPED} & {*parts, *map(str.lower, parts)}


def _link_digest(target: str) -> str:
    return "link-" + hashlib.sha256(os.fsencode(target)).hexdigest()


def _open_privately(path: Path) -> Any:
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))


def _variants(name: str, label: str, is_file: bool) -> Iterator[str]:
    """As in out-LABEL and model-LABEL.pt, and then with numbers."""
    stem, suffix = os.path.splitext(name) if is_file else (name, "")
    yield f"{stem}-{label}{suffix}"
    yield from (f"{stem}-{label}-{number}{suffix}" for number in itertools.count(2))


def _unit(name: str) -> str:
    """What is left on the hosts as a whole, such as out/checkpoint-500. Half of that would pass for all of it."""
    parts = PurePath(name).parts
    return os.path.join(*parts[: 2 if len(parts) > 2 else 1])


def _sizes_of_units(files: Iterable[HostFile]) -> dict[str, int]:
    sizes: dict[str, int] = defaultdict(int)
    for name, size in {(one.name, one.file.size) for one in files}:
        sizes[_unit(name)] += size
    return sizes


def _within(files: list[HostFile], limit_bytes: float) -> tuple[list[HostFile], list[HostFile]]:
    """Those that fit, the smallest first, and the rest."""
    sizes = sorted(_sizes_of_units(files).items(), key=lambda item: item[1])
    totals = itertools.accumulate(size for _, size in sizes)
    fitting = {unit for (unit, _), total in zip(sizes, totals, strict=True) if total <= limit_bytes > 0}
    return [one for one in files if _unit(one.name) in fitting], [
        one for one in files if _unit(one.name) not in fitting
    ]


def _batches(items: Iterable[Any], cost: Callable[[Any], int], most: int) -> Iterator[list[Any]]:
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + cost(item)) >= most:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
