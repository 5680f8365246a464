"""Records how a run is started, and says what has changed when it is started again."""

from __future__ import annotations

import contextlib
import difflib
import hashlib
import itertools
import json
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any

import msgspec

from trainwire._background import in_background
from trainwire._net.explain.words import listing, printable
from trainwire._run.config.variables import job_variables, script_variables
from trainwire._run.storage.event_log import read_events
from trainwire._run.storage.metrics import valid_text
from trainwire._run.storage.run_directory import LAUNCH_FILE, LOG_FILE, RunDirectory
from trainwire._supervisor.project.snapshot import ProjectSnapshot

if TYPE_CHECKING:
    from trainwire._supervisor.context import RunContext

FORMAT = 1
COMMIT_VARIABLE = "TRAINWIRE_COMMIT"  # for a detached run, which starts in a snapshot
_HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(
    r"((?<!(eos|bos|pad|unk|sep|cls)[-_])(?<!mask[-_])token"  # those are a tokenizer's
    r"|secret|password|passwd|credentials?|(api|access|secret|wandb)[-_.]?key)$",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"\b(hf_|ghp_|sk-)[\w-]{20,}|(?<=://)[^/@\s]+:[^/@\s]+(?=@)|(?<=[?&])(?i:[\w-]*(sig|signature|token|key))=[^&\s]+"
)
# These say how a run is started or shown, and not what it does.
_UNIMPORTANT_OPTION = re.compile(r"--(master|rdzv)[-_]|--signals.to.handle|--(name|storage-path|code-from|env)\b")
_UNIMPORTANT_SWITCHES = ("-q", "--quiet", "-v", "--verbose", "--detach", "--")
_DIGITS = 16
_PRIVATE_DIGITS = 4  # enough to show a change, and too few to confirm a guess at a secret
_STORING_S = 3.0
_MAX_VALUE = 200
_MAX_SETTINGS = 1000


class LaunchRecord(msgspec.Struct):
    format: int = FORMAT
    command: list[str] = []
    config: dict[str, str] = {}  # a trainer's plain values
    variables: list[str] = []  # names only
    values: dict[str, str] = {}  # short hashes, of the variables that the script or the command names
    commit: str = ""
    code: str = ""
    files: dict[str, str] = {}
    settings: dict[str, str] = {}  # other files that it may read; a new one may be the job's, and is no change

    @classmethod
    def of(
        cls,
        command: Sequence[str],
        config: Mapping[str, Any] | None,
        given: Collection[str],
        snapshots: Sequence[ProjectSnapshot],
        environ: Mapping[str, str] = os.environ,
    ) -> LaunchRecord:
        """`given`: the variables that the user passes on."""
        words = set[str]().union(*(snapshot.words for snapshot in snapshots))
        files, settings = {}, {}
        for snapshot in snapshots:
            for name, text in sorted(snapshot.texts.items()):
                entry, is_named = snapshot.listing.entries[name], any(word.endswith(name) for word in command)
                digest = _digest(text, _PRIVATE_DIGITS if entry.is_private else _DIGITS)
                if not entry.is_private and (name.endswith(".py") or name in snapshot.listing.tracked or is_named):
                    files[valid_text(name)] = digest
                elif entry.is_code or is_named or os.path.basename(name) in words:
                    settings[valid_text(name)] = digest
        values = script_variables(environ, {*words, *given})
        return cls(
            command=[valid_text(word) for word in without_secrets(command)],
            config=dict(_plain_values(config or {}, "")),
            variables=sorted(map(valid_text, {*job_variables(environ, words), *given})),
            values={valid_text(name): _digest(value.encode(), _PRIVATE_DIGITS) for name, value in values.items()},
            commit=os.environ.get(COMMIT_VARIABLE, snapshots[0].listing.commit),
            code=_digest(json.dumps(files).encode(), _DIGITS),
            files=files,
            settings=settings,
        )

    def changes_since(self, stored: bytes) -> str:
        """Empty if there are none, and for a record that cannot be read."""
        with contextlib.suppress(ValueError):
            earlier = msgspec.json.decode(stored, type=LaunchRecord)
            if earlier.format == FORMAT:
                return printable("; ".join(self._changes(earlier)))
        return ""

    def _changes(self, earlier: LaunchRecord) -> Iterator[str]:
        before, now = _arguments(earlier.command), _arguments(self.command)
        if set(before) == set(now):  # in another order
            before = now
        for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, now, False).get_opcodes():
            old, new = " ".join(before[start:end]), " ".join(now[new_start:new_end])
            if kind != "equal":
                yield f"`{new}` was `{old}`" if old and new else f"`{new}` is new" if new else f"`{old}` is gone"
        for name in _differing(earlier.config, self.config)[:10]:
            yield f"{name} is {self.config.get(name, 'gone')}, and was {earlier.config.get(name, 'not set')}"
        for names, what in ((self.variables, "now"), (earlier.variables, "no longer")):
            if changed := sorted(set(names) - (set(self.variables) & set(earlier.variables))):
                yield f"{what} set: {listing(changed)}"
        if changed := _changed(earlier.values, self.values):
            yield f"set to another value: {listing(changed)}"
        then, today = earlier.files | earlier.settings, self.files | self.settings
        added_or_gone = {*(earlier.files.keys() - today.keys()), *(self.files.keys() - then.keys())}
        if files := sorted({*_changed(then, today), *added_or_gone}):
            commits = f" (commit {earlier.commit[:8]}, now {self.commit[:8]})" if earlier.commit != self.commit else ""
            yield f"the code differs in {listing(files)}{commits if earlier.commit and self.commit else ''}"


