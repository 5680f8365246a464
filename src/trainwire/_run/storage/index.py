"""The list of a run's checkpoints. A checkpoint exists from the moment that it is listed there."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from trainwire._run.config import CheckpointConfig
from trainwire._run.storage.checkpoint import ReportedCheckpointStatus
from trainwire._run.storage.files import Manifest
from trainwire._run.storage.metrics import from_json_safe, numbers_in, to_json_safe

INDEX_FILE = "checkpoints.json"
FORMAT = 1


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
        """Empty for one that the script reported. `Progress` keeps two of its own, which take turns."""
        return self.name[:-2] if re.fullmatch(r"progress\d*-[ab]", self.name) else ""

    def __post_init__(self) -> None:
        if not self.name or any(
            p.startswith("/") or ".." in p.split("/") for p in (self.name, self.staged, self.folder)
        ):
            raise ValueError("a checkpoint lies outside the run directory")

    @property
    def location(self) -> str:
        """Its folder, relative to the run directory."""
        return self.folder or self.name


class Index(msgspec.Struct):
    format: int = FORMAT
    numbered: int = 0
    checkpoints: list[Entry] = []  # oldest first


class NewerFormatError(ValueError):
    pass


def encode_index(index: Index) -> bytes:
    entries = [msgspec.structs.replace(entry, metrics=to_json_safe(entry.metrics)) for entry in index.checkpoints]
    return msgspec.json.encode(Index(FORMAT, index.numbered, entries)) + b"\n"


def decode_index(data: bytes) -> Index | None:
    """None if it is damaged."""
    try:
        document = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
        if isinstance(version := document["format"], int) and version > FORMAT:
            raise NewerFormatError(f"{INDEX_FILE} has format {version}, and this trainwire reads {FORMAT}")
        entries = msgspec.convert(document["checkpoints"], list[Entry])
        entries = [msgspec.structs.replace(entry, metrics=from_json_safe(entry.metrics)) for entry in entries]
        return Index(FORMAT, msgspec.convert(document["numbered"], int), entries)
    except (msgspec.DecodeError, UnicodeError, KeyError):
        return None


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
    return Index(FORMAT, numbered, list(entries.values()))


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
    score, reported = config.checkpoint_score_attribute, [entry for entry in entries if not entry.series]
    is_unscored = score and not any(score in numbers_in(entry.metrics) for entry in reported)
    if config.num_to_keep is None or is_unscored:  # a misspelt name must not cost the best one
        return list(entries)
    names = {entry.name for entry in (*by_score(reported, config)[-config.num_to_keep :], *reported[-1:])}
    failed = (ReportedCheckpointStatus.VALIDATION_FAILED, ReportedCheckpointStatus.VALIDATION_TIMEOUT)
    if score:  # one that could not be scored may be the best
        names |= {entry.name for entry in reported if entry.status in failed and score not in numbers_in(entry.metrics)}
    return [entry for entry in entries if entry.name in names or entry.validation or entry.series]
