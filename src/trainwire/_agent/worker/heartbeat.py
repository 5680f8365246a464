"""Shows the driver where a worker is: by heartbeats or, once it can no longer run Python, by a dump of its stack."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trainwire._agent.protocol.events import Frame, GpuHoldings, Stepped, heartbeat_from, observed_from, recorded_from
from trainwire._agent.worker.link import AgentPipe
from trainwire._agent.worker.specs import WorkerSpec
from trainwire._boot._trainwire_hooks import when_imported
from trainwire._boot._trainwire_memory import holdings_after
from trainwire._boot._trainwire_records import CollectiveSender
from trainwire._boot._trainwire_sampler import Sampler
from trainwire._boot._trainwire_stacks import DUMP_SIGNAL, frames_in_dump, trimmed
from trainwire._boot._trainwire_training.watch import TrainingWatch

_DUMP_S = 0.5
_SAMPLED = 256


class HeartbeatSender:
    def __init__(self, spec: WorkerSpec, link: AgentPipe) -> None:
        """Make it in the main thread."""
        self._link = link
        self._training = TrainingWatch(lambda fields: link.send(observed_from(fields)), spec.world_size > 1)
        self._sampler = Sampler(spec.world_size > 1, bool(spec.gpus), self._training.take_time_use)
        self.explain_by_loader = self._sampler.loader_dumps.explain
        self._sampler.on_first_step = self._tell_of_first_step
        self._stepped: Stepped | None = None
        self._recorder: CollectiveSender | None = None
        if spec.world_size > 1:
            when_imported("torch.distributed", self._start_recording)

    def tick(self, bytes_stored: int, times_warned: int | None) -> float:
        """Returns the seconds until the next is due."""
        now, link = time.monotonic(), self._link
        if now >= self._sampler.due and (fields := self._sampler.sample(now, link.waits_in, link.bytes_sent)):
            link.send(heartbeat_from({**fields, "bytes_stored": bytes_stored, "times_warned": times_warned}))
            self.tell_of_steps()
        if self._recorder:
            self._recorder.poll(now)
        return max(0.01, self._sampler.due - time.monotonic())

    def finish(self, error: BaseException | None) -> None:
        """The user's code has returned, or raised `error`."""
        self.tell_of_steps()
        self._training.finish()
        if self._recorder:
            self._recorder.finish(error)

    def holdings_after(self, summary: str) -> GpuHoldings | None:
        fields = holdings_after(summary, self._sampler.steps_made)
        return GpuHoldings(**fields) if fields else None

    def tell_of_steps(self) -> None:
        if self._stepped and (made := self._sampler.steps_made) > self._stepped.made:
            self._stepped = replace(self._stepped, made=made)
            self._link.send(self._stepped)

    def _tell_of_first_step(self, optimizer: Any) -> None:
        first, weights = None, 0
        with contextlib.suppress(Exception):  # it only looks, at an object of the job's
            group = optimizer.param_groups[0]
            state: dict[str, Any] = next(iter(optimizer.state.values()), {})
            if (count := state.get("step", group.get("step"))) is not None:
                first = int(count) - 1
            elif type(weight := group["params"][0].detach()).__name__ == "Tensor":
                weights = zlib.crc32(ascii(weight.flatten()[:_SAMPLED].tolist()).encode())
        self._stepped = Stepped(1, first, weights or secrets.randbits(32))
        self._link.send(self._stepped)

    def _start_recording(self, _module: object) -> None:
        self._recorder = CollectiveSender(
            lambda fields: self._link.send(recorded_from(fields)), self._training.batches_in_epoch
        )


@dataclass(frozen=True)
class StackDump:
    """Why a worker is silent: it is stopped, or else a thread holds the GIL."""

    is_stopped: bool
    frames: tuple[Frame, ...]


def dump_stack(thread_id: int, file: Path) -> tuple[Frame, ...]:
    """From outside: the worker's main thread. Signalling our own thread leaves the user's system calls alone."""
    seen = file.stat().st_size
    os.kill(thread_id, DUMP_SIGNAL)
    deadline, text = time.monotonic() + _DUMP_S, ""
    while not text.endswith("in <module>\n") and time.monotonic() < deadline:
        time.sleep(0.01)
        text = file.read_bytes()[seen:].decode(errors="replace")
    main = text.rstrip().rpartition("\n\n")[2]
    return tuple(Frame(*frame) for frame in trimmed(frames_in_dump(main)))
