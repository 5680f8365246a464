"""Sends a run's snapshot to the hosts that do not see its folder, and says what they will find."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import secrets
import shlex
import site
import socket
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace

from trainwire._agent.protocol import requests
from trainwire._agent.protocol.project import (
    MARKER_PREFIX,
    TEXT_BYTES,
    Needed,
    ProjectEntry,
    ProjectManifest,
    WorkspaceLayout,
)
from trainwire._agent.worker.edits import Edit, ProjectFiles
from trainwire._background import Notify, in_background
from trainwire._net.explain.words import printable
from trainwire._run.storage.files import checksum_of
from trainwire._run.view.words import size as size_words
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.checkpoints.transfer import FileTransfer
from trainwire._supervisor.project import listing as rules
from trainwire._supervisor.project.snapshot import QUOTED, ProjectSnapshot, Selection

SCRIPT_SUFFIX = "-script"  # of the workspace for a script that lies outside the project
_MAX_COMPARED = 500  # of each folder, so that a host's first message holds them
_MENTIONED_FROM_BYTES = 100 << 20


class Project:
    """The working directory and, where the script lies elsewhere, the modules beside it. Its calls block."""

    def __init__(
        self,
        script_folder: str | None,
        place: str,
        notify: Notify,
        is_on_fast_network: bool,
        had_shared_copy: bool,
        selection: Selection | None = None,
    ) -> None:
        """`place`: the run directory. `had_shared_copy`: the run may have begun before runs had snapshots."""
        self.root = Path.cwd()
        self.place = place
        self.workspace = workspace_name(place)
        self.sent_to: set[str] = set()  # nodes
        self.selection = selection or Selection()
        self._script_folder = _folder_of_code(script_folder)
        self._launch = secrets.token_hex(8)
        self._had_shared_copy = had_shared_copy
        self._notify = notify
        self._said: set[str] = set()
        self._stale: list[tuple[ProjectSnapshot, str, str, str]] = []  # a host's own folder, a name in it, its digest
        self._limit_bytes = ignored_limit(is_on_fast_network)
        self._taking: Future[list[ProjectSnapshot]] | None = None

    def take_snapshot(self) -> Future[list[ProjectSnapshot]]:
        """In the background, and only once."""
        self._taking = self._taking or in_background(self._take, self._limit_bytes)
        return self._taking

    @property
    def snapshots(self) -> list[ProjectSnapshot]:
        return self.take_snapshot().result()

    @property
    def is_unlike_folder(self) -> bool:
        """If so, even a host that sees the folder needs the snapshot."""
        return bool(self.selection.own_code and self.snapshots[0].restored)

    def words(self) -> set[str]:
        """With those of a notebook's cells."""
        cells = vars(sys.modules["__main__"]).get("In") if "IPython" in sys.modules else None
        typed = QUOTED.findall("\n".join(map(str, cells)).encode(errors="replace")) if isinstance(cells, list) else []
        return {word.decode() for word in typed}.union(*(snapshot.words for snapshot in self.snapshots))

    def sources(self) -> requests.Sources:
        root, installed = self._script_folder, (sys.prefix, sys.base_prefix, site.getusersitepackages())

        def is_users(path: str) -> bool:
            return not any(Path(path).is_relative_to(one) for one in installed if not root.is_relative_to(one))

        entries = [os.path.abspath(entry) for entry in sys.path]
        entries += [str(folder) for folder in _editable_installs() if folder.is_relative_to(self.root)]
        others = [os.fsencode(entry) for entry in entries if is_users(entry) and entry != str(root)]
        return requests.Sources(os.fsencode(root), others)

    def send(self, agents: Agents, transfer: FileTransfer) -> None:
        if not self._hosts_without(agents, self.root) and self._script_folder.is_relative_to(self.root):
            return  # with no wait for the snapshot, which a shared file system makes slow
        for index, snapshot in enumerate(self.snapshots):
            if hosts := self._hosts_without(agents, snapshot.root):
                self._send(snapshot, self.workspace + (SCRIPT_SUFFIX if index else ""), agents, transfer, hosts)
                self.sent_to |= {agents.hosts[host].node.id for host in hosts if not index}

    def files_for_workers(self, written_by_job: Collection[bytes], is_restart: bool) -> ProjectFiles:
        watched: set[str] = set()
        versions = [one for one in self._stale if os.fsencode(os.path.join(*one[1:3])) not in written_by_job]
        for snapshot in self.snapshots:
            watched |= {str(snapshot.root / name) for name in snapshot.texts if not name.endswith(".py")}
            if edited := dict(snapshot.edits(written_by_job) if is_restart else ()):
                versions += [(snapshot, str(snapshot.root), name, digest) for name, digest in edited.items()]
                self._say(f"the run keeps to its own {_names(edited)}, without the edits made since it began")
        edits: dict[str, Edit] = {}
        for snapshot, folder, name, digest in versions:
            edit = edits.get(path := os.path.join(folder, name), Edit(snapshot.texts[name], frozenset()))
            edits[path] = Edit(edit.original, edit.digests | {digest})
        return ProjectFiles(frozenset(watched), edits)

    def _take(self, max_ignored_bytes: int) -> list[ProjectSnapshot]:
        snapshots = [self.selection.snapshot(self.root, max_ignored_bytes)]
        inside = snapshots[0].listing.entries.get(os.path.relpath(self._script_folder, self.root))
        is_listed = self._script_folder == self.root or (inside and inside.kind == "folder")
        if not is_listed and self._script_folder.is_dir():
            snapshots.append(ProjectSnapshot(rules.list_modules(self._script_folder)))
        return snapshots

    def _hosts_without(self, agents: Agents, root: Path) -> list[int]:
        """Only a new file proves that a host sees this very folder. Where none can be made, contents decide."""
        marker = root / f"{MARKER_PREFIX}{secrets.token_hex(8)}"
        try:
            with contextlib.suppress(OSError):
                marker.touch()
            question = requests.FindProject(os.fsencode(root), "" if self.is_unlike_folder else marker.name)
            found = agents.call_all(dict.fromkeys(range(len(agents.hosts)), question), bool)
        finally:
            with contextlib.suppress(OSError):
                marker.unlink()
        return [host for host, is_there in found.items() if not is_there]

    def _send(
        self, snapshot: ProjectSnapshot, name: str, agents: Agents, transfer: FileTransfer, hosts: list[int]
    ) -> None:
        root, home, entries = snapshot.root, Path.home().resolve(), snapshot.entries()
        shared_copy = f"{root.name}-{_short_digest(f'{socket.gethostname()}:{root}')}" if self._had_shared_copy else ""
        in_home = os.fsencode(root.relative_to(home)) if root.is_relative_to(home) else None
        manifest = ProjectManifest(os.fsencode(root), in_home, name, self._launch, entries, os.fsencode(shared_copy))
        needed = agents.call_all(dict.fromkeys(hosts, requests.OpenWorkspace(manifest)), Needed)
        left_over, ignored = snapshot.judge_extra(name for one in needed.values() for name in one.extra)
        if left_over:
            manifest = replace(manifest, hidden=list(map(os.fsencode, left_over)))
            needed = agents.call_all(dict.fromkeys(hosts, requests.OpenWorkspace(manifest)), Needed)

        sizes = {entry.digest: entry.size for entry in entries}

        def send(host: int) -> None:
            if (size := sum(sizes[digest] for digest in needed[host].digests)) >= _MENTIONED_FROM_BYTES:
                self._notify(printable(f"sending {size_words(size)} to {agents.names[host]}"))
            pieces = snapshot.pieces(entries, needed[host].digests)
            transfer.send_through_agent(host, pieces, os.fsdecode(needed[host].inbox))

        for sending in [in_background(send, host) for host in hosts]:
            sending.result()
        layouts = agents.call_all(dict.fromkeys(hosts, requests.FillWorkspace(manifest.root)), WorkspaceLayout)
        for host, layout in layouts.items():
            stale = ((os.fsdecode(path), digest) for path, digest in layout.stale)
            self._stale += [(snapshot, os.fsdecode(layout.own), *one) for one in stale if one[0] in snapshot.texts]
            layout.differing += [path for path in needed[host].extra if os.fsdecode(path) in ignored]
        self._report(snapshot, entries, layouts, agents)
        if left_over:
            self._say(f"the job does not see {_names(left_over)}, which only a host's own folder has")

    def _report(
        self,
        snapshot: ProjectSnapshot,
        entries: Sequence[ProjectEntry],
        layouts: Mapping[int, WorkspaceLayout],
        agents: Agents,
    ) -> None:
        for prefix, remarks in (("", _remarks), ("warning: ", _warnings)):
            hosts: dict[str, list[int]] = defaultdict(list)
            for host, layout in layouts.items():
                for text in remarks(snapshot.listing, layout):
                    hosts[text].append(host)
            for text, those in hosts.items():
                self._say(f"{prefix}on {agents.names.of(those)}, {text}")
        private = _outermost([one.name for one in entries if one.is_private], snapshot.listing.ignored)
        if private and any(layout.folder != layout.own for layout in layouts.values()):
            self._say(f"sent privately, and removed when the run ends: {_names(private, most=20)}")
        if snapshot.withheld:
            self._say(f"not sent, since keys and credentials never are: {_names(snapshot.withheld, most=20)}")

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._notify(printable(text))


