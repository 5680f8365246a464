"""Shares Ray Data datasets out among the workers."""

from __future__ import annotations

import contextlib
import copy
import pickle
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from trainwire._agent.protocol.events import NextBatches
from trainwire._agent.worker.ray_link import load_shard
from trainwire._agent.worker.streamed_shard import StreamedShard
from trainwire._run.config import check_type, refuse_if
from trainwire._supervisor.pickling import pack

NO_CPU_LEFT = (
    "warning: no CPU is left for Ray Data, so only a dataset that is already materialised can be read; "
    "lower resources_per_worker['CPU'] or num_workers"
)
_ENOUGH_BYTES = 4 << 20
_ENOUGH_S = 0.05
_PROTOCOL = 4  # under a later one, Ray's read-only arrays would arrive read-only


class DataConfig:
    """Which datasets are split among the workers; each worker reads the others whole."""

    def __init__(
        self,
        datasets_to_split: Literal["all"] | list[str] = "all",
        execution_options: Any = None,
        enable_shard_locality: bool = True,
    ) -> None:
        if datasets_to_split != "all" and not isinstance(datasets_to_split, list):
            raise TypeError(
                f"DataConfig(datasets_to_split={datasets_to_split!r}): it must be 'all' or a list of names."
            )
        self._datasets_to_split = datasets_to_split
        self._execution_options = execution_options
        self._enable_shard_locality = enable_shard_locality

    def configure(
        self,
        datasets: Mapping[str, Any],
        world_size: int,
        worker_handles: None,
        worker_node_ids: list[str] | None,
        **kwargs: Any,
    ) -> list[dict[str, Any]]:
        """Each rank's iterators, by name. Override it to split in another way."""
        iterators = {}
        hints = worker_node_ids if self._enable_shard_locality else None
        for name, dataset in datasets.items():
            given = self._execution_options
            if options := given.get(name) if isinstance(given, Mapping) else given:
                dataset = dataset.copy(dataset)
                dataset.context.execution_options = copy.deepcopy(options)
            if self._datasets_to_split == "all" or name in self._datasets_to_split:
                iterators[name] = dataset.streaming_split(world_size, equal=True, locality_hints=hints)
            else:
                iterators[name] = [dataset.iterator()] * world_size
        return [{name: shards[rank] for name, shards in iterators.items()} for rank in range(world_size)]

    @staticmethod
    def default_ingest_options() -> Any:
        """Returns a copy of Ray Data's present execution options, to change and pass as `execution_options`."""
        import ray.data

        return copy.deepcopy(ray.data.DataContext.get_current().execution_options)


def check_datasets(datasets: Mapping[str, Any] | None, config: Any) -> None:
    """`config` may be Ray's."""
    check_type("datasets", datasets, Mapping)
    for name, dataset in (datasets or {}).items():
        if not callable(dataset) and not hasattr(dataset, "streaming_split"):
            raise TypeError(f"datasets[{name!r}] must be a ray.data.Dataset, not {type(dataset).__name__}.")
    if not hasattr(config, "configure"):
        check_type("dataset_config", config, DataConfig)
    reason = "a restart reads the dataset from its start."
    refuse_if(getattr(config, "dataset_checkpoint_configs", None), "DataConfig(dataset_checkpoint_configs)", reason)
    named = getattr(config, "_datasets_to_split", "all")
    if named != "all" and (unknown := sorted(set(named) - set(datasets or ()))):
        raise ValueError(f"DataConfig(datasets_to_split): `datasets` has no {unknown[0]!r}.")


class Shards:
    """One attempt's iterators. They live for as long as this does."""

    def __init__(self, datasets: Mapping[str, Any], config: DataConfig, node_ids: list[str], is_on_ray: bool) -> None:
        made = {name: dataset() if callable(dataset) else dataset for name, dataset in datasets.items()}
        size, hints = len(node_ids), node_ids if is_on_ray else None
        self._by_rank = config.configure(made, size, None, hints) if made else [{}] * size
        self.streams = {
            (rank, name): ShardStream(iterator)
            for rank, iterators in enumerate(() if is_on_ray else self._by_rank)
            for name, iterator in iterators.items()
        }

    def packed_for(self, rank: int) -> dict[str, bytes]:
        return {
            name: pack(StreamedShard(name) if self.streams else _Shard(iterator))
            for name, iterator in self._by_rank[rank].items()
        }

    def close(self) -> None:
        """A split's coordinator would otherwise go on reading, and hold CPUs, until the driver exits."""
        for iterator in self._by_rank[0].values():
            with contextlib.suppress(AttributeError):  # the name is private, and only a split has it
                import ray

                ray.kill(iterator._coord_actor)


class _Shard:
    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __reduce__(self) -> tuple[Any, ...]:
        import ray.data

        return load_shard, (ray.cloudpickle.dumps((self._iterator, ray.data.DataContext.get_current())),)


# Reads each rank's share of the datasets in the driver, for workers that are not on Ray.


class ShardStream:
    """One rank's share of one dataset. Its calls block."""

    def __init__(self, shard: Any) -> None:
        self._shard = shard
        self._lock = threading.Lock()
        self._pass = -1
        self._batches: Iterator[Any] = iter(())

    def read(self, question: NextBatches) -> list[bytes]:
        """Empty at the end of a pass."""
        with self._lock:
            if question.pass_number < self._pass:
                raise RuntimeError(f"Off Ray, a worker can run only one loop over {question.dataset!r} at a time.")
            try:
                return self._read(question)
            except Exception as error:  # a worker without Ray could not load it
                raise RuntimeError(f"Cannot read the dataset {question.dataset!r}: {error}") from None

    def _read(self, question: NextBatches) -> list[bytes]:
        if question.pass_number > self._pass:
            self._pass = question.pass_number
            self._batches = iter(())  # ends the earlier pass first
            self._batches = iter(getattr(self._shard, question.method)(**pickle.loads(question.options)))
        packed: list[bytes] = []
        size, deadline = 0, time.monotonic() + _ENOUGH_S
        for batch in self._batches:
            packed.append(pickle.dumps(_compact(batch), _PROTOCOL))
            size += len(packed[-1])
            if size >= _ENOUGH_BYTES or time.monotonic() >= deadline:
                break
        return packed


def _compact(batch: Any) -> Any:
    """A slice of an Arrow table would be pickled with all of the table."""
    arrow = sys.modules.get("pyarrow")
    return batch.take(list(range(len(batch)))) if arrow and isinstance(batch, arrow.Table) and len(batch) else batch
