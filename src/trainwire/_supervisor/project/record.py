"""Records how a run is started, and says what has changed when it is started again."""

from __future__ import annotations

import contextlib
import difflib
import hashlib
import json
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from trainwire._net.explain.words import listing, printable
from trainwire._run.storage.metrics import valid_text
from trainwire._supervisor.project.snapshot import ProjectSnapshot

FORMAT = 1
COMMIT_VARIABLE = "TRAINWIRE_COMMIT"  # for a detached run, which starts in a snapshot
_HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(r"(token|secret|password|passwd|credentials?|(api|access|secret|wandb)[-_]?key)$", re.I)
_SECRET_VALUE = re.compile(r"\b(hf_|ghp_|sk-)[\w-]{20,}|(?<=://)[^/@\s]+:[^/@\s]+(?=@)")
_WHERE_HOSTS_MEET = re.compile(r"--(master|rdzv)[-_]")  # which differs from start to start
_MAX_VALUE = 200
_MAX_SETTINGS = 1000


class LaunchRecord(msgspec.Struct):
    format: int = FORMAT
    command: list[str] = []
    config: dict[str, str] = {}  # a trainer's plain values
    variables: list[str] = []  # names only
    commit: str = ""
    code: str = ""
    files: dict[str, str] = {}

    @classmethod
    def of(
        cls,
        command: Sequence[str],
        config: Mapping[str, Any] | None,
        variables: Collection[str],
        snapshots: Sequence[ProjectSnapshot],
    ) -> LaunchRecord:
        """Of the code, only modules, what git tracks and what the command names count: jobs write settings too."""
        files = {
            valid_text(name): hashlib.sha256(text).hexdigest()[:16]
            for snapshot in snapshots
            for name, text in sorted(snapshot.texts.items())
            if not snapshot.listing.entries[name].is_private
            and (name.endswith(".py") or name in snapshot.listing.tracked or any(w.endswith(name) for w in command))
        }
        return cls(
            command=[valid_text(word) for word in _without_secrets(command)],
            config=dict(_plain_values(config or {}, "")),
            variables=sorted(map(valid_text, variables)),
            commit=os.environ.get(COMMIT_VARIABLE, snapshots[0].listing.commit),
            code=hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16],
            files=files,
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
        for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, now, False).get_opcodes():
            old, new = " ".join(before[start:end]), " ".join(now[new_start:new_end])
            if kind != "equal":
                yield f"`{new}` was `{old}`" if old and new else f"`{new}` is new" if new else f"`{old}` is gone"
        for name in _differing(earlier.config, self.config)[:10]:
            yield f"{name} is {self.config.get(name, 'gone')}, and was {earlier.config.get(name, 'not set')}"
        for names, what in ((self.variables, "now"), (earlier.variables, "no longer")):
            if changed := sorted(set(names) - (set(self.variables) & set(earlier.variables))):
                yield f"{what} set: {listing(changed)}"
        if files := _differing(earlier.files, self.files):
            commits = f" (commit {earlier.commit[:8]}, now {self.commit[:8]})" if earlier.commit != self.commit else ""
            yield f"the code differs in {listing(files)}{commits if earlier.commit and self.commit else ''}"


def hide_secret(name: str, text: str) -> str:
    return _HIDDEN if _SECRET_NAME.search(name) else _SECRET_VALUE.sub(_HIDDEN, text)


def _differing(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*before, *now} if before.get(name) != now.get(name))


def _arguments(command: Sequence[str]) -> list[str]:
    """Each flag with the word behind it, so that a changed value is shown with its name."""
    joined: list[str] = []
    for previous, word in zip(["", *command], command, strict=False):
        if previous.startswith("-") and "=" not in previous and not word.startswith("--"):
            joined[-1] += f" {shlex.quote(word)}"
        else:
            joined.append(shlex.quote(word))
    return [argument for argument in joined if not _WHERE_HOSTS_MEET.match(argument)]


def _without_secrets(command: Sequence[str]) -> Iterator[str]:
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
