"""A trainer's arguments in its run directory, for `restore`. Ours are JSON; only the user's own code is pickled."""

from __future__ import annotations

import dataclasses
import json
import pickle
from collections.abc import Mapping
from typing import Any

from trainwire._config import CheckpointConfig, FailureConfig, NetworkConfig, RunConfig, ScalingConfig, own_config
from trainwire._storage.metrics import to_plain
from trainwire._storage.result import holds_run
from trainwire._storage.run_directory import FUNCTION_FILE, TRAINER_FILE
from trainwire._storage.stores import CheckpointStore
from trainwire._worker.script import WithConfig

FORMAT = 1
MAX_FUNCTION_BYTES = 16 << 20
# Not the storage, which may move, nor callbacks and the runtime_env, which may hold secrets.
_RUN_CONFIGS = {"failure_config": FailureConfig, "checkpoint_config": CheckpointConfig, "network": NetworkConfig}


def files_for(arguments: Mapping[str, Any], datasets: list[str], function: bytes) -> dict[str, bytes]:
    config: RunConfig = arguments["run_config"]
    parts = {name: _plain(getattr(config, name)) for name in (*_RUN_CONFIGS, "engine", "hosts")}
    stored = {name: parts if value is config else _plain(value) for name, value in arguments.items()}
    document = {"format": FORMAT, "arguments": stored, "datasets": datasets}
    is_small = len(function) <= MAX_FUNCTION_BYTES
    return {FUNCTION_FILE: function if is_small else b"", TRAINER_FILE: json.dumps(document, indent=1).encode()}


def arguments_from(store: CheckpointStore, given: Mapping[str, Any], classes: Mapping[str, type]) -> dict[str, Any]:
    if not holds_run(store):
        raise ValueError(f"restore(path): {store.place} is not a trainwire run directory.")
    stored, datasets = _read(store, {"scaling_config": ScalingConfig, **classes})
    arguments = stored | {name: value for name, value in given.items() if value is not None}
    if missing := sorted(set(datasets) - set(arguments.get("datasets", ()))):
        raise ValueError(f"restore(datasets): datasets are not stored, so pass {missing[0]!r} again.")
    if "train_loop_per_worker" not in arguments:
        function, config = _load_function(store)
        arguments = {"train_loop_per_worker": function, "train_loop_config": config} | arguments
    elif "train_loop_config" not in arguments and store.read(FUNCTION_FILE):
        arguments["train_loop_config"] = _load_function(store)[1]
    storage, _, name = store.place.path.rpartition("/")
    config = own_config("restore(run_config)", arguments.get("run_config"), RunConfig)
    where = {"name": name, "storage_path": storage or "/", "storage_filesystem": store.place.filesystem}
    return arguments | {"run_config": dataclasses.replace(config, **where)}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return to_plain(value)


def _read(store: CheckpointStore, classes: Mapping[str, type]) -> tuple[dict[str, Any], list[str]]:
    def build(fields: Mapping[str, Any], kinds: Mapping[str, type]) -> dict[str, Any]:
        return {name: kinds[name](**v) if name in kinds and v is not None else v for name, v in fields.items()}

    if (data := store.read(TRAINER_FILE)) is None:
        return {}, []
    try:
        document = json.loads(data)
        if document["format"] != FORMAT:
            raise ValueError(f"it has format {document['format']!r}, and this trainwire reads {FORMAT}")
        arguments = build(document["arguments"], classes)
        arguments["run_config"] = RunConfig(**build(arguments["run_config"], _RUN_CONFIGS))
        return arguments, list(document["datasets"])
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(
            f"restore(path): cannot read {store.place / TRAINER_FILE}: {error}. "
            "A new trainer with the same name and storage_path resumes without it."
        ) from None


def _load_function(store: CheckpointStore) -> tuple[Any, Any]:
    try:
        if not (data := store.read(FUNCTION_FILE)):
            raise FileNotFoundError(f"none was stored, or it was larger than {MAX_FUNCTION_BYTES >> 20} MiB")
        call = pickle.loads(data)
    except Exception as error:
        raise ValueError(
            f"restore(path): the stored training function cannot be loaded ({error}). "
            "Pass train_loop_per_worker and train_loop_config."
        ) from None
    return (call.function, call.config) if isinstance(call, WithConfig) else (call, None)
