"""Decides which files of a folder a run takes: all that `python train.py` would see, as far as it can be sent."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from msgspec.structs import replace

from trainwire._agent.protocol.project import CODE_SUFFIXES, ProjectEntry, never_travels
from trainwire._run.storage.files import mode_of

MAX_FILES = 10_000
MAX_BYTES = 500 << 20
MAX_IGNORED_BYTES = 1 << 20  # of one file or folder that git ignores
_IGNORED_IN_ALL = 8  # times that
_MAX_VISITED = 50_000
_GLANCE = 100  # at each further folder, which is enough to find code
_TOO_MANY: list[str] = []  # stands for the contents of a folder that was not read to its end
_GIT_S = 30
_CODE = frozenset(CODE_SUFFIXES)
_CODE_IF_TRACKED = frozenset({".json", ".txt"})  # jobs write these too
_PRIVATE = re.compile(r"\.env(rc|\..*)?|.*\.env|\.?secrets?\.\w+")
_NAMED_AS_SECRET = re.compile(
    r"(^|/)\.?secrets/|\.key$"
    r"|(^|[/._-])(credentials?|secrets?|token|api[-_]?keys?|passwords?)(\.(json|txt|csv|ya?ml|toml|ini|cfg))?$",
    re.IGNORECASE,
)
_CREDENTIALS = re.compile(
    r"""(^|/)(
        \.(ssh|gnupg|aws|azure|kube|docker|oci|kaggle|password-store|huggingface/token)(/.*)?
        | \.config/(gcloud|gh|rclone)(/.*)?
        | huggingface/(token|stored_tokens)
        | [._]netrc
        | \.(git-credentials|pgpass|pypirc|npmrc|s3cfg|boto|vault-token|databrickscfg|dockercfg|modal\.toml)
        | kubeconfig(\.ya?ml)? | kaggle\.json | rclone\.conf | application_default_credentials\.json
        | id_(rsa|dsa|ecdsa|ed25519)(_sk)?
        | [^/]*\.(p12|pfx|jks|kdbx|keytab|ppk)
    )$""",
    re.VERBOSE,
)
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----[\s\S]{0,200}?[A-Za-z0-9+/]{40}"
    rb"|PuTTY-User-Key-File-\d:|AGE-SECRET-KEY-1[A-Z0-9]{50}|client-key-data: *[A-Za-z0-9+/]{40}"
)


@dataclass
class Listing:
    root: Path
    entries: dict[str, ProjectEntry] = field(default_factory=dict)  # the files have no digests yet
    credentials: list[str] = field(default_factory=list)  # known by their names, and not among the entries
    ignored: set[str] = field(default_factory=set)
    tracked: frozenset[str] = frozenset()
    commit: str = ""


def list_project(root: Path, max_ignored_bytes: int = MAX_IGNORED_BYTES) -> Listing:
    home = Path.home().resolve()
    if root in home.parents:  # as in a container that starts in /
        return list_modules(root)
    with contextlib.closing(_Git(root)) as git:
        walk = _Walk(Listing(root, tracked=git.tracked, commit=git.commit), git, is_home=root == home)
        fits = walk.choose(max_ignored_bytes)
    if fits or root != home:
        return walk.listing
    # Most of a large home folder has nothing to do with the job.
    listing = list_modules(root)
    others = (name for name in walk.listing.entries if "/" not in name and name not in listing.entries)
    listing.entries |= {name: _left_out(walk.listing.entries[name]) for name in others}
    return listing


def add_included(listing: Listing, names: Sequence[str]) -> None:
    """Whatever their size, and through a link. That git ignores them makes them no secret, so hosts may keep them."""
    for top in names:
        for folder in _above(top):
            if (known := listing.entries.get(folder)) and known.kind == "folder":
                continue
            listing.entries[folder] = ProjectEntry(os.fsencode(folder), "folder", 0o755)
            for name, _ in _scan(listing, folder):
                if entry := _entry(listing, name):
                    listing.entries.setdefault(name, _left_out(entry))
        waiting = [top]
        while waiting:
            name = waiting.pop()
            if (listing.root / name).is_dir() and (name == top or not (listing.root / name).is_symlink()):
                listing.entries[name] = ProjectEntry(os.fsencode(name), "folder", mode_of(listing.root / name))
                waiting += [child for child, _ in _scan(listing, name)]
            elif entry := _entry(listing, name):
                listing.entries[name] = replace(entry, is_private=may_be_secret(name))
            listing.ignored.discard(name)


def included_names(root: Path, typed: Iterable[str]) -> list[str]:
    """Of paths and patterns. Raises ValueError."""
    names = []
    for pattern in typed:
        paths = [pattern] if os.path.exists(pattern) else sorted(glob.glob(os.path.expanduser(pattern), recursive=True))
        if not paths:
            raise ValueError(f"--include {pattern}: there is no such file or folder.")
        for name in (os.path.relpath(path, root) for path in paths):
            if name.partition(os.sep)[0] == os.pardir:
                raise ValueError(
                    f"--include {pattern}: it lies outside {root}. Link to it from there, and name the link."
                )
            if _CREDENTIALS.search(name) or _CREDENTIALS.search(os.path.realpath(root / name)):
                raise ValueError(
                    f"--include {pattern}: keys and credentials are never sent. Put it on the hosts yourself."
                )
            names += [child for child, _ in _scan(Listing(root), "")] if name == os.curdir else [name]
    return names


def largest_files(root: Path, names: Iterable[str]) -> list[tuple[int, str]]:
    """Largest first, with their sizes. It looks at no more than could be sent."""
    tops = [root / name for name in names]
    walked = (Path(parent, name) for top in tops for parent, _, files in os.walk(top) for name in files)
    found = []
    for path in itertools.islice(itertools.chain(filter(os.path.isfile, tops), walked), MAX_FILES + 1):
        with contextlib.suppress(OSError):
            found.append((path.stat().st_size, str(path.relative_to(root))))
    return sorted(found, key=lambda one: (-one[0], one[1]))


def list_modules(root: Path) -> Listing:
    """Only the Python modules and packages in a folder, those that are imported already first."""
    listing, size = Listing(root), 0
    with contextlib.closing(_Git(root)) as git:
        paths = itertools.islice(itertools.chain(_imported_from(root), _importable_from(root)), MAX_FILES)
        names = list(dict.fromkeys(str(path.relative_to(root)) for path in paths))
        listing.ignored, listing.commit = git.ignored(names), git.commit
    for name in names:
        entry = _entry(listing, name, follows_links=True)
        if entry and entry.kind == "file" and (size := size + entry.size) <= MAX_BYTES:
            listing.entries |= {folder: ProjectEntry(os.fsencode(folder), "folder", 0o755) for folder in _above(name)}
            listing.entries[name] = entry
    return listing


def list_shallow_code(root: Path) -> Iterator[Path]:
    """What is found with no walk through data: the settings in the folder itself, and its modules and packages."""
    settings = (path for path in sorted(root.glob("*")) if path.suffix in CODE_SUFFIXES and path.suffix != ".py")
    yield from (path for path in settings if not may_be_secret(path.name))
    yield from _importable_from(root)


def ignored_among(root: Path, names: Sequence[str]) -> set[str]:
    with contextlib.closing(_Git(root)) as git:
        return git.ignored(names)


def may_be_secret(name: str) -> bool:
    return bool(_PRIVATE.fullmatch(PurePath(name).name) or _NAMED_AS_SECRET.search(name) or _CREDENTIALS.search(name))


def holds_private_key(data: bytes) -> bool:
    return (b"KEY" in data or b"ey-" in data) and bool(_PRIVATE_KEY.search(data))


def is_text(name: str) -> bool:
    """Whether it is of a kind that people edit."""
    path = PurePath(name)
    return path.suffix in _CODE | _CODE_IF_TRACKED or bool(_PRIVATE.fullmatch(path.name))


@dataclass
class _Part:
    """A file, or a folder with all that it holds. It is sent whole or not at all, since half a data set misleads."""

    entries: list[ProjectEntry]
    is_whole: bool = True

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)


class _Walk:
    """Folders of code are taken apart, and any other folder is one part."""

    def __init__(self, listing: Listing, git: _Git, is_home: bool) -> None:
        self.listing = listing
        self._git = git
        self._is_home = is_home
        self._visited = 0
        self._hold_tracked = {folder for name in git.tracked for folder in _above(name)}

    def choose(self, max_ignored_bytes: int) -> bool:
        """Code first, and then the smallest. Returns whether all fitted, what git ignores aside."""
        listing, fits = self.listing, True
        files, size, ignored_size = 0, 0, 0
        for part in sorted(self._parts(max_ignored_bytes), key=lambda part: (not part.entries[0].is_code, part.size)):
            top = part.entries[0]
            has_room = part.is_whole and files + len(part.entries) <= MAX_FILES and size + part.size <= MAX_BYTES
            if top.name in listing.ignored and not top.is_code:
                has_room &= part.size <= min(max_ignored_bytes, _IGNORED_IN_ALL * max_ignored_bytes - ignored_size)
                ignored_size += part.size if has_room else 0
            else:
                fits &= has_room
            if has_room:
                files, size = files + len(part.entries), size + part.size
            listing.entries |= {entry.name: entry for entry in (part.entries if has_room else [_left_out(top)])}
        return fits

    def _parts(self, max_ignored_bytes: int) -> Iterator[_Part]:
        listing, level = self.listing, [""]
        while level:
            children = dict(itertools.chain.from_iterable(map(self._children, level)))
            listing.ignored |= self._git.ignored(list(children))
            contents = {name: self._contents(name) for name, is_folder in children.items() if is_folder}
            for name in listing.ignored & contents.keys():  # git is slow to say what follows from that
                listing.ignored.update(set(contents[name] or ()) - listing.tracked)
            unknown = (names for name, names in contents.items() if names and name not in listing.ignored)
            listing.ignored |= self._git.ignored(list(itertools.chain.from_iterable(unknown)))
            level = []
            for name in children:
                if not (top := _entry(listing, name)):
                    continue
                inside = contents.get(name, [])
                if inside is None or self._is_mixed(name, inside):
                    listing.entries[name] = top
                    level.append(name)
                elif inside is _TOO_MANY or (name in listing.ignored and self._exceeds(inside, max_ignored_bytes)):
                    yield _Part([top], is_whole=False)
                else:
                    yield _Part([top, *filter(None, (_entry(listing, one) for one in inside))])

    def _exceeds(self, names: Sequence[str], limit: int) -> bool:
        """It stops early, since every launch waits for this, and a network disk is slow to describe each file."""
        entries = filter(None, (_entry(self.listing, name) for name in names))
        return any(size > limit for size in itertools.accumulate(entry.size for entry in entries))

    def _is_mixed(self, folder: str, inside: Sequence[str]) -> bool:
        return folder not in self.listing.ignored and not self.listing.ignored.isdisjoint(inside)

    def _contents(self, top: str) -> list[str] | None:
        """None for a folder of code."""
        is_ignored = top in self.listing.ignored
        if top in self._hold_tracked or (is_ignored and os.path.exists(self.listing.root / top / "__init__.py")):
            return None
        most = MAX_FILES if self._visited < _MAX_VISITED else _GLANCE if self._visited < 2 * _MAX_VISITED else 0
        names: list[str] = []
        folders = deque([top])
        while folders and len(names) <= most:
            for name, is_folder in itertools.islice(self._scan(folders.popleft()), most + 1 - len(names)):
                self._visited += 1
                if name.endswith(".py") and not is_ignored:
                    return None
                names.append(name)
                folders.extend([name] if is_folder else [])
        return names if len(names) <= most else _TOO_MANY

    def _children(self, folder: str) -> list[tuple[str, bool]]:
        """Past the limit, one more is enough to show that some are left out."""
        ordered = sorted(self._scan(folder), key=lambda child: (not (child[1] or is_text(child[0])), child[0]))
        return ordered[: MAX_FILES + 1]

    def _scan(self, folder: str) -> Iterator[tuple[str, bool]]:
        return _scan(self.listing, folder, self._is_home)


def _scan(listing: Listing, folder: str, is_home: bool = False) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it is a folder and no link to one."""
    with contextlib.suppress(OSError), os.scandir(listing.root / folder) as found:
        for one in found:
            name, is_folder = os.path.join(folder, one.name), one.is_dir(follow_symlinks=False)
            if is_home and name.startswith("."):  # settings and credentials, and no project's
                continue
            if _CREDENTIALS.search(name) or (one.is_symlink() and _CREDENTIALS.search(os.path.realpath(one))):
                listing.credentials.append(name)
            elif not never_travels(one):
                yield name, is_folder


