"""Sends the driver what the sampler and the recorder see of a worker."""

from __future__ import annotations

import time

from trainwire._boot._trainwire_hooks import when_imported
from trainwire._boot._trainwire_records import Recorder
from trainwire._boot._trainwire_sampler import Sampler
from trainwire._protocol.events import heartbeat_from, recorded_from
from trainwire._worker.link import Link
from trainwire._worker.specs import WorkerSpec


class HeartbeatSender:
    def __init__(self, spec: WorkerSpec, link: Link) -> None:
        """Make it in the main thread."""
        self._link = link
        self._sampler = Sampler(has_peers=spec.world_size > 1, has_gpu=bool(spec.gpus))
        self._recorder: Recorder | None = None
        if spec.world_size > 1:
            when_imported("torch.distributed", self._start_recording)

    def tick(self, bytes_stored: int) -> float:
        """Returns the seconds until the next is due."""
        now, link = time.monotonic(), self._link
        if now >= self._sampler.due and (fields := self._sampler.sample(now, link.waits_in, link.bytes_sent)):
            link.send(heartbeat_from({**fields, "bytes_stored": bytes_stored}))
        if self._recorder:
            self._recorder.poll(now)
        return max(0.01, self._sampler.due - time.monotonic())

    def finish(self, error: BaseException | None) -> None:
        """The user's code has returned, or raised `error`."""
        if self._recorder:
            self._recorder.finish(error)

    def _start_recording(self, _module: object) -> None:
        self._recorder = Recorder(lambda fields: self._link.send(recorded_from(fields)))
