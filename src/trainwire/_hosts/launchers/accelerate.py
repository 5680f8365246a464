"""Reads an `accelerate launch` command line and its configuration file."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from trainwire._hosts.launchers.job import (
    ANY_RANK,
    DEFAULT_PORT,
    LaunchedJob,
    Placing,
    Rendezvous,
    UnmeasurableError,
    check_rank,
    default_port,
    numbered_rendezvous,
    port_number,
    split_address,
    whole_number,
)
from trainwire._run.config.checks import read_small_file

_IN_CONFIG = ("num_machines", "machine_rank", "main_process_ip", "main_process_port", "rdzv_backend")
_IN_SECTIONS = {"deepspeed_config": "deepspeed_multinode_launcher", "mpirun_config": "mpirun_hostfile"}
_READ = (*_IN_CONFIG, *_IN_SECTIONS.values(), "num_processes", "config_file")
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
    if size > 1:
        _check_runs_on_each_host(options, kept)
    names_hosts = options.get("main_process_ip") or given.get("num_machines") == "1"
    if outer := flagged or (None if names_hosts else scheduled()):
        rendezvous = outer.rendezvous
        if rendezvous.size > size and "num_processes" not in given:
            raise ValueError(
                f"By {outer.source} there are {rendezvous.size} machines. Give accelerate their total --num_processes."
            )
    else:
        rendezvous = (
            _own_rendezvous(options, size, environ) if size > 1 else Rendezvous(1, 0, ("localhost",), DEFAULT_PORT)
        )

    def rewrite(placing: Placing) -> list[str]:
        if placing.size == 1:
            return list(command)
        ours = {"num_machines": placing.size, "machine_rank": placing.rank}
        added = {**given, **ours, "main_process_ip": placing.store_ip, "main_process_port": rendezvous.port}
        added["rdzv_backend"] = "static"  # the rendezvous has handed out the ranks
        return [*command[:start], *(f"--{name}={value}" for name, value in added.items()), *kept]

    # On CPUs accelerate starts one process a machine, and expects these from an MPI launcher.
    def variables(placing: Placing) -> dict[str, str]:
        return placing.rank_variables() if placing.size > 1 else {}

    return LaunchedJob("accelerate's settings", rendezvous, variables, rewrite, notice=outer.notice if outer else "")


def host_options(command: Sequence[str], environ: Mapping[str, str]) -> dict[str, str] | None:
    """What Accelerate is told of hosts, as torchrun's options. None for any other command."""
    if (start := _options_start(command)) is None:
        return None
    given, _ = _take_options(command[start:])
    named = given.get("config_file")
    options = (
        {} if named and not os.path.exists(named) else _read_config(named, environ)
    ) | given  # a host may have it
    size = whole_number(options.get("num_machines", 1), "accelerate's num_machines", 1)
    processes = options.get("num_processes", "")
    found = {"nnodes": str(size), "nproc-per-node": str(int(processes) // size or "") if processes.isdecimal() else ""}
    if options.get("main_process_ip"):
        found |= {"master-addr": options["main_process_ip"], "master-port": options.get("main_process_port", "")}
        found |= {"rdzv-backend": options.get("rdzv_backend", ""), "node-rank": options.get("machine_rank", "0")}
    return found


def _own_rendezvous(options: Mapping[str, str], size: int, environ: Mapping[str, str]) -> Rendezvous:
    if not options.get("main_process_ip"):
        raise ValueError(f"accelerate is given {size} machines, but no main_process_ip.")
    rank = whole_number(options.get("machine_rank", 0), "accelerate's machine_rank")
    check_rank(rank, size, "accelerate's machine_rank", "num_machines")
    port = port_number(options.get("main_process_port", default_port(environ)), "accelerate's main_process_port")
    host, port = split_address(options["main_process_ip"], "accelerate's main_process_ip", port)
    return numbered_rendezvous(size, ANY_RANK if options.get("rdzv_backend") == "c10d" else rank, host, port)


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


def default_config(command: Sequence[str], environ: Mapping[str, str]) -> tuple[int, str] | None:
    """Where the options begin, and the text of the file that `accelerate config` has written, if that would be read."""
    start, path = _options_start(command), _default_path(environ)
    if start is None or "config_file" in _take_options(command[start:])[0] or "--cpu" in command or not path.is_file():
        return None
    return start, read_small_file(path, "accelerate's config_file", _CONFIG_LIMIT)


def _default_path(environ: Mapping[str, str]) -> Path:
    cache = environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(environ.get("HF_HOME") or f"{cache}/huggingface", "accelerate", "default_config.yaml").expanduser()


def _read_config(named: str | None, environ: Mapping[str, str]) -> dict[str, str]:
    path = Path(named).expanduser() if named else _default_path(environ)
    if not named and not path.is_file():
        return {}
    import yaml  # here, since it would slow the start of every other job

    text = read_small_file(path, "accelerate's config_file", _CONFIG_LIMIT)
    try:
        config = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"Cannot read accelerate's config_file {path}: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        raise ValueError(f"accelerate's config_file {path} must hold settings, such as `num_machines: 2`.")
    for section, name in _IN_SECTIONS.items():
        if isinstance(config.get(section), dict):
            config[name] = config[section].get(name)
    settings = {}
    for name in (*_IN_CONFIG, *_IN_SECTIONS.values(), "distributed_type", "num_processes"):
        if isinstance(value := config.get(name), list | dict):
            raise ValueError(f"In accelerate's config_file {path}, {name} must be a single value.")
        if value not in (None, ""):
            settings[name] = str(value)
    return settings


def _check_runs_on_each_host(options: Mapping[str, str], words: Sequence[str]) -> None:
    """In some of its modes, accelerate runs on one host and has another launcher start the rest."""
    launcher = options.get("deepspeed_multinode_launcher", "pdsh")
    uses_deepspeed = options.get("distributed_type") == "DEEPSPEED" or {"--use_deepspeed", "--use-deepspeed"} & {*words}
    if "mpirun_hostfile" in options or (uses_deepspeed and launcher not in ("standard", "nossh")):
        raise UnmeasurableError(
            f"accelerate starts the other hosts itself, through {launcher if uses_deepspeed else 'mpirun'}. "
            "To measure the network, call trainwire.connect() in the script."
        )
