"""The public outcome of a run."""

from __future__ import annotations

import functools
import math
import os
import tempfile
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainwire._errors import TrainingFailedError
from trainwire._run.config import CheckpointConfig, check_choice
from trainwire._run.storage import remote
from trainwire._run.storage.checkpoint import Checkpoint, checkpoint_at
from trainwire._run.storage.checkpoints import read_index
from trainwire._run.storage.event_log import read_events
from trainwire._run.storage.index import INDEX_FILE, Entry, by_score
from trainwire._run.storage.metrics import flatten
from trainwire._run.storage.paths import Place, local_filesystem, locate
from trainwire._run.storage.run_directory import LOG_FILE
from trainwire._run.storage.stores import CheckpointStore, LocalStore, RemoteStore

_HINT = "Give STORAGE_PATH/NAME, the folder that holds the checkpoints."


@dataclass(kw_only=True)
class Result:
    """The outcome of a run, which `fit()` returns.

    Attributes:
        metrics: Rank 0's metrics at the latest checkpoint or, in a run without one, the last that it reported.
        checkpoint: The latest checkpoint.
        path: The run directory.
        error: Why the run failed, in a result that `from_path` opened. `fit()` raises it instead.
        best_checkpoints: The kept checkpoints with their metrics, the best or newest last.
        return_value: What the training function returned on rank 0.
    """

    metrics: dict[str, Any] | None
    checkpoint: Checkpoint | None
    path: str
    error: TrainingFailedError | None = None
    best_checkpoints: list[tuple[Checkpoint, dict[str, Any]]] = field(default_factory=list, repr=False)
    return_value: Any = None
    _filesystem: Any = field(default=None, init=False, repr=False)

    @property
    def filesystem(self) -> Any:
        """The pyarrow file system that `path` is in."""
        return self._filesystem or local_filesystem()

    @functools.cached_property
    def metrics_dataframe(self) -> Any:
        """A pandas row for each of rank 0's reports, read from the log when first asked for."""
        import pandas

        events = _events(Place(self.path, self._filesystem), ["report"])
        reports = (event["metrics"] for event in events if _is_first_rank(event))
        return pandas.DataFrame(dict(flatten(metrics)) for metrics in reports)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> Result:
        """Opens any run, finished or not, and changes nothing. `error` is set if it ended in failure."""
        store = open_store(path, storage_filesystem)
        if not holds_run(store):
            raise RuntimeError(f"{store.place} is not a trainwire run directory: it has no {LOG_FILE}. {_HINT}")
        last_metrics, error = None, None
        for event in _events(store.place, ["report", "run_started", "run_ended"]):
            if _is_first_rank(event):
                last_metrics = event["metrics"]
            elif event["event"] in ("run_started", "run_ended"):
                has_failed = event.get("status", "finished") != "finished"
                error = TrainingFailedError(event.get("error") or "The run was interrupted.") if has_failed else None
        entries = list(read_index(store, functools.partial(_events, store.place), warnings.warn).checkpoints)
        while entries and (damage := store.find_damage_quickly(entries[-1])):
            warnings.warn(f"{store.place_of(entries.pop())} is damaged and left out: {damage}.", stacklevel=2)
        return result_of(store, entries, CheckpointConfig(), last_metrics, error=error)

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint | None:
        """Returns the kept checkpoint with the lowest (`mode="min"`) or highest (`"max"`) value of `metric`."""
        check_choice("get_best_checkpoint(mode={!r})", mode, ("min", "max"))
        if not self.best_checkpoints:
            raise RuntimeError("The run reported no checkpoint.")
        flat = ((checkpoint, dict(flatten(metrics))) for checkpoint, metrics in self.best_checkpoints)
        scored = [(checkpoint, metrics[metric]) for checkpoint, metrics in flat if metrics.get(metric) is not None]
        if not scored:
            known = sorted({name for _, metrics in self.best_checkpoints for name, _ in flatten(metrics)})
            raise RuntimeError(f"No checkpoint has the metric {metric!r}. They have: {', '.join(known)}.")
        comparable = [pair for pair in scored if not (isinstance(pair[1], float) and math.isnan(pair[1]))]
        return (min if mode == "min" else max)(comparable, key=lambda pair: pair[1])[0] if comparable else None


def result_of(
    store: CheckpointStore,
    entries: Sequence[Entry],
    keep: CheckpointConfig,
    last_metrics: dict[str, Any] | None,
    **more: Any,
) -> Result:
    reported = [entry for entry in entries if not entry.series]
    entries = reported or entries  # those of `Progress` count only where the script has none
    best = by_score(entries, keep)[-(keep.num_to_keep or len(entries)) :]
    result = Result(
        metrics=entries[-1].metrics if reported or (entries and not last_metrics) else last_metrics,
        checkpoint=checkpoint_at(store.place_of(entries[-1])) if entries else None,
        path=store.place.path,
        best_checkpoints=[(checkpoint_at(store.place_of(entry)), entry.metrics) for entry in best],
        **more,
    )
    result._filesystem = store.place.filesystem
    return result


def open_store(path: str | os.PathLike[str], filesystem: Any) -> CheckpointStore:
    """For reading only."""
    place = locate(path, filesystem, "path")
    return RemoteStore(place, Path(os.devnull)) if place.filesystem else LocalStore(Path(place.path))


def holds_run(store: CheckpointStore) -> bool:
    return store.has(LOG_FILE) or store.has(INDEX_FILE)


def _events(place: Place, kinds: Collection[str]) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder if place.filesystem else place.path, LOG_FILE)
        if place.filesystem and remote.exists(place / LOG_FILE):
            remote.download_file(place / LOG_FILE, log)
        if log.exists() and log.stat().st_size:
            yield from read_events(log, kinds)


def _is_first_rank(event: dict[str, Any]) -> bool:
    return event["event"] == "report" and event.get("rank") == 0