def earlier_launch(run: RunDirectory) -> tuple[bool, bytes | None]:
    """Whether the run has been started before, and the record of that, which its first releases did not keep."""
    with contextlib.suppress(OSError, ValueError):
        if any(itertools.islice(read_events(run.path / LOG_FILE), 1, 2)):
            return True, run.checkpoints.store.read(LAUNCH_FILE)
    return False, None


@contextlib.contextmanager
def recording_launch(context: RunContext, earlier: bytes | None) -> Iterator[None]:
    def store(record: LaunchRecord) -> None:
        with contextlib.suppress(OSError):  # storage that fails is reported where it matters
            context.run.checkpoints.store.write(LAUNCH_FILE, msgspec.json.encode(record))

    def begin() -> LaunchRecord:
        given = context.config.worker_runtime_env.get("env_vars") or {}
        config, snapshots = context.inputs.train_loop_config, context.project.snapshots
        record = LaunchRecord.of(_command(), config, given, snapshots, {**os.environ, **given})
        if earlier and context.project.selection.own_code:  # that is still the code of its commit
            with contextlib.suppress(ValueError):
                record.commit = msgspec.json.decode(earlier, type=LaunchRecord).commit
        context.recorder.note(
            "launch", command=record.command, variables=record.variables, code=record.code, commit=record.commit
        )
        if earlier and (changes := record.changes_since(earlier)):
            context.recorder.notify(f"changed since this run was last started: {changes}")
        store(record)
        if start := context.inputs.start:
            with contextlib.suppress(OSError):
                start.save(context.run.path, context.project)
        return record

    def end() -> None:
        """What the job itself has written is no change for the next start."""
        record, written = beginning.result(), set(context.written_by_job)
        for snapshot in context.project.snapshots if written else ():
            for name in snapshot.texts:
                hashes = record.files if valid_text(name) in record.files else record.settings
                if (old := hashes.get(valid_text(name))) and os.fsencode(snapshot.root / name) in written:
                    with contextlib.suppress(OSError):
                        hashes[valid_text(name)] = _digest((snapshot.root / name).read_bytes(), len(old))
        if written:
            store(record)

    beginning = in_background(begin)
    try:
        yield
    finally:
        futures.wait([in_background(end)], _STORING_S)


def hide_secret(name: str, text: str) -> str:
    return _HIDDEN if _SECRET_NAME.search(name) else _SECRET_VALUE.sub(_HIDDEN, text)


def _command() -> list[str]:
    if not sys.argv or "ipykernel" in sys.modules:
        return []
    return [os.path.basename(sys.argv[0].removesuffix("/__main__.py")), *sys.argv[1:]]


def _digest(data: bytes, digits: int) -> str:
    return hashlib.sha256(data).hexdigest()[:digits]


def _changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Of the hashes that both have, which may differ in length."""
    digits = {name: min(len(before[name]), len(now[name])) for name in before.keys() & now.keys()}
    return sorted(name for name, count in digits.items() if before[name][:count] != now[name][:count])


def _differing(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*before, *now} if before.get(name) != now.get(name))


def _arguments(command: Sequence[str]) -> list[str]:
    """Each flag with the word behind it, so that a changed value is shown with its name."""
    joined: list[str] = []
    command = [word for word in command if word not in _UNIMPORTANT_SWITCHES]
    command = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for previous, word in zip(["", *command], command, strict=False):
        if previous.startswith("-") and "=" not in previous and not word.startswith("--"):
            joined[-1] += f" {shlex.quote(word)}"
        else:
            joined.append(shlex.quote(word))
    return [argument for argument in joined if not _UNIMPORTANT_OPTION.match(argument)]


def without_secrets(command: Sequence[str]) -> Iterator[str]:
    for previous, word in zip(["", *command], command, strict=False):
        name, _, value = word.partition("=")
        if word.startswith("--env=") and "=" in value:
            yield f"{name}={value.partition('=')[0]}={_HIDDEN}"
        elif value and (previous == "--env" or _SECRET_NAME.search(name)):
            yield f"{name}={_HIDDEN}"
        elif previous.startswith("-") and "=" not in previous and _SECRET_NAME.search(previous) and word[:2] != "--":
            yield _HIDDEN
        else:
            yield _SECRET_VALUE.sub(_HIDDEN, word)


def _plain_values(config: Mapping[Any, Any], prefix: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    for key, value in list(config.items())[:_MAX_SETTINGS]:
        name = valid_text(f"{prefix}{key}")
        if isinstance(value, Mapping) and depth < 3:
            yield from _plain_values(value, f"{name}.", depth + 1)
        elif _is_plain(value) or (isinstance(value, list | tuple) and len(value) < 20 and all(map(_is_plain, value))):
            yield name, hide_secret(name, repr(value))[:_MAX_VALUE]


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str)