def _entry(listing: Listing, name: str, follows_links: bool = False) -> ProjectEntry | None:
    """None for what cannot be read, and for sockets and the like."""
    root, path, encoded = listing.root, listing.root / name, os.fsencode(name)
    try:
        own = path.lstat()
        is_link = stat.S_ISLNK(own.st_mode)
        status = path.stat() if is_link and path.exists() else own
    except OSError:
        return None
    is_from_outside = is_link and not Path(os.path.realpath(path)).is_relative_to(root)
    if is_link and not (stat.S_ISREG(status.st_mode) and (is_from_outside or follows_links)):
        target = Path(os.path.normpath(path.parent / os.readlink(path)))
        target = target if is_from_outside else Path(os.path.realpath(path))
        spelled = os.path.relpath(target, path.parent) if target.is_relative_to(root) else target
        return ProjectEntry(encoded, "link", target=os.fsencode(spelled))
    if stat.S_ISDIR(status.st_mode):
        return ProjectEntry(encoded, "folder", stat.S_IMODE(status.st_mode))
    if not (stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)):
        return None
    holds_secrets = bool(_PRIVATE.fullmatch(path.name))
    return ProjectEntry(
        encoded,
        "file",
        status.st_mode & 0o777,
        status.st_size,
        int(status.st_mtime),
        target=os.fsencode(os.path.realpath(path)) if is_from_outside else b"",
        is_private=may_be_secret(name) or is_from_outside or name in listing.ignored,
        is_code=holds_secrets or path.suffix in _CODE or (path.suffix in _CODE_IF_TRACKED and name in listing.tracked),
    )


