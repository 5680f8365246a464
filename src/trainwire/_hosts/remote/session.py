"""One login to one host: from a command that gives a shell there, to a byte stream with an agent."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import io
import json
import os
import secrets
import selectors
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from trainwire._agent.output import LastErrors
from trainwire._agent.protocol.requests import AgentSettings, HostFacts
from trainwire._hosts.provider import Software
from trainwire._link.channel import AgentLostError
from trainwire._net.explain.words import printable

LOGIN_S = 30.0
_SET_UP_S = 120.0
_INSTALL_S = 3700.0
_MENTION_EVERY_S = 15.0
_TERMINATE_S = 1.0
_FRAMEWORKS = ("torch", "tensorflow", "jax", "xgboost", "lightgbm")
# The shell reads all of this before it starts Python, and nothing more is sent until Python has answered.
_SCRIPT = """{{ for python in {pythons}; do
if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 6))' </dev/null >/dev/null 2>&1; then
exec "$python" -c 'import json, sys; print("\\n{mark}", flush=True); wish = json.loads(sys.stdin.buffer.readline())
exec(wish["source"]); main(wish)'; fi; done; echo {none} >&2; exit 127; }}
"""
# By module: what an agent and its workers import.
LIBRARIES = {
    "msgspec": "msgspec>=0.19",
    "psutil": "psutil>=5.9.4",
    "cloudpickle": "cloudpickle>=3.0",
    "pynvml": "nvidia-ml-py",
}
_COMPILED = {"msgspec", "psutil"}


class LoginError(Exception):
    """The text ends a sentence that begins with the host's name."""


class RemoteShell:
    """A `Stream` with one connection only: the agent ends with the command."""

    facts: HostFacts

    def __init__(self, command: Sequence[str], environ: Mapping[str, str], notify: Callable[[str], None]) -> None:
        """`command` must run a POSIX shell that reads its standard input."""
        self._notify = notify
        self._unread = b""
        pipe = subprocess.PIPE
        try:
            # With no terminal it cannot prompt, and Ctrl-C reaches only the driver, which stops things in order.
            self._process = subprocess.Popen(
                command, 0, stdin=pipe, stdout=pipe, stderr=pipe, env=environ, start_new_session=True
            )
        except OSError as error:
            raise LoginError(f"cannot run {command[0]}: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        assert self._process.stderr
        self._errors = LastErrors(self._process.stderr, 8)

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def log_in(self, software: Software) -> None:
        """Returns once some Python runs there. What the shell's start-up files print is skipped."""
        mark, none = secrets.token_hex(8), shlex.quote(f"it has no Python 3. {software.advice}")
        given = [software.python.replace("~/", "./", 1)] if software.python else []  # a login starts in its home
        pythons = shlex.join([*given, "python3", sys.executable, "python"])
        self._send(_SCRIPT.format(pythons=pythons, mark=mark, none=none).encode())
        deadline = time.monotonic() + LOGIN_S
        while self._read_line(deadline, "a login").strip() != mark.encode():
            pass

    def set_up(self, software: Software, variables: Mapping[str, str], reads_profile: bool) -> None:
        """Returns once the agent runs, and has described its host as workers with these `variables` will see it."""
        devices = {name: value for name, value in variables.items() if name.endswith("_VISIBLE_DEVICES")}
        wish = {**_wish(software), "devices": devices, "reads_profile": reads_profile}
        self._send(json.dumps(wish).encode() + b"\n")
        seconds = _SET_UP_S
        while True:
            line = self._read_line(time.monotonic() + seconds, "its Python to be set up")
            message = json.loads(line) if line.startswith(b'{"') else {}
            if "facts" in message:
                self.facts = msgspec.convert(message["facts"], HostFacts)
                return
            if "error" in message:
                raise LoginError(printable(message["error"]))
            if "notice" in message:
                self._notify(printable(message["notice"]))
                seconds = _INSTALL_S
            elif "needs" in message:
                is_package = message["needs"] == "trainwire"
                data = packed_package() if is_package else packed_libraries(message["names"], message["abi"])
                self._send(b"%d\n" % len(data) + data)

    def start_agent(self, settings: AgentSettings) -> None:
        self._send(msgspec.json.encode(settings) + b"\n")

    def read(self, connection: int) -> bytes:
        if data := self._output.read(1 << 20):
            return data
        raise AgentLostError(f"was lost: {self._reason()}")

    def write(self, connection: int, data: bytes) -> None:
        self._send(data)

    def hang_up(self) -> None:
        """The agent then ends its workers, and itself."""
        with contextlib.suppress(OSError):
            self._input.close()

    def close(self, seconds: float = 0) -> None:
        self.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        if self.is_open:
            self._process.terminate()  # an srun that is killed outright leaves its step running
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_TERMINATE_S)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with the ssh to its jump host
            self._process.wait()

    def _send(self, data: bytes) -> None:
        """A command that has ended says why on the reading side."""
        view = memoryview(data)
        with contextlib.suppress(OSError, ValueError):
            while view:
                view = view[self._input.write(view) :]

    def _read_line(self, deadline: float, awaited: str) -> bytes:
        with selectors.DefaultSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            while b"\n" not in self._unread:
                left = deadline - time.monotonic()
                if left <= 0:
                    raise LoginError(" ".join([f"gave up waiting for {awaited}.", *self._errors.lines]))
                if not selector.select(min(left, _MENTION_EVERY_S)):
                    self._notify(f"waiting for {awaited}")
                elif data := self._output.read(1 << 16):
                    self._unread = self._unread[-(1 << 20) :] + data
                else:
                    raise LoginError(self._reason())
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def _reason(self) -> str:
        return self._errors.reason_for_end("\n  ")


def _wish(software: Software) -> dict[str, Any]:
    def in_home(path: str) -> str:
        return os.path.relpath(path, Path.home()) if Path(path).is_relative_to(Path.home()) else path

    return {
        **vars(software),
        "source": Path(__file__).with_name("bootstrap.py").read_text(encoding="utf-8"),
        "digest": package_digest(),
        "frameworks": _FRAMEWORKS,
        "libraries": LIBRARIES,
        "own_python": sys.executable,
        "own_python_in_home": in_home(sys.executable),
        "folder": os.getcwd(),
        "folder_in_home": in_home(os.getcwd()),
    }


# trainwire itself, and the libraries that it needs, packed for hosts that lack them.


@functools.cache
def package_digest() -> str:
    digest = hashlib.sha256()
    for name, path in _files("trainwire"):
        digest.update(name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def packed_package() -> bytes:
    return _zipped(["trainwire"])


def packed_libraries(names: Iterable[str], abi: str) -> bytes:
    """Empty for a host that lacks a compiled one, and has another Python or processor."""
    wanted = LIBRARIES.keys() & set(names)
    if wanted & _COMPILED and abi != sysconfig.get_config_var("EXT_SUFFIX"):
        return b""
    return _zipped(wanted)


def _zipped(packages: Iterable[str]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for package in packages:
            for name, path in _files(package):
                archive.write(path, name)
    return buffer.getvalue()


def _files(package: str) -> Iterator[tuple[str, Path]]:
    spec = importlib.util.find_spec(package)
    if not (spec and spec.origin):
        raise ModuleNotFoundError(f"{package} is missing on this machine, so it cannot be sent. Reinstall trainwire.")
    if not spec.submodule_search_locations:
        yield Path(spec.origin).name, Path(spec.origin)
        return
    folder = Path(spec.origin).parent
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not {"__pycache__", "tests"} & set(path.relative_to(folder).parts):
            yield path.relative_to(folder.parent).as_posix(), path
