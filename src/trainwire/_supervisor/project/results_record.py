"""Where a run's results lie on its hosts, and which have come home. docs/formats.md describes the file."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import msgspec

from trainwire._agent.protocol.project import never_travels
from trainwire._background import Notify
from trainwire._hosts.placement import Node
from trainwire._hosts.slurm_allocation import surrounding_job
from trainwire._run.config import RunConfig
from trainwire._run.storage.files import name_of
from trainwire._run.storage.paths import write_atomically
from trainwire._run.storage.run_directory import PULL_LOCK_FILE, RESULTS_FILE
from trainwire._supervisor.project.sending import Project
from trainwire._supervisor.project.snapshot import Selection

FORMAT = 1
_MENTION_EVERY_S = 30.0


def quoted(name: str | Path) -> str:
    """Since a file's name need not be text."""
    return quote(os.fsencode(name))


class ResultsHost(msgspec.Struct, frozen=True):
    engine: str
    node: str  # as that engine knows it
    name: str


class Arrival(msgspec.Struct, frozen=True):
    path: str  # here
    size: int  # these three are of the file on the host
    mtime_ns: int
    digest: str
    state_here: tuple[int, int] | None  # its size and time, unless the user had the same file already
    is_gone: bool = False  # from the host

    def is_untouched(self, root: Path) -> bool:
        with contextlib.suppress(OSError):
            status = (root / self.name).lstat()
            return (status.st_size, status.st_mtime_ns) == self.state_here
        return False

    @property
    def name(self) -> str:
        return name_of(self.path)


class ResultsRecord(msgspec.Struct, kw_only=True, dict=True):
    format: int = FORMAT
    name: str
    root: str  # the project's folder here
    workspace: str
    hosts: list[ResultsHost] = []  # those of the latest attempt first, in the order of their ranks
    python: str = ""  # on them, where the user has named one
    slurm_job: str = ""
    in_place_since_ns: int = 0  # some ranks work in the folder here, so a newer file may be theirs
    places: dict[str, str] = {}  # for each name at the top of the job's folder, the one that it has here
    arrivals: dict[str, dict[str, Arrival]] = {}  # by node and path

    @classmethod
    def load(cls, home: Path) -> ResultsRecord | None:
        """`home`: the folder that holds the file."""
        try:
            data = (home / RESULTS_FILE).read_text(encoding="utf-8-sig")
        except OSError:
            return None
        try:
            if (found := msgspec.json.decode(data, type=_Version).format) != FORMAT:
                raise ValueError(f"it has format {found}, and this trainwire reads {FORMAT}")
            record = msgspec.json.decode(data, type=cls)
        except ValueError as error:
            raise ValueError(f"cannot read {home / RESULTS_FILE}: {error}") from None
        vars(record)["home"] = home
        return record

    @property
    def home(self) -> Path:
        return Path(vars(self)["home"])

    @property
    def folder(self) -> Path:
        return Path(name_of(self.root))

    @property
    def pull_command(self) -> str:
        return f"trainwire pull {shlex.quote(self.name)}"

    def place_of(self, top: str) -> str:
        return name_of(self.places[quoted(top)])

    def renamed(self) -> dict[str, str]:
        return {name_of(there): name_of(here) for there, here in self.places.items() if there != here}

    def is_written_in_place(self, name: str) -> bool:
        with contextlib.suppress(OSError):
            return 0 < self.in_place_since_ns <= (self.folder / name).lstat().st_mtime_ns
        return False

    def tops_written_in_place(self) -> set[str]:
        with os.scandir(self.folder) as entries:
            return {one.name for one in entries if self.is_written_in_place(one.name) and not never_travels(one)}

    def note_cleaned(self, node: str) -> None:
        """What has come from there stays the run's, whatever a later start finds on that host."""
        if node in self.arrivals:
            self.arrivals.setdefault(f"{node} before cleaning", {}).update(self.arrivals.pop(node))
            self.save_arrivals()

    def save(self) -> None:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(self.home / RESULTS_FILE, msgspec.json.encode(self))

    def save_arrivals(self) -> None:
        """A live run may have moved to other hosts meanwhile."""
        self.hosts = (ResultsRecord.load(self.home) or self).hosts
        self.save()


class _Version(msgspec.Struct):
    format: int


def note_hosts(
    home: Path, typed_name: str, project: Project, engine: str, nodes: Sequence[Node], config: RunConfig
) -> None:
    """Of an attempt. `typed_name`: the run as `trainwire pull` would be given it."""
    hosts = [ResultsHost(engine, node.id, node.name) for node in nodes if node.id in project.sent_to]
    if not hosts:
        return
    record = ResultsRecord(name=typed_name, root=quoted(project.root), workspace=project.workspace)
    with contextlib.suppress(ValueError):  # then files are compared by content
        if earlier := ResultsRecord.load(home):
            record.hosts = earlier.hosts
            if earlier.root == record.root:
                record.places, record.arrivals = earlier.places, earlier.arrivals
                record.in_place_since_ns = earlier.in_place_since_ns
    if len(hosts) < len(nodes):
        record.in_place_since_ns = record.in_place_since_ns or time.time_ns()
    record.hosts = list(dict.fromkeys([*hosts, *record.hosts]))
    record.python, record.slurm_job = config.worker_runtime_env.get("py_executable") or "", surrounding_job()
    vars(record)["home"] = home
    with contextlib.suppress(OSError):  # storage that fails is reported where it matters
        record.save()


def knowing_results(selection: Selection, home: Path) -> Selection:
    """So that a run which is started again gets back what it had written, and where it had."""
    with contextlib.suppress(ValueError):
        if (record := ResultsRecord.load(home)) and record.folder == Path.cwd():
            ours = [one for by_name in record.arrivals.values() for one in by_name.values()]
            ours = [one for one in ours if one.is_untouched(record.folder)]
            kept = {one.name for one in ours if not one.is_gone}
            gone = {one.name for one in ours} - kept
            return dataclasses.replace(selection, results=kept, deleted_results=gone, moved_results=record.renamed())
    return selection


@contextlib.contextmanager
def pulling_alone(home: Path, notify: Notify) -> Iterator[None]:
    with (home / PULL_LOCK_FILE).open("a") as lock:
        mention_at = 0.0
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= mention_at:
                    mention_at = time.monotonic() + _MENTION_EVERY_S
                    notify("waiting for another `trainwire pull` of this run to end")
                time.sleep(0.2)
                continue
            except OSError:  # some network file systems have no locks
                pass
            break
        yield
