"""What Lightning's Trainer knows beside its weights and optimizers: its counts, running metrics and callbacks."""

from __future__ import annotations

import contextlib
import csv
import os
import sys
from collections.abc import Iterator
from typing import Any

from trainwire.torch._progress.plain_values import ChangedAttributes, is_plain

_OF_CONNECTOR = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter", "_current_fx")
_OF_RESULT = ("value", "cumulated_batch_size", "_forward_cache", "has_reset", "_update_count", "_computed")
_OF_MODULE = ("training", "_current_fx_name", "_metric_attributes")


class FitLoopState:
    """Make it before a checkpoint of the script's is loaded."""

    def __init__(self, trainer: Any) -> None:
        self.outputs: dict[str, Any] = {}  # of the step whose update is under way
        self._trainer = trainer
        self._given = {name: _numbers(one.state_dict()) for name, one in self._stateful().items()}
        self._owners: dict[str, ChangedAttributes] = {}

    def begin_training(self) -> None:
        module = self._trainer.lightning_module
        metrics = {f"metric {name}": one for name, one in module.named_modules() if _is_a(one, "Metric")}
        self._owners = {
            name: ChangedAttributes(one, _OF_MODULE) for name, one in (metrics | {"module": module}).items()
        }
        for callback in self._trainer.callbacks:
            if not _is_a(callback, "ProgressBar") and not type(callback).__module__.startswith("trainwire."):
                self._owners[callback.state_key] = ChangedAttributes(callback)

    def state_dict(self) -> dict[str, Any]:
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        states = {name: one.state_dict() for name, one in self._stateful().items()}
        return {
            "progress": {name: _counts(progress) for name, progress in _progresses(trainer.fit_loop)},
            "stepped": epoch_loop._batches_that_stepped,
            "should_stop": trainer.should_stop,
            "outputs": self.outputs,
            "results": {key: _result_state(result) for key, result in epoch_loop._results.items()},
            "metrics": {name: getattr(trainer._logger_connector, name) for name in _OF_CONNECTOR},
            "callbacks": {name: state for name, state in states.items() if state},
            "given": self._given,
            "attributes": {name: owner.state_dict() for name, owner in self._owners.items()},
            "rows": [writer.metrics for writer in _csv_writers(trainer)],
        }

    def shared_state(self) -> None:
        return None

    def go_to_epoch(self, state: dict[str, Any]) -> None:
        """So that Lightning begins the state's epoch as any other."""
        self._load_progress(state)
        epochs = self._trainer.fit_loop.epoch_progress
        for counts in (epochs.total, epochs.current):
            counts.ready = counts.started = counts.processed

    def go_to_batch(self, state: dict[str, Any]) -> None:
        """So that Lightning fetches the batch whose update the state has."""
        self._load_progress(state)
        batches = self._trainer.fit_loop.epoch_loop.batch_progress
        for counts in (batches.total, batches.current):
            counts.ready = counts.started = counts.ready - 1

    def load_state_dict(self, state: dict[str, Any], shared: None) -> None:
        trainer = self._trainer
        is_last_batch = trainer.fit_loop.epoch_loop.batch_progress.is_last_batch
        self._load_progress(state)
        trainer.fit_loop.epoch_loop.batch_progress.is_last_batch |= is_last_batch
        trainer.should_stop, self.outputs = state.get("should_stop", False), state.get("outputs", {})
        for name, one in self._stateful().items():
            if saved := state["callbacks"].get(name):
                # What training has left alone stays the script's, such as a patience or a folder.
                then, now = state.get("given", {}).get(name, {}), self._given.get(name, {})
                own = {key: now[key] for key in now.keys() & then.keys() if _numbers(saved).get(key) == then[key]}
                one.load_state_dict(saved | own | ({"dirpath": one.dirpath} if "dirpath" in saved else {}))
        for name in self._owners.keys() & state.get("attributes", {}).keys():
            self._owners[name].load_state_dict(state["attributes"][name])
        results = trainer.fit_loop.epoch_loop._results
        results.clear()
        results.update({key: _rebuilt_result(trainer, one) for key, one in state.get("results", {}).items()})
        for name, metrics in state.get("metrics", {}).items():
            setattr(trainer._logger_connector, name, metrics)
        for writer, rows in zip(_csv_writers(trainer), state.get("rows", ()), strict=False):
            _continue_csv(writer, rows, state["stepped"])

    def trackers(self) -> dict[str, Any]:
        loggers = self._trainer.loggers if self._trainer.is_global_zero else []
        return {type(logger).__name__: logger.version for logger in loggers if isinstance(logger.version, int | str)}

    def _load_progress(self, state: dict[str, Any]) -> None:
        fit_loop = self._trainer.fit_loop
        for name, progress in _progresses(fit_loop):
            if name in state["progress"]:
                progress.load_state_dict(state["progress"][name])
        fit_loop.epoch_loop._batches_that_stepped = state["stepped"]
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            loop.on_iteration_done()  # it is no longer resuming from a checkpoint of the script's

    def _stateful(self) -> dict[str, Any]:
        datamodule = {"datamodule": self._trainer.datamodule} if self._trainer.datamodule else {}
        return {callback.state_key: callback for callback in self._trainer.callbacks} | datamodule


