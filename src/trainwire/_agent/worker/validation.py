"""Calls the user's validation function, in a process of its own or in a Ray task."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainwire._run.storage.checkpoint import Checkpoint, local_folder
from trainwire._run.storage.files import FolderWriter
from trainwire._run.storage.metrics import to_plain

CALL_FILE = "call.pickle"
METRICS_FILE = "metrics.pickle"


@dataclass(frozen=True)
class ValidationCall:
    function: Callable[..., Any]
    checkpoint: Checkpoint
    arguments: Mapping[str, Any]

    def run(self) -> dict[str, Any]:
        metrics = self.function(self.checkpoint, **self.arguments)
        if not isinstance(metrics, Mapping):
            raise TypeError(f"The validation function must return a dict of metrics, not {type(metrics).__name__}.")
        return dict(to_plain(metrics))


def main() -> None:
    """It leads a process group, which ends when the driver's end of its standard input closes."""

    def end_with_driver(lifeline: int) -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    folder = Path(sys.argv[1])
    del sys.argv[1:]
    threading.Thread(target=end_with_driver, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    call: ValidationCall = pickle.loads((folder / CALL_FILE).read_bytes())
    metrics = call.run()
    (folder / METRICS_FILE).write_bytes(pickle.dumps(metrics))


def run_in_ray_task(call: ValidationCall, pieces: Sequence[Any] | None) -> dict[str, Any] | None:
    """None: this node does not see the checkpoint, and needs references to its `pieces`."""
    if pieces is None:
        try:
            local_folder(call.checkpoint)
        except FileNotFoundError:
            return None
        return call.run()
    import ray

    with tempfile.TemporaryDirectory(prefix="checkpoint_") as folder:
        writer = FolderWriter(Path(folder))
        for piece in pieces:
            writer.write(ray.get(piece))
        return replace(call, checkpoint=Checkpoint(folder)).run()
