"""TensorBoard's event files, written with tensorboardX: TensorBoard's own writer would import TensorFlow."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from trainwire._supervisor.callbacks import TrainRunContext
from trainwire.callbacks._tracker import Point, Sink, TrackerCallback


class TensorBoardCallback(TrackerCallback):
    """Writes rank 0's numeric metrics into `log_dir/RUN_NAME`, or into `tensorboard` in the run directory.

    The step is the latest value of the metric `step_metric`. Without one, reports are counted.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None, *, step_metric: str | None = None) -> None:
        super().__init__("TensorBoard", "tensorboardX", step_metric)
        if log_dir is not None and "://" in os.fspath(log_dir):
            raise ValueError(f"TensorBoardCallback(log_dir={log_dir!r}): it must be a folder, not a URI.")
        self._log_dir = None if log_dir is None else Path(log_dir).expanduser().absolute()

    def _open(self, run_context: TrainRunContext) -> Sink:
        own = self._log_dir and self._log_dir / str(run_context.run_config.name)
        return _EventFile(own or Path(run_context.local_path, "tensorboard"), run_context.run_id)


class _EventFile:
    def __init__(self, folder: Path, run_id: str) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        folder.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), f".{run_id[:8]}")

    def write(self, points: Sequence[Point]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        for point in points:
            summary = {"value": [{"tag": point.name, "simple_value": point.value}]}
            self._writer.write_event(Event(wall_time=point.time, step=point.step, summary=summary))
        self._writer.flush()

    def close(self, error: BaseException | None) -> None:
        self._writer.close()
