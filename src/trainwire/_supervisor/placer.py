"""Holds a run's reservation: takes it, waits for it, and mends it when hosts come and go."""

from __future__ import annotations

import contextlib
import random
import threading
import time
from collections.abc import Callable, Container, Iterable, Sequence, Set
from concurrent import futures
from dataclasses import replace

from trainwire._agent.protocol.client import AgentClient
from trainwire._background import Notify, in_background
from trainwire._errors import ControllerError
from trainwire._hosts.placement import (
    Cluster,
    Node,
    Placement,
    Request,
    Resources,
    describe,
    explain_shortfall,
    if_idle,
    note_idle_hosts,
    plan,
)
from trainwire._hosts.provider import Gpus, HostProvider
from trainwire._net.explain.words import listing
from trainwire._run.config import RENDEZVOUS_TIMEOUT_S, ScalingConfig
from trainwire._run.config.checks import spell
from trainwire._run.config.hosts import matching
from trainwire._supervisor.agents import PlacedHost
from trainwire._supervisor.lifecycle.state import Suspect

_RESERVE_S = 2.0
_LONGEST_RESERVE_S = 30.0
_PING_S = 1.0
_SHUN_S = 600.0
_TAKE_BACK_AFTER_S = 5.0  # a host whose agent has died is back sooner
# Nothing says whether more hosts will be started by hand. So watch this long, and longer once one has joined.
_WATCH_S = 2.0
_AFTER_JOIN_S = 60.0
_FIRST_NOTICE_S = 1.0
_NOTICE_EVERY_S = 30.0


