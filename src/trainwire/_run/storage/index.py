"""The list of a run's checkpoints. A checkpoint exists from the moment that it is listed there.

While a run adds to a long list, the older entries lie in pages, so that each checkpoint rewrites only a short file.
A page never changes: a new one takes its place, and counts once the index names it.
"""

from __future__ import annotations

import math
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from trainwire._run.config import CheckpointConfig
from trainwire._run.storage.checkpoint import ReportedCheckpointStatus
from trainwire._run.storage.files import Manifest
from trainwire._run.storage.metrics import from_json_safe, numbers_in, to_json_safe

INDEX_FILE = "checkpoints.json"
FORMAT = 1
PAGED_FORMAT = 2
LOGGED = ("checkpoint", "checkpoint_removed", "checkpoint_validated")  # the events that `index_from_log` needs
ANY_TRAINER = "trainer-"  # begins the series of a trainer that resumes with no code
_PAGE_ENTRIES = 50
_PageName = Annotated[str, msgspec.Meta(pattern=r"^\.checkpoints-[0-9a-f]+\.json$")]


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    metrics: dict[str, Any]
    files: Manifest = {}
    staged: str = ""  # where the files lie instead, if a crash came before their move to `name`
    folder: str = ""  # in remote storage, which cannot rename, where the files of a name that was reused lie
    validation: str = ""  # the task that it waits for, as JSON
    status: ReportedCheckpointStatus = ReportedCheckpointStatus.COMMITTED
    ranks: tuple[int, ...] = ()  # that gave files
    workers: int = 0  # how many there were

    @property
    def series(self) -> str:
        """Empty for one that the script reported. `Progress` and a trainer keep two each, which take turns."""
        return self.name[:-2] if re.fullmatch(r"(progress\d*|trainer-[0-9a-f]{8})-[ab]", self.name) else ""

    def __post_init__(self) -> None:
        if not self.name or any(
            p.startswith("/") or ".." in p.split("/") for p in (self.name, self.staged, self.folder)
        ):
            raise ValueError("a checkpoint lies outside the run directory")

    @property
    def location(self) -> str:
        """Its folder, relative to the run directory."""
        return self.folder or self.name


class IndexPage(msgspec.Struct, frozen=True):
    name: str
    entries: list[Entry]


class Index(msgspec.Struct):
    numbered: int = 0
    checkpoints: list[Entry] = []  # all of them, oldest first
    pages: list[IndexPage] = []  # that hold the first of them
    is_damaged: bool = False  # some may be missing

    @property
    def latest(self) -> list[Entry]:
        """Those in no page."""
        return self.checkpoints[sum(len(page.entries) for page in self.pages) :]


class _IndexFile(msgspec.Struct, omit_defaults=True):
    """The index or a page, as it is stored."""

    format: int
    numbered: int
    checkpoints: list[Entry]
    pages: list[_PageName] = []


class NewerFormatError(ValueError):
    pass


def load_index(read: Callable[[str], bytes | None]) -> Index | None:
    """None if there is none. `read` gives a file of the run's, which may be live."""
    while (data := read(INDEX_FILE)) is not None:
        if not (stored := _decode(data)):
            return Index(is_damaged=True)
        files = {name: _decode(read(name) or b"") for name in stored.pages}
        pages = [IndexPage(name, file.checkpoints) for name, file in files.items() if file]
        is_damaged = len(pages) < len(files)
        if not is_damaged or read(INDEX_FILE) == data:  # or else the run has replaced a page meanwhile
            entries = [entry for page in pages for entry in page.entries]
            return Index(stored.numbered, entries + stored.checkpoints, pages, is_damaged)
    return None


def save_index(index: Index, before: Index, write: Callable[[str, bytes], None]) -> list[str]:
    """Returns the files that are of no more use."""
    old, names = {page.name for page in before.pages}, [page.name for page in index.pages]
    for page in index.pages:
        if page.name not in old:
            write(page.name, _encode(_IndexFile(PAGED_FORMAT, index.numbered, page.entries)))
    write(INDEX_FILE, _encode(_IndexFile(PAGED_FORMAT if names else FORMAT, index.numbered, index.latest, names)))
    return list(old.difference(names))


