"""Sends the driver what the sampler sees of a worker."""

from __future__ import annotations

import time

from trainwire._boot._trainwire_sampler import Sampler
from trainwire._protocol.events import heartbeat_from
from trainwire._worker.link import Link
from trainwire._worker.specs import WorkerSpec


class HeartbeatSender:
    def __init__(self, spec: WorkerSpec, link: Link) -> None:
        """Make it in the main thread."""
        self._link = link
        self._sampler = Sampler(has_peers=spec.world_size > 1, has_gpu=bool(spec.gpus))

    def tick(self, bytes_stored: int) -> float:
        """Returns the seconds until the next is due."""
        now, link = time.monotonic(), self._link
        if now >= self._sampler.due and (fields := self._sampler.sample(now, link.waits_in, link.bytes_sent)):
            link.send(heartbeat_from({**fields, "bytes_stored": bytes_stored}))
        return max(0.01, self._sampler.due - time.monotonic())