def _left_out(entry: ProjectEntry) -> ProjectEntry:
    """A host may have what a link leads to, as on a shared disk for data."""
    return ProjectEntry(entry.path, "link", target=entry.target) if entry.target else replace(entry, kind="left_out")


def _above(name: str) -> Iterable[str]:
    return itertools.accumulate(name.split("/")[:-1], os.path.join)


def _imported_from(root: Path) -> Iterator[Path]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        top = os.path.join(root, name.partition(".")[0])
        if isinstance(file, str) and file.endswith(".py") and file.startswith((top + ".py", top + os.sep)):
            yield Path(file)


def _importable_from(folder: Path, depth: int = 0) -> Iterator[Path]:
    yield from sorted(folder.glob("*.py"))
    if depth < 16:  # a link may lead in a circle
        for child in sorted(folder.glob("*/")):
            if os.path.exists(child / "__init__.py"):
                yield from _importable_from(child, depth + 1)


class _Git:
    """Outside a repository, and in a folder that is ignored as a whole, an empty one reads the .gitignore files."""

    def __init__(self, root: Path) -> None:
        self.commit = ""
        self._root = root
        self._options: list[str] = []
        self._empty = ""
        self.tracked = frozenset(self._ask(["ls-files", "-z", "--recurse-submodules"]) or ())
        if self.tracked or self._ask(["check-ignore", "--no-index", "--stdin", "-z"], [str(root)]) == []:
            self.commit = "".join(self._ask(["rev-parse", "--verify", "--quiet", "HEAD"]) or ()).strip()
        else:
            self._empty = tempfile.mkdtemp(prefix="trainwire-")
            self._ask(["init", "--quiet", "--bare", "--template=", self._empty])
            self._options = ["--git-dir", self._empty, "--work-tree", str(root)]

    def ignored(self, names: Sequence[str]) -> set[str]:
        """Where git cannot say, and something may be ignored, all files count as ignored, which keeps them private."""
        asked = [f"./{name}" for name in names if name not in self.tracked]  # a leading colon would be a pattern
        answer = self._ask(["check-ignore", "--no-index", "--stdin", "-z"], asked) if asked else []
        if answer is None:
            has_rules = any(os.path.exists(folder / ".gitignore") for folder in (self._root, *self._root.parents))
            answer = [name for name in asked if has_rules and not os.path.isdir(self._root / name)]
        return {name.removeprefix("./") for name in answer}

    def close(self) -> None:
        if self._empty:
            shutil.rmtree(self._empty, ignore_errors=True)

    def _ask(self, words: Sequence[str], names: Sequence[str] = ()) -> list[str] | None:
        asked = b"".join(os.fsencode(name) + b"\0" for name in names)
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            command = ["git", *self._options, *words]
            done = subprocess.run(command, input=asked, capture_output=True, cwd=self._root, timeout=_GIT_S)
            if done.returncode in (0, 1):
                return [os.fsdecode(name) for name in done.stdout.split(b"\0") if name]
        return None
