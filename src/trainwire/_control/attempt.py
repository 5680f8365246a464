"""One set of workers, from their placement to their end."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Callable

from trainwire._control.courier import Courier
from trainwire._control.crew import SILENT_HOST_S, Crew
from trainwire._control.datasets import Shards
from trainwire._control.desk import Desk
from trainwire._control.health.links import LinkWatch
from trainwire._control.keeper import Keeper
from trainwire._control.launch import Launch
from trainwire._control.placer import Placer
from trainwire._control.policy import Fault
from trainwire._control.setting import Setting
from trainwire._control.watch import Watch
from trainwire._engines.base import Engine, T
from trainwire._errors import ControllerError, NetworkError, TrainingFailedError
from trainwire._worker.agent import HostAgent

_DYING_S = 120.0  # a process that holds much GPU memory is slow to die


class Attempt:
    desk: Desk
    watch: Watch | None = None
    has_connected = False

    def __init__(self, setting: Setting, engine: Engine, placer: Placer, number: int) -> None:
        setting.recorder.note("phase", name="place")
        self.crew = Crew(engine, placer.place(), setting.recorder.notify)
        setting.recorder.begin_attempt(number, len(self.crew.host_of_rank))
        self._setting = setting
        self._placer = placer
        self._number = number
        self._staging = setting.run.staging / f"attempt{number}"
        self._staging.mkdir()
        self._courier = Courier(self.crew)
        self._keeper = Keeper(setting, self.crew, self._courier, self._staging)
        self._held = contextlib.ExitStack()
        self._considered: object = None
        self._considered_at = time.monotonic()

    @property
    def bore_fruit(self) -> bool:
        return self._keeper.last_stored is not None

    def start(self, may_restart: bool) -> Watch:
        """Returns once all workers are connected."""
        setting, crew = self._setting, self.crew
        launch = Launch(setting, crew, self._courier, self._staging, self._number)
        try:
            verdict = launch.prepare()
        except NetworkError as error:
            if not self._number:
                raise  # it never worked, so trying again would only delay the news
            raise Fault("network", error) from None
        for note in self._placer.notes:
            setting.recorder.notify(note)
        launch.start(verdict, self._share_out_datasets())
        self.desk = Desk(crew, self._keeper, self._courier, setting.run.checkpoints, launch.inboxes)
        links = LinkWatch(crew, verdict, launch.measure, may_restart, setting.recorder.notify)
        self.watch = Watch(setting, crew, self._keeper, self.desk, links)
        self.watch.until_connected(verdict)
        self.has_connected = True
        return self.watch

    def grow_if_possible(self) -> None:
        """Just after a checkpoint, so that hardly any work is lost."""
        interval_s = self._setting.context.scaling_config.elastic_resize_monitor_interval_s
        stored, self._considered = self._considered, self._keeper.last_stored
        if stored is not self._considered and time.monotonic() - self._considered_at >= interval_s:
            self._considered_at = time.monotonic()
            if self._placer.can_grow():
                raise Fault("resize", TrainingFailedError("there is room for more workers"))

    def close(self) -> None:
        with self._held:
            self._keeper.close()
        if self._keeper.ledger.checkpoints:
            self._setting.recorder.notify("not every rank finished its part of the last checkpoint, so it is dropped")

    def clear_hosts(self, lost: str) -> None:
        """Ends the workers, and leaves the agents warm for the next attempt."""
        crew, live = self.crew, dict(enumerate(self.crew.hosts))

        def drop(node: str) -> None:
            for index in [index for index, host in live.items() if host.node.id == node]:
                self._placer.drop(live.pop(index).node)

        def on_all(method: Callable[[HostAgent], T]) -> dict[int, T]:
            calls = {index: crew.submit(index, method) for index in live}
            while True:
                try:
                    return crew.gather({index: calls[index] for index in live}, "end its workers", SILENT_HOST_S)
                except Fault as fault:
                    if not fault.node:
                        raise fault.error from None
                    self._setting.recorder.notify(str(fault).partition("\n")[0])
                    drop(fault.node)

        drop(lost)
        deadline = time.monotonic() + _DYING_S
        while slow := [index for index, are_gone in on_all(HostAgent.kill_workers).items() if not are_gone]:
            if time.monotonic() >= deadline:
                self._setting.recorder.notify(f"warning: killed workers linger on {crew.names.of(slow)}; going on")
                break
            self._setting.recorder.notify(f"waiting for the killed workers on {crew.names.of(slow)} to free memory")
        for index, heard in on_all(HostAgent.end_workers).items():
            for rank, event in heard:
                self._setting.recorder.record(rank, crew.names[index], event)
        shutil.rmtree(self._staging, ignore_errors=True)

    def _share_out_datasets(self) -> Shards:
        inputs, crew = self._setting.inputs, self.crew
        try:
            shards = Shards(inputs.datasets, inputs.data_config, [crew.hosts[h].node.id for h in crew.host_of_rank])
        except Exception as error:
            raise ControllerError(f"datasets: cannot share them out: {error!r}", error) from error
        if inputs.datasets and self._placer.free_cpus() < 1:
            self._setting.recorder.notify(
                "warning: no CPU is left for Ray Data, so only a dataset that is already materialised can be read; "
                "lower resources_per_worker['CPU'] or num_workers"
            )
        return self._held.enter_context(contextlib.closing(shards))
