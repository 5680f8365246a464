"""Gives every host the checkpoints that the job's library writes, so that the job's own code can resume from them.

Each host's part is copied to the next host while training goes on. Before a restart, the parts are put together.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from trainwire._agent.protocol import requests
from trainwire._agent.protocol.events import JobCheckpoint, Saving
from trainwire._agent.protocol.requests import CheckpointFiles
from trainwire._background import InOrder, Notify
from trainwire._supervisor.agents import Agents, CallError
from trainwire._supervisor.checkpoints.transfer import FileTransfer

_SHARE_OF_TIME = 0.1  # in which copies may compete with the gradients for the network
_ALLOWANCE_S = 5.0
_GENERATORS = b"rng_state"  # Transformers resumes without these files


@dataclass(eq=False)
class _Saved:
    checkpoint: JobCheckpoint
    nodes: list[str]  # of the attempt's hosts, with rank 0's first
    paths: dict[str, bytes] = field(default_factory=dict)  # by node, as its workers have it
    done: set[int] = field(default_factory=set)  # ranks
    best: tuple[bytes, ...] = ()
    is_whole: bool = False
    parts: dict[str, CheckpointFiles] = field(default_factory=dict)  # by node, the files that no earlier one has
    copies: dict[str, tuple[str, str]] = field(default_factory=dict)  # of a node's part: another node, and a folder
    complete_on: set[str] = field(default_factory=set)
    placed_on: set[str] = field(default_factory=set)
    path: bytes = b""  # as the driver would have it, once a host has said
    is_file: bool = False


class JobCheckpoints:
    """It lasts through a run's attempts. One thread of its own does all that blocks."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._work = InOrder()
        self._open: dict[tuple[bytes, int], _Saved] = {}  # by name and step
        self._whole: list[_Saved] = []  # oldest first
        self._began, self._copying_s = time.monotonic(), 0.0
        self._has_warned = False

    def hear(self, rank: int, event: Saving, agents: Agents, transfer: FileTransfer) -> None:
        hosts = _Hosts(agents, transfer)
        node, size = hosts.nodes[agents.host_of_rank[rank]], len(agents.host_of_rank)
        nodes = list(dict.fromkeys(hosts.nodes[host] for host in agents.host_of_rank))
        key = (os.path.basename(event.checkpoint.path), event.checkpoint.step)
        saved = self._open.setdefault(key, _Saved(event.checkpoint, nodes))
        saved.paths[node] = event.checkpoint.path
        if event.is_done:
            saved.done.add(rank)
            saved.best = event.best if rank == 0 else saved.best
        if len(saved.done) == size:
            del self._open[key]
            self._whole = [one for one in self._whole if one.paths.get(node) != saved.paths[node]] + [saved]
            self._work.submit(lambda: self._copy_parts(saved, hosts))

    def hand_out(self, agents: Agents, transfer: FileTransfer) -> dict[int, JobCheckpoint]:
        """Before a restart. Returns the newest that is whole, by host. It blocks, and raises CallError."""
        if not (self._open or self._whole):
            return {}
        found: dict[int, JobCheckpoint] = self._work.submit(lambda: self._hand_out(_Hosts(agents, transfer))).result()
        return found

    def _copy_parts(self, saved: _Saved, hosts: _Hosts) -> None:
        began = time.monotonic()
        with contextlib.suppress(OSError, CallError):  # the attempt has ended
            self._describe(saved, hosts)
            is_affordable = self._copying_s < _ALLOWANCE_S + _SHARE_OF_TIME * (began - self._began)
            if not (is_affordable and saved in self._needed()):
                return
            for node, part in saved.parts.items():
                other = hosts.nodes[(hosts.nodes.index(node) + 1) % len(hosts.nodes)]
                if not saved.complete_on - {node} and other != node:
                    self._copy_part(saved, part, node, other, hosts)
            self._drop_others(hosts)
        self._copying_s += time.monotonic() - began

    def _copy_part(self, saved: _Saved, part: CheckpointFiles, node: str, other: str, hosts: _Hosts) -> None:
        if hosts.has_room(other, part):
            saved.copies[node] = (other, hosts.copy(node, part.here, other))
        elif not self._has_warned:
            self._has_warned = True
            self._notify(
                f"warning: {hosts.name(other)} has no room in its temporary folder for a copy of {_name(saved)}"
            )

    def _describe(self, saved: _Saved, hosts: _Hosts) -> None:
        """While its files are as the job has left them."""
        if saved.path:
            return
        found = {node: hosts.describe(node, saved.paths[node]) for node in saved.nodes if node in hosts.nodes}
        if not (first := next(iter(found.values()), None)):
            return
        seen: dict[bytes, tuple[int, int]] = {}
        for node, files in found.items():
            own = {name: facts for name, facts in files.files.items() if name not in seen}
            if own and (node == saved.nodes[0] or not files.is_file):
                saved.parts[node], seen = replace(files, files=own), seen | own
        saved.path, saved.is_file = first.path, first.is_file
        saved.is_whole = bool(seen) and (len(found) == len(saved.nodes) or saved.is_file or _is_one_hosts(saved))
        # A file of the same name and size may be an older one, as `last.ckpt` is.
        saved.complete_on = {
            node
            for node, files in found.items()
            if (files.files == seen if saved.is_file else files.files.keys() >= seen.keys())
        }

    def _needed(self) -> list[_Saved]:
        newest = self._whole[-1:]
        best = [one for one in self._whole[:-1] if one.paths.get(one.nodes[0]) in newest[0].best]
        return best + newest

    def _drop_others(self, hosts: _Hosts) -> None:
        """Their copies, and what was placed of those that the job has deleted since."""
        for saved in [one for one in self._whole if one not in self._needed()]:
            for node, folder in saved.copies.values():
                hosts.remove(node, folder)
            saved.copies.clear()
            if saved.placed_on and hosts.describe(hosts.first, saved.path).files:
                continue
            for node in saved.placed_on & set(hosts.nodes):
                hosts.withdraw(node, saved.path, keeps_files=False)
            self._whole = [one for one in self._whole if one is not saved]

    def _hand_out(self, hosts: _Hosts) -> dict[int, JobCheckpoint]:
        while self._open:
            half = self._open.popitem()[1]
            for node in half.paths.keys() & set(hosts.nodes):
                hosts.withdraw(node, half.paths[node], keeps_files=False)
        while self._whole:
            *best, newest = self._needed()
            for saved in best:
                self._place(saved, hosts)
            if self._place(newest, hosts):
                paths = {host: hosts.describe(node, newest.path).here for host, node in enumerate(hosts.nodes)}
                return {host: replace(newest.checkpoint, path=path) for host, path in paths.items()}
            self._whole.pop()
            self._notify(f"warning: {_name(newest)} is not used, since a part of it is lost")
            for node in newest.paths.keys() & set(hosts.nodes):
                hosts.withdraw(node, newest.paths[node], keeps_files=True)
        return {}

    def _place(self, saved: _Saved, hosts: _Hosts) -> bool:
        """Returns whether every host has it now."""
        self._describe(saved, hosts)
        if not saved.is_whole:
            return False
        has = {node: hosts.describe(node, saved.path) for node in hosts.nodes}
        sources = {owner: next(_sources(saved, owner, has, hosts), None) for owner in saved.parts}
        for owner in [owner for owner, source in sources.items() if not source]:
            if not all(name.startswith(_GENERATORS) for name in saved.parts.pop(owner).files):
                saved.is_whole = False
                return False
        for node in hosts.nodes:
            is_trusted = not saved.is_file or node in saved.complete_on
            lacking = {
                source: [name for name in part.files if not (is_trusted and _has(has[node], part, name))]
                for owner, part in saved.parts.items()
                if (source := sources[owner])
            }
            if lacking := {source: names for source, names in lacking.items() if names}:
                self._notify(f"giving {hosts.name(node)} the job's {_name(saved)}")
                hosts.place(node, saved.path, saved.is_file, lacking)
                saved.placed_on.add(node)
            saved.complete_on.add(node)
        return True