class Placer:
    """Its calls block, and must not overlap."""

    def __init__(
        self, provider: HostProvider, scaling: ScalingConfig, notify: Notify, wake: Callable[[], None]
    ) -> None:
        self.cancelled = threading.Event()
        self.notes: list[str] = []  # on the latest placement
        self.free_cpus = 0.0
        self.newcomers: list[Node] = []
        self._shunned: dict[str, float] = {}
        self._aside: dict[str, Suspect] = {}
        self._provider = provider
        self._scaling = scaling
        self._request = Request.of(scaling)
        self._notify = notify
        self._wake = wake
        self._plan = Placement({})
        self._agents: dict[str, AgentClient] = {}
        self._held: dict[str, tuple[list[Resources], list[Gpus]]] = {}
        self._spares: set[str] = set()  # held, and with an agent, but not in the plan
        self._suspects: dict[str, tuple[Node, futures.Future[str]]] = {}
        self._jitter = random.Random()  # not the user's generator

    def place(self) -> list[PlacedHost]:
        """Leaves workers on the hosts that they had. Raises ControllerError if there is no room, or none in time."""
        wait = PlacementWait(self._scaling.placement_timeout_s, bool(self._plan.size), self._notify)
        patience = _RESERVE_S
        while not self.cancelled.is_set():
            for node in [node for node, agent in self._agents.items() if agent.loss]:
                self._release(node)
            cluster = self._look()
            if found := plan(self._request, cluster.nodes, self._plan.workers):
                self._provider.ask_for_more(None, ())
                if self._reserve(found, cluster.nodes, patience):
                    return self._hosts(found, cluster.nodes)
                patience = min(2 * patience, _LONGEST_RESERVE_S)
                wait.go_on(cluster, True, f"{self._provider.manager} shows room, but a host has not granted it.")
            elif wait.seconds >= _TAKE_BACK_AFTER_S and self._take_back_needed():
                continue
            else:
                could_fit = plan(self._request, if_idle(cluster.nodes)) is not None
                silent = listing([node.name for node, _ in self._suspects.values()])
                shortfall = explain_shortfall(self._request, cluster.nodes)
                if self._aside:
                    shortfall += f" Set aside: {listing([suspect.name for suspect in self._aside.values()])}."
                wait.go_on(cluster, could_fit, shortfall + f" No answer from {silent}." * bool(silent))
                if cluster.has_autoscaler:
                    self._ask_for_more(cluster.nodes)
            self.cancelled.wait(self._jitter.uniform(0.1, 0.4))  # two runs that wait must not keep colliding
        return []

    def drop(self, node: Node) -> None:
        """Leaves a lost node out until it answers again. Ray may take a minute to learn that it is gone."""
        self._suspect(node)
        self._release(node.id)

    def can_grow(self) -> bool:
        if self._plan.size == self._request.most:
            return False
        found = plan(self._request, self._look().nodes, self._plan.workers)
        return found is not None and found.size > self._plan.size

    @property
    def largest_host(self) -> str:
        """Of equals the last, since the first is often the driver's, which has no replacement."""
        return max(reversed(list(self._plan.workers)), key=self._plan.workers.__getitem__)

    def has_room_without(self, quiet: Set[str], takes_any: bool = True) -> bool:
        """`takes_any`: hosts that were set aside count, if they work at all."""
        return self._plan_without(quiet, self._look(takes_any).nodes) is not None

    def hold_spares(self, without: Set[str]) -> list[PlacedHost] | None:
        """The hosts that a placement without these would add, each with an agent. None if they cannot be had."""
        for node in [node for node in self._spares if self._agents[node].loss]:
            self._release(node)
        nodes = self._look().nodes
        if not (found := self._plan_without(without, nodes)):
            return None
        spares = self._unused(nodes, found.workers)
        return self._hosts(found, spares) if self._hold(found, {node.id for node in spares}) else None

    def release_spares(self) -> None:
        for node in list(self._spares):
            self._release(node)

    def close(self) -> None:
        for agent in self._agents.values():
            agent.close()
        self._provider.close()

    def exclude_new_hosts(self) -> None:
        """Leaves the hosts that the latest placement added out for a while."""
        for node in self.newcomers:
            self._shunned[node.id] = time.monotonic() + _SHUN_S
            self._release(node.id)

    def set_aside(self, suspects: Sequence[Suspect], workers: int) -> None:
        """From the next placement on, which releases them."""
        self._aside |= {suspect.node: suspect for suspect in suspects}
        if workers:
            self._request = replace(self._request, least=min(self._request.least, workers), most=workers)

    def take_back(self, node: str) -> None:
        self._aside.pop(node, None)

    def _take_back_needed(self) -> bool:
        """A host that is slow or unreliable is better than none."""
        if not self._aside or not (found := plan(self._request, self._look(takes_any=True).nodes, self._plan.workers)):
            return False
        for node in found.workers.keys() & self._aside.keys():
            self._notify(f"warning: using {self._aside.pop(node).name} again, since the job does not fit without it")
        return True

    def _look(self, takes_any: bool = False) -> Cluster:
        """What this run holds counts as free."""
        cluster = self._provider.look()
        self._suspects = {node.id: self._suspects[node.id] for node in cluster.nodes if node.id in self._suspects}
        futures.wait([ping for _, ping in self._suspects.values()], 0.05)
        self._clear_suspects()
        left_out = {*self._suspects, *(node for node, until in self._shunned.items() if time.monotonic() < until)}
        left_out |= {node for node, suspect in self._aside.items() if not (takes_any and suspect.is_usable)}
        nodes = [self._with_own(node) for node in cluster.nodes if node.id not in left_out]
        return replace(cluster, nodes=tuple(nodes))

    def _with_own(self, node: Node) -> Node:
        if not self._provider.is_shared:  # such a host always shows all its room
            return node
        free = dict(node.free)
        for bundle in self._held.get(node.id, ([], []))[0]:
            for name, amount in bundle.items():
                free[name] = max(free[name], min(free[name] + amount, node.total[name]))
        return replace(node, free=free)

    def _suspect(self, node: Node) -> None:
        self._suspects[node.id] = (node, in_background(self._provider.ping, node))

    def _all_answer(self, nodes: Sequence[Node]) -> bool:
        """Asking Ray for room on a dead node would stall its scheduler until it notices."""
        for node in nodes:
            self._suspect(node)
        futures.wait([self._suspects[node.id][1] for node in nodes], _PING_S)
        self._clear_suspects()
        return not any(node.id in self._suspects for node in nodes)

    def _clear_suspects(self) -> None:
        for node, ping in list(self._suspects.values()):
            if ping.done() and ping.result() == "up":
                del self._suspects[node.id]
            elif ping.done():
                self._suspect(node)

    def _release(self, node: str) -> None:
        self._spares.discard(node)
        self._held.pop(node, None)
        if node in self._agents:
            self._agents.pop(node).close()
        self._provider.release(node)

    def _reserve(self, found: Placement, nodes: Sequence[Node], seconds: float) -> bool:
        wanted = found.bundles(self._request)
        if not self._all_answer(self._unused(nodes, wanted)):
            return False
        for node in [node for node, (bundles, _) in self._held.items() if wanted.get(node) != bundles]:
            if self._provider.is_shared or node not in self._spares:  # a spare that is ours alone keeps its agent
                self._release(node)
        if not self._acquire(found, wanted.keys(), seconds):
            return False
        for node in self._spares & found.workers.keys():
            self._spares.remove(node)
            self._agents[node].take_events()  # a fork server that has died meanwhile is started again
        self.newcomers = [node for node in nodes if node.id in found.workers and node.id not in self._plan.workers]
        if not self._plan.size and (unknown := self._unknown_exclusions(nodes)):
            self._notify(f"warning: {spell('exclude_hosts')} names {listing(unknown)}, but there is no such host")
        self._plan = found
        self.notes = list(filter(None, [describe(found, nodes), note_idle_hosts(self._request, found, nodes)]))
        taken = sum(bundle.get("CPU", 0) for bundles in wanted.values() for bundle in bundles)
        self.free_cpus = sum(node.free.get("CPU", 0) for node in nodes) - taken
        return True

    def _unknown_exclusions(self, nodes: Sequence[Node]) -> list[str]:
        unknown = self._request.excluded - self._provider.left_out
        return sorted(unknown.difference(*(matching(unknown, *node.aliases) for node in nodes if unknown)))

    def _plan_without(self, quiet: Set[str], nodes: Sequence[Node]) -> Placement | None:
        """On hosts that answer."""
        nodes = [node for node in nodes if node.id not in quiet]
        while found := plan(self._request, nodes, self._plan.workers):
            if self._all_answer(self._unused(nodes, found.workers)):
                return found
            nodes = [node for node in nodes if node.id not in self._suspects]
        return None

    def _unused(self, nodes: Sequence[Node], among: Container[str]) -> list[Node]:
        """Those that no heartbeat vouches for."""
        return [node for node in nodes if node.id in among and (node.id not in self._held or node.id in self._spares)]

    def _hold(self, found: Placement, spares: Set[str]) -> bool:
        with contextlib.suppress(ControllerError):  # a spare's fault must not end a run that may not need it
            if self._acquire(found, spares - self._spares, _RESERVE_S):
                self._spares |= spares
                return True
        for node in spares - self._spares:
            self._release(node)
        return False

    def _acquire(self, found: Placement, nodes: Iterable[str], seconds: float) -> bool:
        wanted = found.bundles(self._request)
        missing = {
            node: wanted[node] for node in nodes if node not in self._held or self._held[node][0] != wanted[node]
        }
        gpus = self._provider.acquire(missing, seconds + 0.02 * len(missing))
        if gpus is None or self.cancelled.is_set():
            return False
        for node, bundles in missing.items():
            self._held[node] = (bundles, gpus[node])
            if node in found.workers and node not in self._agents:
                self._agents[node] = self._provider.connect(node, self._wake)
        return True

    def _ask_for_more(self, nodes: Sequence[Node]) -> None:
        """Only for the workers that have no seat, on hosts other than those that this run holds."""
        request = self._request
        held = [node.id for node in nodes if node.id in self._held and node.id in self._plan.workers]
        lacking = request.least - sum(self._plan.workers[node] for node in held)
        barred = [node.id for node in nodes if not request.admits(node, ())]
        self._provider.ask_for_more(
            replace(request, least=max(lacking, request.per_host or 1)), [*held, *barred, *self._suspects, *self._aside]
        )

    def _hosts(self, found: Placement, nodes: Sequence[Node]) -> list[PlacedHost]:
        cpus = (self._scaling.resources_per_worker or {}).get("CPU")
        return [
            PlacedHost(
                node,
                self._agents[node.id],
                tuple(self._held[node.id][1][:count]),
                self._provider.threads_for(node, cpus, count),
            )
            for node in nodes
            if (count := found.workers.get(node.id))
        ]


class PlacementWait:
    """Decides whether more waiting for room can help, and says what for."""

    def __init__(self, timeout_s: float | None, has_run: bool, notify: Notify) -> None:
        self._started = time.monotonic()
        self._timeout_s = timeout_s or RENDEZVOUS_TIMEOUT_S
        self._is_patient = timeout_s is not None or has_run  # a lost host may come back
        self._notify = notify
        self._hopeful_until = _WATCH_S
        self._notice_at = _FIRST_NOTICE_S
        self._seen: set[str] = set()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def go_on(self, cluster: Cluster, could_fit: bool, shortfall: str) -> None:
        waited, present = self.seconds, {node.id for node in cluster.nodes}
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