def pages_for(entries: list[Entry], earlier: Iterable[IndexPage]) -> list[IndexPage]:
    """Keeps each earlier page whose entries have not changed. It adds one at most, so that no save takes long."""
    if len(entries) <= _PAGE_ENTRIES:
        return []
    pages, paged = [], 0
    for page in earlier:
        if (now := entries[paged : paged + len(page.entries)]) != page.entries:
            names = {entry.name for entry in page.entries}
            page = _new_page(now[: sum(entry.name in names for entry in now)])
        if page.entries:
            pages.append(page)
            paged += len(page.entries)
    if len(entries) - paged > _PAGE_ENTRIES:
        pages.append(_new_page(entries[paged : paged + _PAGE_ENTRIES]))
    return pages


def _new_page(entries: list[Entry]) -> IndexPage:
    return IndexPage(f".checkpoints-{secrets.token_hex(8)}.json", entries)


def _encode(file: _IndexFile) -> bytes:
    data = msgspec.json.encode(file)
    if b"null" in data:  # which is how msgspec writes NaN
        entries = [replace(entry, metrics=to_json_safe(entry.metrics)) for entry in file.checkpoints]
        data = msgspec.json.encode(replace(file, checkpoints=entries))
    return data + b"\n"


def _decode(data: bytes) -> _IndexFile | None:
    """None if it is damaged."""
    try:
        document = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
        if isinstance(version := document.get("format"), int) and version > PAGED_FORMAT:
            raise NewerFormatError(f"{INDEX_FILE} has format {version}, and this trainwire reads up to {PAGED_FORMAT}")
        file = msgspec.convert(document, _IndexFile)
    except (msgspec.DecodeError, UnicodeError):
        return None
    file.checkpoints = [replace(entry, metrics=from_json_safe(entry.metrics)) for entry in file.checkpoints]
    return file


def index_from_log(events: Iterable[dict[str, Any]]) -> Index:
    """Has no checksums."""
    entries: dict[str, Entry] = {}
    numbered = 0
    for event in events:
        if event["event"] in ("checkpoint", "checkpoint_removed"):
            entries.pop(event["name"], None)
        if event["event"] == "checkpoint":
            entries[event["name"]] = Entry(event["name"], event["metrics"])
            numbered += 1
        if event["event"] == "checkpoint_validated" and (entry := entries.get(event["name"])):
            status = ReportedCheckpointStatus(event["status"])
            entries[entry.name] = Entry(entry.name, entry.metrics | event["metrics"], status=status)
    return Index(numbered, list(entries.values()))


def by_score(entries: Sequence[Entry], config: CheckpointConfig) -> list[Entry]:
    """Worst first. Of equals, and of those without a score, the newer counts as better."""
    metric, order = config.checkpoint_score_attribute, config.checkpoint_score_order
    return sorted(entries, key=lambda entry: score_of(entry.metrics, metric, order))


def score_of(metrics: dict[str, Any], metric: str | None, order: str) -> float:
    """Higher is better."""
    score = numbers_in(metrics).get(metric or "", math.nan)
    if math.isnan(score):
        return -math.inf
    return float(score) if order == "max" else -float(score)


def to_keep(entries: Sequence[Entry], config: CheckpointConfig) -> list[Entry]:
    """In their order. The latest always stays, because a restart needs it, and so do those yet to be validated."""
    if config.num_to_keep is None:
        return list(entries)
    score, reported = config.checkpoint_score_attribute, [entry for entry in entries if not entry.series]
    is_unscored = score and not any(score in numbers_in(entry.metrics) for entry in reported)
    if is_unscored:  # a misspelt name must not cost the best one
        return list(entries)
    names = {entry.name for entry in (*by_score(reported, config)[-config.num_to_keep :], *reported[-1:])}
    failed = (ReportedCheckpointStatus.VALIDATION_FAILED, ReportedCheckpointStatus.VALIDATION_TIMEOUT)
    if score:  # one that could not be scored may be the best
        names |= {entry.name for entry in reported if entry.status in failed and score not in numbers_in(entry.metrics)}
    return [entry for entry in entries if entry.name in names or entry.validation or entry.series]
