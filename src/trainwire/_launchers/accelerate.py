"""Reads an `accelerate launch` command line and its configuration file."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from trainwire._launchers.job import (
    DEFAULT_PORT,
    LaunchedJob,
    Placing,
    check_rank,
    default_port,
    numbered_terms,
    port_number,
    split_address,
    whole_number,
)
from trainwire._net.meeting.terms import ANY_RANK, Terms

_IN_CONFIG = ("num_machines", "machine_rank", "main_process_ip", "main_process_port", "rdzv_backend")
_READ = (*_IN_CONFIG, "num_processes", "config_file")
_CONFIG_LIMIT = 1 << 20


def from_accelerate(
    command: Sequence[str],
    environ: Mapping[str, str],
    flagged: LaunchedJob | None,
    scheduled: Callable[[], LaunchedJob | None],
) -> LaunchedJob | None:
    """trainwire's own flags win. A scheduler's job serves where accelerate is given no hosts."""
    start = _options_start(command)
    if start is None:
        return None
    given, kept = _take_options(command[start:])
    options = _read_config(given.get("config_file"), environ) | given
    size = whole_number(options.get("num_machines", 1), "accelerate's num_machines", 1)
    names_hosts = options.get("main_process_ip") or given.get("num_machines") == "1"
    if outer := flagged or (None if names_hosts else scheduled()):
        terms = outer.terms
        if terms.size > size and "num_processes" not in given:
            raise ValueError(
                f"By {outer.source} there are {terms.size} machines. Give accelerate their total --num_processes."
            )
    else:
        terms = _own_terms(options, size, environ) if size > 1 else Terms(1, 0, ("localhost",), DEFAULT_PORT)

    def rewrite(placing: Placing) -> list[str]:
        if placing.size == 1:
            return list(command)
        ours = {"num_machines": placing.size, "machine_rank": placing.rank}
        added = {**given, **ours, "main_process_ip": placing.store_ip, "main_process_port": terms.port}
        added["rdzv_backend"] = "static"  # the meeting has handed out the ranks
        return [*command[:start], *(f"--{name}={value}" for name, value in added.items()), *kept]

    # On CPUs accelerate starts one process a machine, and expects these from an MPI launcher.
    return LaunchedJob("accelerate's settings", terms, lambda p: p.rank_variables() if p.size > 1 else {}, rewrite)


def _own_terms(options: Mapping[str, str], size: int, environ: Mapping[str, str]) -> Terms:
    if not options.get("main_process_ip"):
        raise ValueError(f"accelerate is given {size} machines, but no main_process_ip.")
    rank = whole_number(options.get("machine_rank", 0), "accelerate's machine_rank")
    check_rank(rank, size, "accelerate's machine_rank", "num_machines")
    port = port_number(options.get("main_process_port", default_port(environ)), "accelerate's main_process_port")
    host, port = split_address(options["main_process_ip"], "accelerate's main_process_ip", port)
    return numbered_terms(size, ANY_RANK if options.get("rdzv_backend") == "c10d" else rank, host, port)


def _options_start(command: Sequence[str]) -> int | None:
    for index, word in enumerate(command):
        if os.path.basename(word) == "accelerate-launch" or word == "accelerate.commands.launch":
            return index + 1
        if os.path.basename(word) == "accelerate" and list(command[index + 1 : index + 2]) == ["launch"]:
            return index + 2
    return None


def _take_options(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Our options, and all other words. What follows the script is the script's own."""
    options: dict[str, str] = {}
    kept: list[str] = []
    rest = iter(words)
    for word in rest:
        flag, has_value, value = word.partition("=")
        if flag.startswith("--") and (name := flag[2:].replace("-", "_")) in _READ:
            options[name] = value if has_value else next(rest, "")
            continue
        # A word that is neither an option nor an option's value is the script or module.
        follows_option = bool(kept) and kept[-1].startswith("-") and "=" not in kept[-1]
        kept.append(word)
        if word.endswith(".py") or not (word.startswith("-") or follows_option):
            kept.extend(rest)
    return options, kept


def _read_config(named: str | None, environ: Mapping[str, str]) -> dict[str, str]:
    cache = environ.get("XDG_CACHE_HOME") or "~/.cache"
    default = Path(environ.get("HF_HOME") or f"{cache}/huggingface", "accelerate", "default_config.yaml")
    path = Path(named or default).expanduser()
    if not named and not path.is_file():
        return {}
    try:
        with path.open("rb") as file:
            data = file.read(_CONFIG_LIMIT)
    except OSError as error:
        raise ValueError(f"Cannot read accelerate's config_file {path}: {error.strerror}.") from None
    # Only a few top-level scalars are needed, from YAML or JSON.
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\r", "\n")
    found = re.findall(
        rf"""(?:^|[{{,])\s*["']?({"|".join(_IN_CONFIG)})["']?\s*:[^\S\n]*["']?([^\s"',}}#]*)""", text, re.MULTILINE
    )
    return {name: value for name, value in found if value not in ("", "null", "~")}