def continue_loggers(trainer: Any, versions: dict[str, Any]) -> None:
    """Before they start. One that the script has started, or has given a version, is left alone."""
    for logger in trainer.loggers if trainer.is_global_zero else []:
        if (version := versions.get(type(logger).__name__)) is None:
            continue
        if _is_a(logger, "WandbLogger") and logger._experiment is None and not logger._id:
            logger._id = logger._wandb_init["id"] = version
        elif _is_a(logger, "MLFlowLogger") and not logger._run_id:
            with contextlib.suppress(Exception):  # its store was on a host that is gone
                logger._run_id = logger._mlflow_client.get_run(version).info.run_id
        elif _is_a(logger, "TensorBoardLogger", "CSVLogger") and logger._experiment is None:
            if logger._version in (None, logger._get_next_version()):  # Lightning has chosen it already
                logger._version = version
            if _is_a(logger, "CSVLogger") and os.path.isfile(path := os.path.join(logger.log_dir, "metrics.csv")):
                os.replace(path, _set_aside(path))  # Lightning would delete it


def _continue_csv(writer: Any, unwritten: list[dict[str, Any]], step: int) -> None:
    rows: list[dict[str, Any]] = []
    first_unwritten = min((row["step"] for row in unwritten), default=step)
    if os.path.isfile(earlier := _set_aside(writer.metrics_file_path)):
        with open(earlier, newline="", encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if row.get("step") and int(row["step"]) <= first_unwritten]
    known = [{name: str(value) for name, value in row.items()} for row in unwritten]
    rows = [{name: value for name, value in row.items() if value} for row in rows]
    writer.metrics = [row for row in rows if row not in known and int(row["step"]) < step] + unwritten
    writer.save()
    with contextlib.suppress(FileNotFoundError):
        os.remove(earlier)


def _set_aside(path: str) -> str:
    return f"{path}.earlier"


def _csv_writers(trainer: Any) -> list[Any]:
    return [logger.experiment for logger in trainer.loggers if trainer.is_global_zero and _is_a(logger, "CSVLogger")]


def _is_a(value: object, *names: str) -> bool:
    """By name, since Lightning is published as two packages."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def _numbers(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if type(value) in (int, float)}


def _progresses(loop: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Under the names of `loop.state_dict()`, which would also ask the loaders for their states."""
    for name, value in vars(loop).items():
        if name.endswith("progress"):
            yield prefix + name, value
        elif name.endswith(("_loop", "_optimization")):
            yield from _progresses(value, f"{prefix}{name}.")


def _counts(progress: Any) -> dict[str, Any]:
    """As `progress.state_dict()`, in a tenth of the time."""
    return {name: value if isinstance(value, int) else _counts(value) for name, value in vars(progress).items()}


def _result_state(result: Any) -> dict[str, Any]:
    meta = {name: value for name, value in vars(result.meta).items() if name not in ("_sync", "reduce_fx")}
    sync = {name: getattr(result.meta.sync, name) for name in ("_should", "rank_zero_only")}
    values = {name: value for name in _OF_RESULT if is_plain(value := getattr(result, name, NotImplemented))}
    return {
        "meta": meta | {"reduce_fx": result.meta.reduce_fx.__name__},
        "sync": sync,
        "is_tensor": result.is_tensor,
        "values": values,
    }


def _rebuilt_result(trainer: Any, state: dict[str, Any]) -> Any:
    """As `self.log` has made it."""
    library = sys.modules[type(trainer.fit_loop.epoch_loop._results).__module__]
    meta = library._Metadata(**state["meta"])
    is_connected = trainer._accelerator_connector.is_distributed and state["sync"]["_should"]
    meta.sync = library._Sync(trainer.strategy.reduce, **state["sync"] | {"_should": is_connected})
    result = library._ResultMetric(meta, state["is_tensor"])
    if not state["is_tensor"]:
        result.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
    result.to(trainer.strategy.root_device)
    for name, value in state["values"].items():
        setattr(result, name, value)
    return result