def _sources(saved: _Saved, owner: str, has: dict[str, CheckpointFiles], hosts: _Hosts) -> Iterator[tuple[str, bytes]]:
    """The nodes and folders that hold that node's part."""
    part = saved.parts[owner]
    places = [(node, has[node]) for node in has if node == owner or node in saved.complete_on]
    if (copy := saved.copies.get(owner)) and copy[0] in has:
        places.append((copy[0], hosts.describe(copy[0], os.fsencode(copy[1]))))
    return ((node, files.here) for node, files in places if all(_has(files, part, name) for name in part.files))


def _has(files: CheckpointFiles, part: CheckpointFiles, name: bytes) -> bool:
    return name in files.files and files.files[name][0] == part.files[name][0]


def _is_one_hosts(saved: _Saved) -> bool:
    """Whether rank 0's host has all but the other ranks' generators, as under DDP."""
    first = saved.parts.get(saved.nodes[0])
    return first is not None and b"optimizer.pt" in first.files


def _name(saved: _Saved) -> str:
    return os.fsdecode(os.path.basename(saved.checkpoint.path))


class _Hosts:
    """An attempt's hosts, by the ids of their nodes."""

    def __init__(self, agents: Agents, transfer: FileTransfer) -> None:
        self.nodes = [host.node.id for host in agents.hosts]
        self.first = self.nodes[agents.host_of_rank[0]]
        self._agents = agents
        self._transfer = transfer

    def name(self, node: str) -> str:
        return self._agents.names[self.nodes.index(node)]

    def describe(self, node: str, path: bytes) -> CheckpointFiles:
        found: CheckpointFiles = self._agents.call(
            self.nodes.index(node), requests.DescribeCheckpoint(path), CheckpointFiles
        )
        return found

    def has_room(self, node: str, part: CheckpointFiles) -> bool:
        free = self._agents.call(self.nodes.index(node), requests.MeasureRoom(os.fsencode(self._store(node))), int)
        return bool(2 * sum(size for size, _ in part.files.values()) < free)

    def copy(self, node: str, folder: bytes, other: str) -> str:
        """Returns where it lies on the other."""
        target = f"{self._store(other)}/{secrets.token_hex(4)}"
        return self._transfer.copy_between(self.nodes.index(node), folder, self.nodes.index(other), target)

    def place(self, node: str, path: bytes, is_file: bool, sources: dict[tuple[str, bytes], list[bytes]]) -> None:
        copies = {source: self.copy(*source, node) for source in sources if source[0] != node}
        folders = [(os.fsencode(copies.get(source, source[1])), names) for source, names in sources.items()]
        self._await(node, requests.PlaceCheckpoint(secrets.token_bytes(), path, is_file, folders))
        for folder in copies.values():
            self.remove(node, folder)

    def withdraw(self, node: str, path: bytes, keeps_files: bool) -> None:
        self._await(node, requests.WithdrawCheckpoint(secrets.token_bytes(), path, keeps_files))

    def remove(self, node: str, folder: str) -> None:
        if node in self.nodes:
            self._agents.call(self.nodes.index(node), requests.RemoveFolder(os.fsencode(folder)))

    def _await(self, node: str, request: requests.Request) -> None:
        self._agents.call_until_done(self.nodes.index(node), request)

    def _store(self, node: str) -> str:
        """Beside the inbox, which is emptied after each attempt."""
        return f"{self._transfer.inboxes[self.nodes.index(node)]}-of-job"
