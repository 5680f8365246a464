"""Rewrites a `deepspeed` command line, so that each worker that it starts goes through `trainwire exec`."""

from __future__ import annotations

import base64
import itertools
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence

from trainwire._hosts.launchers import deepspeed_worker
from trainwire._hosts.launchers.ancestry import Ancestor
from trainwire._hosts.launchers.job import UnmeasurableError
from trainwire._run.config.hosts import parse_hosts, read_hostfile

_COMMANDS = ("deepspeed", "deepspeed.pt", "ds")
_WRAPPER = re.compile(r"env|nohup|uv|poetry|pixi|run|python[\d.]*|-u|-m")
_AS_TORCHRUNS = {
    "--num_nodes": "nnodes",
    "--num_gpus": "nproc-per-node",
    "--node_rank": "node-rank",
    "--master_addr": "master-addr",
    "--master_port": "master-port",
}
_OF_HOSTFILE = {"hostfile": "-H", "include": "-i", "exclude": "-e"}
_SWITCHES = (
    "--module",
    "--no_python",
    "--no_local_rank",
    "--no_ssh",
    "--no_ssh_check",
    "--force_multi",
    "--save_pid",
    "--bind_cores_to_rank",
    "--quiet",
    "--help",
)


def through_exec(command: Sequence[str], options: Sequence[str], variables: Mapping[str, str]) -> list[str] | None:
    """`options` and `variables` are for each worker's `trainwire exec`. None for any other command."""
    start = _options_start(command)
    if start is None:
        return None
    kept, python, index = list(command[:start]), ["-u"], start
    runs_python = True
    while index < len(command) and command[index].startswith("-"):
        word = command[index]
        index += 1
        if word == "--":
            break
        switch = _switch(word)
        if word.startswith("--auto"):
            raise UnmeasurableError("deepspeed --autotuning starts jobs of its own.")
        if switch == "--module":
            python.append("-m")
        elif switch == "--no_python":
            runs_python = False
        elif switch or "=" in word or word in ("-q", "-h") or (not word.startswith("--") and len(word) > 2):
            kept.append(word)
        else:
            kept += command[index - 1 : index + 1]
            index += 1
    if index >= len(command):
        return list(command)  # deepspeed says what is missing
    order = {
        "exec": [sys.executable, "-m", "trainwire", "exec", *options, "--"],
        "variables": dict(variables),
        "python": python if runs_python else None,
        "script": command[index],
    }
    # deepspeed passes its arguments through a shell, unquoted.
    encoded = base64.b64encode(json.dumps(order).encode()).decode()
    return [*kept, deepspeed_worker.__file__, encoded, *command[index + 1 :]]


def host_options(command: Sequence[str], environ: Mapping[str, str]) -> dict[str, str] | None:
    """What DeepSpeed is told of hosts, as torchrun's options. None for any other command."""
    if (start := _options_start(command)) is None:
        return None
    options, words = {}, iter(command[start:])
    for word in itertools.takewhile(lambda word: word.startswith("-") and word != "--", words):
        name, has_value, value = word.partition("=")
        options[name] = "1" if _switch(word) or word == "-q" else value if has_value else next(words, "")
    found = {name: options.get(flag, "") for flag, name in _AS_TORCHRUNS.items()}
    if "--no_ssh" not in options:
        sizes = {name: found[name] for name in ("nnodes", "nproc-per-node")}
        return sizes | {
            name: options.get(f"--{name}") or options.get(short, "") for name, short in _OF_HOSTFILE.items()
        }
    return found


def chosen_hosts(options: Mapping[str, str]) -> list[str]:
    """Those of its hostfile that DeepSpeed would use, given the `host_options`."""
    hosts = parse_hosts(read_hostfile(options["hostfile"]), options["hostfile"])
    included = {part.partition(":")[0] for part in options.get("include", "").split("@") if part}
    excluded = options.get("exclude", "").split("@")  # with a colon, only some of its slots are
    chosen = [host for host in hosts if host.name in (included or [host.name]) and host.name not in excluded]
    most = int(options["nnodes"]) if options.get("nnodes", "").isdecimal() else None
    return [f"{host} slots={host.slots}" if host.slots else str(host) for host in chosen[:most]]


def first_listed_host(ancestors: Sequence[Ancestor]) -> list[str]:
    """In a worker, the hostfile's name for rank 0's host. deepspeed's own MASTER_ADDR is that host's first address."""
    listed = next(filter(None, (ancestor.option("--world_info") for ancestor in ancestors)), "")
    try:
        return list(json.loads(base64.urlsafe_b64decode(listed)))[:1]
    except ValueError:
        return []


def _options_start(command: Sequence[str]) -> int | None:
    """The word is a common argument, as in `--strategy deepspeed`, so it counts only where a program stands."""
    for index, word in enumerate(command):
        if os.path.basename(word) in _COMMANDS or word == "deepspeed.launcher.runner":
            return index + 1
        if not _WRAPPER.fullmatch(os.path.basename(word)) and "=" not in word:
            break
    return None


def _switch(word: str) -> str | None:
    """argparse takes any unique beginning of an option's name."""
    matches = [name for name in _SWITCHES if name.startswith(word)]
    return word if word in matches else matches[0] if len(matches) == 1 else None
