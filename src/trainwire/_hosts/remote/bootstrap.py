"""Runs first on a host, in whichever Python 3.6 or later is there, with nothing but the standard library.

It reads the login profile, finds the Python that can train, has trainwire sent if the cache lacks it, and becomes
the agent. It speaks to the driver in lines of JSON.
"""

import contextlib
import fcntl
import glob
import hashlib
import io
import json
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile

CACHE = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trainwire")
USUAL_PLACES = ("~/.venv", "~/venv", "~/mini*3", "~/anaconda3", "/opt/conda", "/opt/venv", "/opt/pytorch")
FIRST_PATH = os.environ.get("PATH", os.defpath)  # before the profile
ASK_S = 15
PROFILE_S = 20
PRINT_VARIABLES = "import json, os; print(); print('variables', json.dumps(dict(os.environ)))"
OF_ONE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD", "PS1")
INSTALL_S = 3600
DESCRIBE = """
import glob, importlib.util, json, os, re, sys, sysconfig
def has(wanted):
    name, _, least = wanted.partition(">=")
    spec = importlib.util.find_spec(name)
    if not (spec and spec.origin and least):
        return bool(spec)
    beside = glob.escape(os.path.dirname(os.path.dirname(spec.origin)))
    found = [os.path.basename(path) for path in glob.glob(os.path.join(beside, name + "-[0-9]*"))]
    numbers = lambda text: [int(part) for part in re.findall("[0-9]+", text)]
    return any(numbers(one) >= numbers(least) for one in found)
names = [wanted.partition(">=")[0] for wanted in sys.argv[1:] if has(wanted)]
print(json.dumps({"version": sys.version_info[:2], "abi": sysconfig.get_config_var("EXT_SUFFIX"), "has": names}))
"""
START = """
import sys
sys.path[:1] = sys.argv[1:]
from trainwire._agent.stdio import main
main(sys.argv[1:])
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


class CannotStartError(Exception):
    pass


def main(wish: "dict[str, Any]") -> None:
    try:
        if wish["reads_profile"]:
            os.environ.update(read_profile(PROFILE_S))
        os.environ.update(wish["devices"])
        python, found = choose_python(wish)
        if wish["requirements"]:
            python = build_environment(python, found, wish["requirements"])
            found = describe(python, wish) or found
        folders = [receive("trainwire-" + wish["digest"], {"needs": "trainwire"})]
        lacking = [name for name in wish["libraries"] if name not in found["has"]]
        if lacking:
            folders.append(fetch_libraries(python, found["abi"], lacking, wish["libraries"]))
        os.execv(python, [python, "-c", START, *folders])
    except (CannotStartError, OSError) as error:
        say({"error": str(error)})


def say(message: "dict[str, Any]") -> None:
    os.write(1, json.dumps(message).encode() + b"\n")


def read_profile(seconds: float) -> "dict[str, str]":
    """The variables that the user has after logging in by hand. The profile runs aside, where it can break nothing."""
    shell = os.environ.get("SHELL") or "sh"
    line = "exec " + " ".join(map(shlex.quote, [sys.executable, "-ESc", PRINT_VARIABLES]))
    # A profile that becomes another shell loses the command, but that shell still reads the input.
    for command, text in (([shell, "-lic", line], ""), ([shell, "-l"], line + "\n")):
        variables = variables_from(command, text, seconds)
        if variables:
            kept = {"", *OF_ONE_SHELL, *(name for name in os.environ if name.startswith("SSH_"))}  # a forwarded agent
            return {name: value for name, value in variables.items() if name not in kept}
    say({"notice": f"warning: going on without its login profile, since `{shell} -l` fails or takes over {seconds} s"})
    return {}


def variables_from(command: "list[str]", text: str, seconds: float) -> "dict[str, str]":
    """It has no terminal to prompt at. What it leaves running, such as an ssh-agent, may hold its output open."""
    pipe, deadline, printed = subprocess.PIPE, time.monotonic() + seconds, b""
    try:
        shell = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)
    except OSError:
        return {}
    assert shell.stdin and shell.stdout
    with shell:
        with contextlib.suppress(OSError), shell.stdin:
            shell.stdin.write(text.encode())
        while time.monotonic() < deadline:
            has_ended = shell.poll() is not None
            data = shell.stdout.read(1 << 16) if select.select([shell.stdout], [], [], 0.1)[0] else None
            printed = printed[-(1 << 21) :] + (data or b"")
            found = re.search(rb"\nvariables (\{.*\})\n", printed)
            if found:
                shell.kill()  # by now, the Python that has printed them
                return dict(json.loads(found.group(1).decode()))
            if data == b"" or (has_ended and not data):
                break
        with contextlib.suppress(OSError):
            os.killpg(shell.pid, signal.SIGKILL)
    return {}


def choose_python(wish: "dict[str, Any]") -> "tuple[str, dict[str, Any]]":
    """The first that has the framework. Where none is needed, one that has some framework is still preferred."""
    needed = "" if wish["requirements"] else wish["framework"]
    usable, rejected, seen = [], [], set()
    for name in spellings(wish) if wish["python"] else candidates(wish):
        python = shutil.which(os.path.expanduser(name))
        if not python or python in seen:
            continue
        seen.add(python)
        found = describe(python, wish)
        if not found:
            rejected.append(python + " does not start")
        elif found["version"] < [3, 10]:
            rejected.append("{} is Python {}.{}".format(python, *found["version"]))
        elif needed and needed not in found["has"]:
            rejected.append(f"{python} lacks {needed}")
        elif needed or set(found["has"]) & set(wish["frameworks"]):
            return os.path.abspath(python), found
        else:
            usable.append((os.path.abspath(python), found))
    if usable:
        return usable[0]
    what = "Python 3.10 or later" + (" with " + needed if needed else "")
    raise CannotStartError("it has no {}: {}. {}".format(what, "; ".join(rejected) or "none was found", wish["advice"]))


def spellings(wish: "dict[str, Any]") -> "list[str]":
    """A relative path means the working directory, where this host has it, and otherwise the home."""
    given = wish["python"]
    return [os.path.join(wish["folder"], given), given] if "/" in given and given[0] not in "/~" else [given]


def candidates(wish: "dict[str, Any]") -> "Iterator[str]":
    """A login that runs a command has no virtual environment on its PATH."""
    yield wish["own_python"]
    for folder in (wish["folder"], os.path.join("~", wish["folder_in_home"])):
        yield os.path.join(folder, ".venv/bin/python")
        yield os.path.join(folder, "venv/bin/python")
    yield os.path.join("~", wish["own_python_in_home"])
    for path in (FIRST_PATH, os.environ.get("PATH")):
        yield from filter(None, (shutil.which(name, path=path) for name in ("python3", "python")))
    for place in USUAL_PLACES:
        yield from sorted(glob.glob(os.path.expanduser(place + "/bin/python")))


def describe(python: str, wish: "dict[str, Any]") -> "dict[str, Any]":
    printed = output_of([python, "-c", DESCRIBE, *wish["frameworks"], *wish["libraries"].values()]).strip().splitlines()
    return dict(json.loads(printed[-1])) if printed and printed[-1].startswith("{") else {}


def output_of(command: "list[str]") -> str:
    quiet = subprocess.DEVNULL
    try:
        done = subprocess.run(command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, timeout=ASK_S, cwd="/")
        return done.stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return ""


def receive(name: str, request: "dict[str, Any]") -> str:
    """A folder in the cache, which the driver fills if it is not there yet. Empty if the driver cannot."""
    folder = os.path.join(CACHE, name)
    if not os.path.isdir(folder):
        say(request)
        data = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
        if not data:
            return ""
        draft = new_draft()
        zipfile.ZipFile(io.BytesIO(data)).extractall(draft)
        publish(draft, folder)
    return folder


def fetch_libraries(python: str, abi: str, names: "list[str]", requirements: "dict[str, str]") -> str:
    """Those that trainwire needs. The user's own environment is never changed."""
    name = "libraries-" + digest([abi, [requirements[name] for name in names]])
    if not receive(name, {"needs": "libraries", "names": names, "abi": abi}):
        say({"notice": "installing {} into {}".format(", ".join(names), CACHE)})
        draft, uv = new_draft(), find_uv()
        installer = [uv, "pip", "install", "--python", python] if uv else [python, "-m", "pip", "install"]
        install([*installer, "--target", draft, *(requirements[name] for name in names)])
        publish(draft, os.path.join(CACHE, name))
    return os.path.join(CACHE, name)


