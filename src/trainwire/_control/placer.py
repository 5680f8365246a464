"""Holds a run's reservation: takes it, waits for it, and mends it when hosts come and go."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from concurrent import futures
from dataclasses import replace

from trainwire._config import ScalingConfig
from trainwire._config.flags import spell
from trainwire._control.background import in_background
from trainwire._engines.base import Engine, Gpus, Notify, PlacedHost
from trainwire._errors import ControllerError
from trainwire._net.explain.words import listing
from trainwire._placement.explain import describe, explain_shortfall, note_idle_hosts
from trainwire._placement.model import Cluster, Node, Plan, Request, Resources
from trainwire._placement.plan import if_idle, plan

DEFAULT_TIMEOUT_S = 600.0
# Nothing says whether more hosts will be started by hand. So watch this long, and longer once one has joined.
_WATCH_S = 2.0
_AFTER_JOIN_S = 60.0
_FIRST_NOTICE_S = 1.0
_NOTICE_EVERY_S = 30.0
_RESERVE_S = 2.0
_KNOCK_S = 1.5
_SHUN_S = 600.0


class Placer:
    def __init__(self, engine: Engine, scaling: ScalingConfig, notify: Notify) -> None:
        self.notes: list[str] = []  # on the latest placement
        self.newcomers: list[Node] = []
        self._shunned: dict[str, float] = {}
        self._engine = engine
        self._scaling = scaling
        self._request = Request.of(scaling)
        self._notify = notify
        self._plan = Plan({})
        self._held: dict[str, tuple[list[Resources], list[Gpus]]] = {}
        self._suspects: dict[str, tuple[Node, futures.Future[bool]]] = {}
        self._jitter = random.Random()  # not the user's generator

    def place(self) -> list[PlacedHost]:
        """Leaves workers on the hosts that they had. Raises ControllerError if there is no room, or none in time."""
        wait, patience = _Wait(self._scaling.placement_timeout_s, bool(self._plan.size), self._notify), _RESERVE_S
        while True:
            cluster = self._look()
            if found := plan(self._request, cluster.nodes, self._plan.workers):
                self._engine.ask_for_more(None, ())
                if self._reserve(found, cluster.nodes, patience):
                    return self._hosts(cluster.nodes)
                patience = min(2 * patience, _NOTICE_EVERY_S)
                wait.go_on(cluster, True, "Ray shows room, but a host has not granted it.")
            else:
                could_fit = plan(self._request, if_idle(cluster.nodes)) is not None
                silent = listing([node.name for node, _ in self._suspects.values()])
                shortfall = explain_shortfall(self._request, cluster.nodes)
                wait.go_on(cluster, could_fit, shortfall + f" No answer from {silent}." * bool(silent))
                if cluster.has_autoscaler:
                    self._ask_for_more(cluster.nodes)
            time.sleep(self._jitter.uniform(0.1, 0.4))  # two runs that wait must not keep colliding

    def drop(self, node: Node) -> None:
        """Leaves a lost node out until it answers again. Ray may take a minute to learn that it is gone."""
        self._suspect(node)
        self._release(node.id)

    def can_grow(self) -> bool:
        if self._plan.size == self._request.most:
            return False
        found = plan(self._request, self._look().nodes, self._plan.workers)
        return found is not None and found.size > self._plan.size

    def shun_newcomers(self) -> None:
        """Leaves the hosts that the latest placement added out for a while."""
        for node in self.newcomers:
            self._shunned[node.id] = time.monotonic() + _SHUN_S
            self._release(node.id)

    def free_cpus(self) -> float:
        return sum(node.free.get("CPU", 0) for node in self._engine.look().nodes)

    def _look(self) -> Cluster:
        """What this run holds counts as free."""
        cluster = self._engine.look()
        self._suspects = {node.id: self._suspects[node.id] for node in cluster.nodes if node.id in self._suspects}
        futures.wait([knock for _, knock in self._suspects.values()], 0.05)
        self._clear_suspects()
        left_out = {*self._suspects, *(node for node, until in self._shunned.items() if time.monotonic() < until)}
        nodes = [self._with_own(node) for node in cluster.nodes if node.id not in left_out]
        return replace(cluster, nodes=tuple(nodes))

    def _with_own(self, node: Node) -> Node:
        free = dict(node.free)
        for bundle in self._held.get(node.id, ([], []))[0]:
            for name, amount in bundle.items():
                free[name] = max(free[name], min(free[name] + amount, node.total[name]))
        return replace(node, free=free)

    def _suspect(self, node: Node) -> None:
        self._suspects[node.id] = (node, in_background(self._engine.answers, node))

    def _all_answer(self, nodes: Sequence[Node]) -> bool:
        """Asking Ray for room on a dead node would stall its scheduler until it notices."""
        for node in nodes:
            self._suspect(node)
        futures.wait([self._suspects[node.id][1] for node in nodes], _KNOCK_S)
        self._clear_suspects()
        return not any(node.id in self._suspects for node in nodes)

    def _clear_suspects(self) -> None:
        for node, knock in list(self._suspects.values()):
            if knock.done() and knock.result():
                del self._suspects[node.id]
            elif knock.done():
                self._suspect(node)

    def _release(self, node: str) -> None:
        self._held.pop(node, None)
        self._engine.release(node)

    def _reserve(self, found: Plan, nodes: Sequence[Node], seconds: float) -> bool:
        wanted = found.bundles(self._request)
        if not self._all_answer([node for node in nodes if node.id in wanted and node.id not in self._held]):
            return False
        for node in [node for node, (bundles, _) in self._held.items() if wanted.get(node) != bundles]:
            self._release(node)
        missing = {node: bundles for node, bundles in wanted.items() if node not in self._held}
        gpus = self._engine.reserve(missing, seconds + 0.02 * len(missing))
        if gpus is None:
            return False
        for node, bundles in missing.items():
            self._held[node] = (bundles, gpus[node])
            if node in found.workers:
                self._engine.start_agent(node)
        self.newcomers = [node for node in nodes if node.id in found.workers and node.id not in self._plan.workers]
        self._plan = found
        self.notes = list(filter(None, [describe(found, nodes), note_idle_hosts(self._request, found, nodes)]))
        return True

    def _ask_for_more(self, nodes: Sequence[Node]) -> None:
        """Only for the workers that have no seat, on hosts other than those that this run holds."""
        request = self._request
        held = [node.id for node in nodes if node.id in self._held and node.id in self._plan.workers]
        lacking = request.least - sum(self._plan.workers[node] for node in held)
        heads = [node.id for node in nodes if node.is_head and request.exclude_head]
        self._engine.ask_for_more(
            replace(request, least=max(lacking, request.per_host or 1)), [*held, *heads, *self._suspects]
        )

    def _hosts(self, nodes: Sequence[Node]) -> list[PlacedHost]:
        cpus = (self._scaling.resources_per_worker or {}).get("CPU")
        return [
            PlacedHost(node, tuple(self._held[node.id][1][:count]), self._engine.threads_for(cpus, count))
            for node in nodes
            if (count := self._plan.workers.get(node.id))
        ]


class _Wait:
    """Decides whether more waiting can help, and says what for."""

    def __init__(self, timeout_s: float | None, has_run: bool, notify: Notify) -> None:
        self._started = time.monotonic()
        self._timeout_s = timeout_s or DEFAULT_TIMEOUT_S
        self._is_patient = timeout_s is not None or has_run  # a lost host may come back
        self._notify = notify
        self._hopeful_until = _WATCH_S
        self._notice_at = _FIRST_NOTICE_S
        self._seen: set[str] = set()

    def go_on(self, cluster: Cluster, could_fit: bool, shortfall: str) -> None:
        waited, present = time.monotonic() - self._started, {node.id for node in cluster.nodes}
        if self._seen and present - self._seen:
            self._hopeful_until = waited + _AFTER_JOIN_S
        self._seen |= present
        is_open_ended = could_fit or cluster.has_autoscaler or self._is_patient
        limit = spell("placement_timeout_s")
        if waited >= self._timeout_s:
            raise ControllerError(f"Still no room after {self._timeout_s:g} s ({limit}). {shortfall}")
        if not is_open_ended and waited >= self._hopeful_until:
            advice = f"If hosts are still joining, set {limit} to wait for them."
            raise ControllerError(f"Cannot place the workers. {shortfall} {advice}")
        if waited >= self._notice_at and (is_open_ended or self._hopeful_until > _WATCH_S):
            self._notice_at = waited + _NOTICE_EVERY_S
            what = "room" if could_fit else "the autoscaler" if cluster.has_autoscaler else "more hosts"
            left = (self._timeout_s if is_open_ended else self._hopeful_until) - waited
            self._notify(f"waiting up to {left:.0f} s for {what} ({limit}). {shortfall}")