def workspace_name(place: str) -> str:
    name = re.sub(r"[^\w.-]+", "-", Path(place).name, flags=re.ASCII)[:100]
    return f"{name}-{_short_digest(place)}"


def ignored_limit(is_on_fast_network: bool) -> int:
    return rules.MAX_BYTES if is_on_fast_network else rules.MAX_IGNORED_BYTES


def why_not_sent(listing: rules.Listing, name: str) -> str:
    if listing.entries[name].kind == "link":
        return "what the link leads to is not sent"
    if name in listing.ignored:
        return "git ignores it, and it is too large to send privately"
    return f"at most {rules.MAX_BYTES >> 20} MiB and {rules.MAX_FILES:,} files are sent"


def _remarks(listing: rules.Listing, layout: WorkspaceLayout) -> Iterator[str]:
    folder, own = os.fsdecode(layout.folder), os.fsdecode(layout.own)
    if folder != own:
        rest = f", with links to the rest of {own}" if own else ""
        yield f"the job works in a snapshot of {listing.root}{rest}. That is {folder}"
    elif own != str(listing.root):
        yield f"the job works in {own}, which has the same files"
    if layout.kept:
        yield f"the job finds {_names(layout.kept)} as it left it, and not as it is here"
    if layout.set_aside:
        yield f"files that were changed both there and here are kept as {_names(layout.set_aside)}"