def build_environment(python: str, found: "dict[str, Any]", requirements: str) -> str:
    """An environment cannot be moved, so a lock and a mark stand in for the rename. Hosts may share a home."""
    folder = os.path.join(CACHE, "environment-" + digest([python, found["abi"], requirements]))
    inside, mark = os.path.join(folder, "bin", "python"), os.path.join(folder, "requirements.txt")
    if os.path.exists(mark):
        return inside
    say({"notice": "building an environment in " + folder})
    os.makedirs(CACHE, exist_ok=True)
    with open(folder + ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(mark):
            uv = find_uv() or os.path.join(CACHE, "uv", "bin", "uv")
            if not os.path.exists(uv):
                install([python, "-m", "pip", "install", "--upgrade", "--target", os.path.join(CACHE, "uv"), "uv"])
            shutil.rmtree(folder, ignore_errors=True)
            install([uv, "venv", "--python", python, folder])
            with open(mark + ".draft", "w", encoding="utf-8") as file:
                file.write(requirements)
            install([uv, "pip", "install", "--python", inside, "--requirement", mark + ".draft"])
            os.rename(mark + ".draft", mark)
    return inside


def find_uv() -> "str | None":
    more = [os.path.expanduser(folder) for folder in ("~/.local/bin", "~/.cargo/bin")]
    return shutil.which("uv", path=os.pathsep.join([os.environ.get("PATH", ""), *more]))


def install(command: "list[str]") -> None:
    try:
        pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
        done = subprocess.run(command, stdin=quiet, stdout=pipe, stderr=subprocess.STDOUT, timeout=INSTALL_S)
    except subprocess.TimeoutExpired:
        raise CannotStartError("`{}` took more than {} s".format(" ".join(command), INSTALL_S)) from None
    if done.returncode:
        last = done.stdout.decode(errors="replace").strip().splitlines()[-12:]
        raise CannotStartError("`{}` failed:\n{}".format(" ".join(command), "\n".join(last)))


def new_draft() -> str:
    os.makedirs(CACHE, mode=0o700, exist_ok=True)
    return tempfile.mkdtemp(prefix=".draft-", dir=CACHE)


def publish(draft: str, folder: str) -> None:
    try:
        os.rename(draft, folder)
    except OSError:
        if not os.path.isdir(folder):  # or else a host with the same home was quicker
            raise
        shutil.rmtree(draft, ignore_errors=True)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
