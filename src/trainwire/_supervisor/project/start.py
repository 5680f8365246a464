"""What `trainwire resume` needs: a run's command, its variables and its code. docs/formats.md describes the files."""

from __future__ import annotations

import io
import os
import stat
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath

import msgspec

from trainwire._run.config.variables import job_variables, may_hold_secret
from trainwire._run.storage.files import name_of
from trainwire._run.storage.metrics import valid_text
from trainwire._run.storage.paths import write_atomically
from trainwire._run.storage.records import read_record
from trainwire._run.storage.run_directory import CODE_FILE, START_FILE
from trainwire._supervisor.project.listing import holds_private_key
from trainwire._supervisor.project.record import without_secrets
from trainwire._supervisor.project.results_record import quoted
from trainwire._supervisor.project.sending import Project

FORMAT = 1


class StartRecord(msgspec.Struct, kw_only=True):
    """It holds no secret. Paths and words are percent-encoded, since they need not be text."""

    format: int = FORMAT
    root: str
    options: list[str]  # trainwire's own, without --env
    command: list[str]
    lacks_secret: bool = False  # which was among those words
    variables: dict[str, str] = {}  # that were set where the command was typed
    given: dict[str, str | None] = {}  # by --env; None if it may be a secret, and so must be set again

    @classmethod
    def load(cls, home: Path) -> StartRecord | None:
        return read_record(home / START_FILE, cls, FORMAT)


class TypedStart(msgspec.Struct, frozen=True):
    options: Sequence[str]
    command: Sequence[str]
    given: Mapping[str, str]

    def save(self, home: Path, project: Project) -> None:
        options, command = list(without_secrets(self.options)), list(without_secrets(self.command))
        record = StartRecord(
            root=quoted(project.root),
            options=list(map(quoted, options)),
            command=list(map(quoted, command)),
            lacks_secret=[*options, *command] != [*self.options, *self.command],
            variables=job_variables(os.environ, project.words()),
            given={
                name: None if may_hold_secret(name, value) else valid_text(value) for name, value in self.given.items()
            },
        )
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        code = project.selection.own_code or dict(self._code(project))
        write_atomically(home / CODE_FILE, _pack(code), is_private=True)
        write_atomically(home / START_FILE, msgspec.json.encode(record), is_private=True)

    def _code(self, project: Project) -> Iterator[tuple[str, tuple[int, bytes]]]:
        """With what the command or a setting names. Not what Python code names, which it may write itself."""
        snapshot = project.snapshots[0]
        entries = snapshot.listing.entries
        named = {os.path.relpath(part) for word in self.command for part in word.split("=") if part}
        for name, entry in entries.items():
            is_setting = name.endswith(".json") and os.path.basename(name) in snapshot.named_in_settings
            is_script = name in named and entry.mode & 0o100
            is_wanted = entry.is_code or is_script or is_setting or (name in named and name in snapshot.texts)
            text = snapshot.text_of(name) if is_wanted and name not in project.selection.results else None
            if text is not None and not (entry.is_private or holds_private_key(text)):
                yield name, (entry.mode, text)


def _pack(code: Mapping[str, tuple[int, bytes]]) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, (mode, text) in code.items():
            member = zipfile.ZipInfo(quoted(name))
            member.external_attr = (stat.S_IFREG | mode) << 16
            archive.writestr(member, text, zipfile.ZIP_DEFLATED, compresslevel=1)
    return packed.getvalue()


def read_code(home: Path) -> dict[str, tuple[int, bytes]]:
    """By name, each file's mode and text."""
    try:
        with zipfile.ZipFile(home / CODE_FILE) as archive:
            code = {
                name_of(one.filename): (one.external_attr >> 16 & 0o777, archive.read(one))
                for one in archive.infolist()
            }
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"cannot read the run's code in {home / CODE_FILE}: {error}") from None
    if outside := [name for name in code if os.path.isabs(name) or os.pardir in PurePath(name).parts]:
        raise ValueError(f"{home / CODE_FILE} names {outside[0]}, which lies outside the project.")
    return code
