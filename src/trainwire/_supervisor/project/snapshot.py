"""A run's own version of the folder that it was started from. Hosts that do not see that folder are sent it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import re
import secrets
import site
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace

from trainwire._agent.protocol import requests
from trainwire._agent.protocol.project import (
    CODE_SUFFIXES,
    TEXT_BYTES,
    Needed,
    ProjectEntry,
    ProjectManifest,
    WorkspaceLayout,
    digest_of,
)
from trainwire._agent.worker.edits import Edit, ProjectFiles
from trainwire._background import Notify, in_background
from trainwire._net.explain.words import printable
from trainwire._run.storage.files import Piece, checksum_of, file_pieces
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.checkpoints.transfer import FileTransfer
from trainwire._supervisor.project import listing as rules

_TEXTS_IN_ALL_BYTES = 64 << 20
_MAX_OTHER_TEXTS = 2000  # beside the code; more would be a data set
_MAX_COMPARED = 500  # of each folder, so that a host's first message holds them
_QUOTED = re.compile(rb"""["']([\w./-]{1,100})(?=["'])""")
_IN_SETTINGS = re.compile(rb"\$\{?(?:(?:oc\.)?env: *)?(\w+)|([\w-]+\.(?:json|txt))\b")


class ProjectSnapshot:
    """It holds code and settings as they were at the start. Other files are read when a host needs them."""

    def __init__(self, listing: rules.Listing) -> None:
        self.listing = listing
        self.root = listing.root
        self.texts: dict[str, bytes] = {}
        self.withheld = set(listing.credentials)
        self._described: dict[str, tuple[tuple[int, int], ProjectEntry]] = {}
        self._describing = threading.Lock()  # spares are made ready side by side
        small = [one for one in listing.entries.values() if one.kind == "file" and one.size <= TEXT_BYTES]
        others = sorted((one for one in small if not one.is_code and rules.is_text(one.name)), key=_depth)
        size = 0
        for entry in [*(one for one in small if one.is_code), *others[:_MAX_OTHER_TEXTS]]:
            if (size := size + entry.size) <= _TEXTS_IN_ALL_BYTES:
                with contextlib.suppress(OSError):
                    self.texts[entry.name] = (self.root / entry.name).read_bytes()

    def entries(self) -> list[ProjectEntry]:
        """What hosts are told: with digests, and without private keys."""
        described = []
        with self._describing:
            for _, entry in sorted(self.listing.entries.items()):
                with contextlib.suppress(OSError):  # it has gone since
                    described.append(self._describe(entry) if entry.kind == "file" else entry)
        return [entry for entry in described if entry.name not in self.withheld]

    @functools.cached_property
    def words(self) -> set[str]:
        """The names of variables and files that the code may use, among much else."""
        found: set[bytes] = set()
        for name, text in self.texts.items():
            if name.endswith(".py"):
                found.update(_QUOTED.findall(text))
            elif name.endswith(CODE_SUFFIXES):
                found.update(map(b"".join, _IN_SETTINGS.findall(text)))
        return {os.path.basename(word.decode()) for word in found}

    def pieces(self, entries: Sequence[ProjectEntry], digests: Iterable[str]) -> Iterator[Piece]:
        """Of files that were alike, one is taken that still is: a log may have been as empty as `__init__.py`."""
        alike: dict[str, list[str]] = defaultdict(list)
        for entry in entries:
            alike[entry.digest].append(entry.name)
        for digest in digests:
            name = next(filter(self._is_as_described, alike[digest]), alike[digest][0])
            if name in self.texts:
                yield Piece(digest.encode(), data=self.texts[name])
            else:
                with contextlib.suppress(FileNotFoundError):  # as when another run here drops an old checkpoint
                    yield from file_pieces(self.root / name, digest.encode())

    def judge_extra(self, extra: Iterable[bytes]) -> tuple[set[str], set[str]]:
        """Of code that only hosts have: what is left over from another version, and what git expects each to have."""
        names = {name for name in map(os.fsdecode, extra) if not rules.may_be_secret(name)}
        names = {name for name in names if not os.path.lexists(self.root / name) or f"{name}.py" in self.texts}
        ignored = rules.ignored_among(self.root, sorted(names)) if names else set()
        return names - ignored, ignored

    def edits(self, written_by_job: Collection[bytes]) -> Iterator[tuple[str, str]]:
        """Each name, with the digest that the file has now."""
        for name, original in self.texts.items():
            path = self.root / name
            with contextlib.suppress(OSError):
                if path.stat().st_size > 2 * TEXT_BYTES or os.fsencode(path) in written_by_job:
                    continue
                now = path.read_bytes()
                has_more_lines = now.startswith(original) and original[-1:] in (b"", b"\n", b"\r")
                is_log = has_more_lines and not self.listing.entries[name].is_code
                if now != original and not is_log:
                    yield name, hashlib.sha256(now).hexdigest()

    def _is_as_described(self, name: str) -> bool:
        with contextlib.suppress(OSError):
            return name in self.texts or self._described[name][0] == _state((self.root / name).stat())
        return False

    def _describe(self, entry: ProjectEntry) -> ProjectEntry:
        path, text = self.root / entry.name, self.texts.get(entry.name)
        if text is None:
            status = path.stat()
            state, entry = _state(status), replace(entry, mtime_s=int(status.st_mtime))
        else:
            state = (len(text), 0)
        if entry.name not in self._described or self._described[entry.name][0] != state:
            if text is None and state[0] <= TEXT_BYTES:
                text = path.read_bytes()
            if text and rules.holds_private_key(text):
                if entry.name.endswith(".py"):  # the job cannot run without it
                    entry = replace(entry, is_private=True)
                else:
                    self.withheld.add(entry.name)
            digest = digest_of(path) if text is None else hashlib.sha256(text).hexdigest()
            self._described[entry.name] = (state, replace(entry, size=state[0], digest=digest))
        return self._described[entry.name][1]


def _state(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_ctime_ns


def _depth(entry: ProjectEntry) -> int:
    return entry.path.count(b"/")


class Project:
    """The working directory and, where the script lies elsewhere, the modules beside it. Its calls block."""

    def __init__(
        self, script_folder: str | None, place: str, notify: Notify, is_on_fast_network: bool, had_shared_copy: bool
    ) -> None:
        """`place`: the run directory. `had_shared_copy`: the run may have begun before runs had snapshots."""
        self._cwd = Path.cwd()
        self._script_folder = _folder_of_code(script_folder)
        name = re.sub(r"[^\w.-]+", "-", Path(place).name, flags=re.ASCII)[:100]
        self._workspace = f"{name}-{_short_digest(place)}"
        self._launch = secrets.token_hex(8)
        self._had_shared_copy = had_shared_copy
        self._notify = notify
        self._said: set[str] = set()
        self._stale: list[tuple[ProjectSnapshot, str, str, str]] = []  # a host's own folder, a name in it, its digest
        self._limit_bytes = rules.MAX_BYTES if is_on_fast_network else rules.MAX_IGNORED_BYTES
        self._taking: Future[list[ProjectSnapshot]] | None = None

    def take_snapshot(self) -> Future[list[ProjectSnapshot]]:
        """In the background, and only once."""
        self._taking = self._taking or in_background(self._take, self._limit_bytes)
        return self._taking

    @property
    def snapshots(self) -> list[ProjectSnapshot]:
        return self.take_snapshot().result()

    def words(self) -> set[str]:
        """With those of a notebook's cells."""
        cells = vars(sys.modules["__main__"]).get("In") if "IPython" in sys.modules else None
        typed = _QUOTED.findall("\n".join(map(str, cells)).encode(errors="replace")) if isinstance(cells, list) else []
        return {word.decode() for word in typed}.union(*(snapshot.words for snapshot in self.snapshots))

    def sources(self) -> requests.Sources:
        root, installed = self._script_folder, (sys.prefix, sys.base_prefix, site.getusersitepackages())

        def is_users(path: str) -> bool:
            return not any(Path(path).is_relative_to(one) for one in installed if not root.is_relative_to(one))

        entries = [os.path.abspath(entry) for entry in sys.path]
        entries += [str(folder) for folder in _editable_installs() if folder.is_relative_to(self._cwd)]
        others = [os.fsencode(entry) for entry in entries if is_users(entry) and entry != str(root)]
        return requests.Sources(os.fsencode(root), others)

    def send(self, agents: Agents, transfer: FileTransfer) -> None:
        if not self._hosts_without(agents, self._cwd) and self._script_folder.is_relative_to(self._cwd):
            return  # with no wait for the snapshot, which a shared file system makes slow
        for index, snapshot in enumerate(self.snapshots):
            if hosts := self._hosts_without(agents, snapshot.root):
                self._send(snapshot, self._workspace + ("-script" if index else ""), agents, transfer, hosts)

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
        listings = [rules.list_project(self._cwd, max_ignored_bytes)]
        inside = listings[0].entries.get(os.path.relpath(self._script_folder, self._cwd))
        is_listed = self._script_folder == self._cwd or (inside and inside.kind == "folder")
        if not is_listed and self._script_folder.is_dir():
            listings.append(rules.list_modules(self._script_folder))
        return list(map(ProjectSnapshot, listings))

    def _hosts_without(self, agents: Agents, root: Path) -> list[int]:
        """Only a new file proves that a host sees this very folder. Where none can be made, contents decide."""
        marker = root / f"{rules.MARKER_PREFIX}{secrets.token_hex(8)}"
        try:
            with contextlib.suppress(OSError):
                marker.touch()
            question = requests.FindProject(os.fsencode(root), marker.name)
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

        def send(host: int) -> None:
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


def _remarks(listing: rules.Listing, layout: WorkspaceLayout) -> Iterator[str]:
    folder, own = os.fsdecode(layout.folder), os.fsdecode(layout.own)
    if folder != own:
        rest = f", with links to the rest of {own}" if own else ""
        yield f"the job works in a snapshot of {listing.root}{rest}. What it writes stays in {folder}"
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
        if listing.entries[name].kind == "link":
            reasons["what the link leads to is not sent"].append(
                f"{name} -> {os.fsdecode(listing.entries[name].target)}"
            )
        elif name in listing.ignored:
            reasons["git ignores it, and it is too large to send privately"].append(name)
        else:
            reasons[f"at most {rules.MAX_BYTES >> 20} MiB and {rules.MAX_FILES:,} files are sent"].append(name)
    for reason, names in reasons.items():
        yield f"the job lacks {_names(names)}: {reason}. If it needs that, put it in {place} there."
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