def _warnings(listing: rules.Listing, layout: WorkspaceLayout) -> Iterator[str]:
    place = os.fsdecode(layout.own) or listing.root
    reasons: dict[str, list[str]] = defaultdict(list)
    for name in map(os.fsdecode, layout.lacking):
        reasons[why_not_sent(listing, name)].append(name)
    for reason, names in reasons.items():
        targets = {name: os.fsdecode(listing.entries[name].target) for name in names}
        shown = [f"{name} -> {target}" if target else name for name, target in targets.items()]
        text = f"the job lacks {_names(shown)}: {reason}."
        if largest := rules.largest_files(listing.root, [name for name in names if not targets[name]])[:3]:
            text += f" The largest: {', '.join(f'{name} ({size_words(size)})' for size, name in largest)}."
        yield f"{text} If it needs that, add --include {shlex.quote(min(names))}, or put it in {place} there."
    if layout.differing:
        yield f"the job gets the host's own {_names(layout.differing)}, and not what is here"
    _, *arguments = [*itertools.dropwhile(lambda word: not word.endswith(".py"), sys.argv[1:])] or [""]  # a script's
    paths = (word.partition("=")[2] or word for word in arguments)
    inside = {os.path.relpath(path, listing.root): path for path in paths if path.startswith(f"{listing.root}/")}
    if not layout.has_root and (absent := inside.keys() & listing.entries.keys()):
        yield f"there is no {inside[min(absent)]}, which the command names. Write {min(absent)}."


def _outermost(names: Sequence[str], ignored: Collection[str]) -> set[str]:
    """An ignored folder stands for its files."""
    return {next((f"{one}/" for one in Path(name).parents[::-1] if str(one) in ignored), name) for name in names}


def _names(names: Collection[str] | Collection[bytes], most: int = 5) -> str:
    ordered = sorted(map(os.fsdecode, names), key=lambda name: (name.count("/"), name))
    return ", ".join(ordered[:most]) + (f" and {len(ordered) - most} more" if len(ordered) > most else "")


def code_checksums(script_folder: str | None) -> dict[str, int]:
    """By name, for hosts that each run their own copy. It is quick, and so leaves out what lies deep."""
    checksums = {}
    for root in dict.fromkeys([Path.cwd(), _folder_of_code(script_folder)]):
        for path in itertools.islice(rules.list_shallow_code(root), _MAX_COMPARED):
            with contextlib.suppress(OSError):
                if path.is_file() and path.stat().st_size <= TEXT_BYTES:
                    checksums[str(path.relative_to(root))] = checksum_of(path)
    return checksums


def _folder_of_code(script_folder: str | None) -> Path:
    if script_folder:
        return Path(script_folder)
    main = sys.modules["__main__"]
    is_script = getattr(main, "__file__", None) and main.__spec__ is None
    return Path(str(main.__file__)).resolve().parent if is_script else Path.cwd()


def _editable_installs() -> Iterator[Path]:
    """setuptools keeps a package that lies in the project's top folder out of sys.path, and maps it instead."""
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable___"):
            yield from (Path(path).parent for path in getattr(module, "MAPPING", {}).values())


def _short_digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]
