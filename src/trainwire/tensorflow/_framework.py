"""TensorFlow's part in a run, as the driver holds it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from trainwire._net.report import Backend
from trainwire._worker.forking import import_for_workers
from trainwire._worker.specs import Framework, WorkerSpec
from trainwire.tensorflow._keras_version import KerasUse, check_keras, prefer_legacy_keras

_PEER_ERRORS = re.compile(r"Collective ops is aborted|[Cc]oordination service|Socket closed|Connection reset by peer")


def preload() -> bool:
    prefer_legacy_keras()
    return import_for_workers(["tensorflow"])


@dataclass(frozen=True)
class Tensorflow(Framework):
    keras_use: KerasUse | None = None
    is_script: bool = False
    preload: str = __name__  # empty for a script, which may set variables that the import reads
    writes_tf_config = True

    def needed_module(self) -> str:
        return "tensorflow"

    def backend(self, use_gpu: bool, shares_gpu: bool) -> Backend:
        return "grpc"

    def prepare(self, spec: WorkerSpec, store_fd: int | None) -> None:
        check_keras(self.keras_use)
        if self.keras_use:
            prefer_legacy_keras()
        if spec.gpus or not self.is_script:  # the strategy takes every GPU that it sees
            spec.hide_other_gpus()
        if spec.shares_gpu:
            os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

    def blames_peer(self, error: BaseException) -> bool:
        return type(error).__module__.startswith("tensorflow") and _PEER_ERRORS.search(str(error)) is not None
