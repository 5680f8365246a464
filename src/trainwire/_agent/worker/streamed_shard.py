"""A worker's share of a dataset where the workers are not on Ray. The driver reads it, and sends the batches."""

from __future__ import annotations

import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from trainwire._agent.protocol.events import NextBatches
from trainwire._agent.worker.session import current_session
from trainwire._background import in_background

_ROWS_IN_FRAME = 16_384
_COLLATED_FORMATS = {"ArrowBatchCollateFn": "pyarrow", "PandasBatchCollateFn": "pandas"}  # by Ray's base class
_passes = itertools.count()


class Batches(Iterable[Any]):
    """Each loop over it is another pass over the data."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()


class StreamedShard:
    """It has the methods of Ray's `DataIterator` that training functions use. The worker needs no Ray."""

    def __init__(self, dataset: str) -> None:
        self._dataset = dataset

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"Off Ray, a dataset's shard has no {name!r}. "
            "It has iter_batches, iter_rows, iter_torch_batches, to_tf and materialize().to_pandas()."
        )

    def iter_batches(self, **options: Any) -> Batches:
        return Batches(functools.partial(self._read, "iter_batches", options))

    def iter_rows(self) -> Batches:
        return Batches(functools.partial(self._read, "iter_rows", {}))

    def iter_torch_batches(
        self,
        *,
        dtypes: Any = None,
        device: Any = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        **options: Any,
    ) -> Batches:
        import torch

        def to_tensors(batch: Mapping[str, Any]) -> dict[str, Any]:
            types = dtypes if isinstance(dtypes, Mapping) else dict.fromkeys(batch, dtypes)
            return {name: torch.as_tensor(_dense(column), dtype=types.get(name)) for name, column in batch.items()}

        def moved(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return (value.pin_memory() if pin_memory else value).to(target, non_blocking=pin_memory)
            if type(value) is dict:
                return {name: moved(item) for name, item in value.items()}
            return type(value)(map(moved, value)) if type(value) in (list, tuple) else value

        target = "cpu" if device == "auto" else device
        formats = (_COLLATED_FORMATS.get(base.__name__) for base in type(collate_fn).__mro__)
        batches = self.iter_batches(batch_format=next(filter(None, formats), "numpy"), **options)
        return Batches(lambda: map(moved, map(collate_fn or to_tensors, batches)))

    def to_tf(
        self,
        feature_columns: str | Sequence[str],
        label_columns: str | Sequence[str],
        *,
        additional_columns: str | Sequence[str] | None = None,
        batch_size: int = 1,
        feature_type_spec: Any = None,
        label_type_spec: Any = None,
        additional_type_spec: Any = None,
        **options: Any,
    ) -> Any:
        import tensorflow as tf

        groups = [feature_columns, label_columns, *([additional_columns] if additional_columns else [])]
        batches = self.iter_batches(batch_size=batch_size, **options)

        def picked(batch: Mapping[str, Any], names: str | Sequence[str]) -> Any:
            return _dense(batch[names]) if isinstance(names, str) else {name: _dense(batch[name]) for name in names}

        def read() -> Iterator[tuple[Any, ...]]:
            return (tuple(picked(batch, names) for names in groups) for batch in batches)

        def spec_of(array: Any) -> Any:
            return tf.TensorSpec((None, *array.shape[1:]), tf.convert_to_tensor(array).dtype)

        specs = [feature_type_spec, label_type_spec, additional_type_spec][: len(groups)]
        if any(spec is None for spec in specs):
            found = tf.nest.map_structure(spec_of, next(read()))
            specs = [seen if given is None else given for given, seen in zip(specs, found, strict=True)]
        unsharded = tf.data.Options()
        unsharded.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        return tf.data.Dataset.from_generator(read, output_signature=tuple(specs)).with_options(unsharded)

    def materialize(self) -> MaterializedShard:
        import pandas

        frames = list(self.iter_batches(batch_size=_ROWS_IN_FRAME, batch_format="pandas"))
        return MaterializedShard(pandas.concat(frames, ignore_index=True) if frames else pandas.DataFrame())

    def _read(self, method: Literal["iter_batches", "iter_rows"], options: dict[str, Any]) -> Iterator[Any]:
        link = current_session(method).link
        question = NextBatches(self._dataset, next(_passes), method, pickle.dumps(options))
        coming = in_background(link.ask, question)
        while batches := coming.result().payloads:
            coming = in_background(link.ask, question)  # while the training uses these
            yield from map(pickle.loads, batches)


class MaterializedShard:
    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def count(self) -> int:
        return len(self._frame)

    def to_pandas(self, limit: int | None = None) -> Any:
        if limit is not None and self.count() > limit:
            raise ValueError(f"to_pandas(limit={limit}): the shard has {self.count()} rows.")
        return self._frame


def _dense(column: Any) -> Any:
    """A column of lists comes as an array of arrays."""
    import numpy

    return numpy.stack(column) if column.dtype == object and isinstance(column[0], numpy.ndarray) else column
