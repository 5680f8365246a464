"""The placement groups of one run, none of which outlives its driver."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trainwire._hosts.ray import view
from trainwire._placement.model import Resources

_VISIBLE_S = 0.5


class Groups:
    def __init__(self) -> None:
        self._live: list[Any] = []
        self._reaper: Any = None

    def create(self, bundles: Sequence[Resources], strategy: str, selectors: Sequence[Mapping[str, str]]) -> Any:
        labels = [dict(selector) for selector in selectors]
        group = ray.util.placement_group([dict(bundle) for bundle in bundles], strategy, bundle_label_selector=labels)
        self._live.append(group)
        if reaper := self._reaper or self._start_reaper():
            reaper.add.remote(group)
        return group

    def is_ready(self, group: Any) -> bool:
        return bool(ray.util.placement_group_table(group)["state"] == "CREATED")

    def remove(self, groups: Sequence[Any]) -> None:
        """Waits a moment for the room to show, or a plan made next would find these nodes busy."""
        for group in groups:
            ray.util.remove_placement_group(group)
            self._live.remove(group)
        ids, deadline = tuple(group.id.hex() for group in groups), time.monotonic() + _VISIBLE_S
        while ids and time.monotonic() < deadline:
            if not any(name.endswith(ids) for free in view.free_resources().values() for name in free):
                break
            time.sleep(0.02)

    def close(self) -> None:
        self.remove(list(self._live))
        if self._reaper:
            ray.kill(self._reaper)
            self._reaper = None

    def _start_reaper(self) -> Any:
        """Ray frees a group when its job ends. A driver inside an actor, such as a Tune trial, may end long before."""
        context = ray.get_runtime_context()
        if not view.is_client() and not view.is_jobs_own_driver():
            actor: Any = ray.remote(num_cpus=0)(_GroupReaper)
            here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
            self._reaper = actor.options(lifetime="detached", scheduling_strategy=here).remote(os.getpid(), self._live)
        return self._reaper


class _GroupReaper:
    def __init__(self, driver: int, groups: list[Any]) -> None:
        self._groups = groups
        threading.Thread(target=self._tidy_after, args=(driver,), daemon=True).start()

    def add(self, group: Any) -> None:
        self._groups.append(group)

    def _tidy_after(self, driver: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(driver)
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        for group in self._groups:
            ray.util.remove_placement_group(group)
        os._exit(0)
