"""Reads TF_CONFIG as people type it."""

from __future__ import annotations

import ast
import json
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainwire._hosts.launchers.job import (
    ANY_RANK,
    LaunchedJob,
    ListedTask,
    Placing,
    Rendezvous,
    failure,
    is_ip,
    means_this_host,
    short_name,
    split_address,
    whole_number,
)
from trainwire._net.explain import codes
from trainwire._net.explain.words import listing
from trainwire._net.names import LOOKUP_S, resolve_all
from trainwire._net.probe.sockets import can_bind
from trainwire._net.report import endpoint

MAX_CHARACTERS = 1 << 17
_FIRST_TYPES = ("chief", "master", "worker", "ps")
_EVALUATOR = "evaluator"  # it reads checkpoints, and no other task waits for it
_PLAIN_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019\u00a0\ufeff", "\"\"''  ")
_ASSIGNMENT = re.compile(
    r"""^[^#\n]*(environ\[\s*["']TF_CONFIG["']\s*\]\s*=[^=]|(putenv|environ\.update|environ\.setdefault)\(\W*TF_CONFIG\b)""",
    re.MULTILINE,
)
_EXAMPLE = '{"cluster": {"worker": ["host1:12345", "host2:12345"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class Task:
    type: str
    index: int
    host: str
    port: int

    @property
    def label(self) -> str:
        return f"{self.type} {self.index}"


def from_tf_config(
    environ: Mapping[str, str], launched: Callable[[], LaunchedJob | None] = lambda: None
) -> LaunchedJob | None:
    """`launched` is the job by Slurm or another launcher, which is asked only if TF_CONFIG names no task."""
    config = _load(environ.get("TF_CONFIG", ""))
    if not config.get("cluster") and not any(map(_is_misplaced_cluster, config.items())):
        return None  # as TensorFlow reads it: one process, with at most a platform's own keys
    listed = _tasks(config.get("cluster"))
    own_type, own_index = _own_task(config.get("task"), listed, launched)
    tasks = [task for task in listed if task.type != _EVALUATOR]

    def write(ips: Sequence[str]) -> dict[str, str]:
        measured = dict(zip(tasks, ips, strict=False))
        cluster: dict[str, list[str]] = {kind.strip(): [] for kind in config["cluster"]}
        for task in listed:
            cluster[task.type].append(endpoint(measured.get(task, task.host), task.port))
        return {"TF_CONFIG": _rewritten(config, cluster, own_type, own_index)}

    def variables(placing: Placing) -> dict[str, str]:
        # Behind NAT nothing is measured, and a task must still dial itself, which few routers turn back.
        return write(
            placing.ips or ["127.0.0.1" if task.label == f"{own_type} {own_index}" else task.host for task in tasks]
        )

    if own_type == _EVALUATOR:
        return LaunchedJob("TF_CONFIG", Rendezvous(1, 0, ("localhost",), 0), variables, is_tensorflow=True, alone=True)
    rank = next(rank for rank, task in enumerate(tasks) if (task.type, task.index) == (own_type, own_index))
    _check_localhost(tasks, tasks[rank])
    rendezvous = Rendezvous(
        len(tasks),
        rank,
        (tasks[0].host,),
        tasks[0].port,
        tasks=tuple(ListedTask(task.label, task.host, task.port, _how_to_start(task)) for task in tasks),
        suspicion=_suspicion(tasks, tasks[rank]),
    )
    return LaunchedJob("TF_CONFIG", rendezvous, variables, is_tensorflow=True)


def for_workers(workers: Sequence[str], index: int, environ: Mapping[str, str]) -> str:
    """The TF_CONFIG of a job that something else describes. A platform's other keys stay."""
    try:
        config = _load(environ.get("TF_CONFIG", ""))
    except ValueError:
        config = {}
    return _rewritten(config, {"worker": workers}, "worker", index)


def assigns_tf_config(source: str) -> bool:
    return "TF_CONFIG" in source and _ASSIGNMENT.search(source) is not None


def check_lists_agree(lists: Sequence[Sequence[tuple[str, str, int]]], names: Sequence[str]) -> None:
    """By rank: each process's (label, host, port) of every task, and its host name. Raises RendezvousError.

    Hosts may spell one task differently, by name and by address, or their own as localhost.
    """
    for rank, theirs in enumerate(lists):
        for task, (mine, other) in enumerate(zip(lists[0], theirs, strict=False)):
            own_spelling = (task == 0 and means_this_host(mine[1])) or (task == rank and means_this_host(other[1]))
            names_one_host = is_ip(mine[1]) != is_ip(other[1]) or short_name(mine[1]) == short_name(other[1])
            if (mine[0], mine[2]) != (other[0], other[2]) or not (own_spelling or names_one_host):
                raise failure(
                    codes.HOSTS_DISAGREE,
                    f"TF_CONFIG lists another cluster on {names[rank]} than on {names[0]}",
                    "Only the task may differ between hosts.",
                    "Give every host the same cluster, in the same order.",
                    tried=tuple(
                        f"{name} has {label} at {endpoint(host, port)}"
                        for name, (label, host, port) in ((names[0], mine), (names[rank], other))
                    ),
                )


def _rewritten(config: Mapping[str, Any], cluster: Mapping[str, Sequence[str]], kind: str, index: int) -> str:
    task = config["task"] if isinstance(config.get("task"), dict) else {}
    others = {key: value for key, value in task.items() if key.strip() not in ("type", "index")}
    return json.dumps({**config, "cluster": cluster, "task": {"type": kind, "index": index, **others}})


def _is_misplaced_cluster(item: tuple[str, Any]) -> bool:
    key, value = item
    holds_tasks = isinstance(value, dict) and any(isinstance(value.get(kind), list) for kind in _FIRST_TYPES)
    return key in _FIRST_TYPES or holds_tasks


def _load(text: str) -> dict[str, Any]:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"TF_CONFIG is longer than {MAX_CHARACTERS} characters.")
    value: Any = text.translate(_PLAIN_QUOTES)
    for _ in range(2):  # an env file keeps the outer quotes
        if isinstance(value, str):
            value = _parse(value.strip()) if value.strip() else {}
    if not isinstance(value, dict):
        raise ValueError(f"TF_CONFIG must be an object, such as {_EXAMPLE}")
    return {str(key).strip(): item for key, item in value.items()}


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(json.loads(node.id))  # null, true or false; any other raises ValueError


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = str(error)
    try:  # single quotes and trailing commas are good Python
        value = ast.literal_eval(_JsonNames().visit(ast.parse(text, mode="eval")))
        value = value[0] if isinstance(value, tuple) and len(value) == 1 else value
        return json.loads(json.dumps(value))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        hint = " Its quotes are gone: in a shell, put the whole value in single quotes." * (not set(text) & set("\"'"))
        raise ValueError(f"TF_CONFIG is not valid JSON: {problem}.{hint} It should look like {_EXAMPLE}") from None


def _tasks(cluster: Any) -> list[Task]:
    if not isinstance(cluster, dict) or not cluster:
        raise ValueError(f'TF_CONFIG has no "cluster". It should look like {_EXAMPLE}')
    tasks = []
    for key, listed in cluster.items():
        kind, origin = key.strip(), f"TF_CONFIG, cluster.{key.strip()}"
        entries = [listed] if isinstance(listed, str) else listed
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise ValueError(f'{origin} must be a list of "HOST:PORT" strings, not {listed!r}.')
        addresses = [part for entry in entries for part in entry.split(",") if part.strip()]
        tasks += [Task(kind, index, *split_address(text, origin)) for index, text in enumerate(addresses)]
    if not tasks:
        raise ValueError(f"TF_CONFIG's cluster lists no task. It should look like {_EXAMPLE}")

    seen: dict[tuple[str, int], Task] = {}
    for task in tasks:
        if (first := seen.setdefault((task.host.lower(), task.port), task)) is not task:
            where = endpoint(task.host, task.port)
            raise ValueError(
                f"TF_CONFIG lists {where} for both {first.label} and {task.label}. Each needs its own port."
            )
    order = {kind: position for position, kind in enumerate(_FIRST_TYPES)}
    return sorted(tasks, key=lambda task: (order.get(task.type, len(order)), task.type, task.index))


def _own_task(task: Any, tasks: Sequence[Task], launched: Callable[[], LaunchedJob | None]) -> tuple[str, int]:
    if not isinstance(task, dict | None):
        raise ValueError(f'TF_CONFIG\'s "task" must be an object. It should look like {_EXAMPLE}')
    task = {key.strip(): value for key, value in (task or {}).items()}
    if not task.keys() & {"type", "index"}:
        own = _infer_task(tasks, 'TF_CONFIG has no "task"', launched)
        return own.type, own.index
    kinds = list(dict.fromkeys(listed.type for listed in tasks))
    kind = str(task.get("type", kinds[0] if len(kinds) == 1 else "")).strip()
    count = sum(listed.type == kind for listed in tasks)
    if kind != _EVALUATOR and not count:
        raise ValueError(f"TF_CONFIG's task.type is {kind!r}, but its cluster lists only {', '.join(kinds)}.")
    if "index" not in task and count > 1:
        of_kind = [listed for listed in tasks if listed.type == kind]
        return kind, _infer_task(of_kind, "TF_CONFIG's task has no index", launched).index
    index = whole_number(task.get("index", 0), "TF_CONFIG's task.index")
    if kind != _EVALUATOR and index >= count:
        raise ValueError(
            f"TF_CONFIG's task.index is {index}, past its list of {count}: the last {kind} is {count - 1}."
        )
    return kind, index


def _infer_task(tasks: Sequence[Task], lack: str, launched: Callable[[], LaunchedJob | None]) -> Task:
    """By this host's address. Where that leaves a choice, by the process's number under its launcher."""
    if len(tasks) == 1:
        return tasks[0]
    here = [task for task in tasks if _is_here(task)]
    if not here:
        addresses = resolve_all({task.host for task in tasks}, LOOKUP_S)
        here = [task for task in tasks if any(map(can_bind, addresses[task.host] or ()))]
    if len(here) == 1:
        return here[0]
    job = launched()
    if job and job.rendezvous.size == len(tasks) and job.rendezvous.rank != ANY_RANK:
        if here and job.local_rank is not None and job.local_rank < len(here):
            return here[job.local_rank]
        if not here or tasks[job.rendezvous.rank] in here:
            return tasks[job.rendezvous.rank]
    found = f"as {listing([task.label for task in here])}" if here else "under none of its names and addresses"
    raise ValueError(
        f"{lack}, and this host is listed {found}. "
        f'Add one, such as "task": {json.dumps({"type": tasks[0].type, "index": 0})}, '
        f"or have srun or mpirun start exactly the {len(tasks)} tasks."
    )


def _is_here(task: Task) -> bool:
    if is_ip(task.host):
        return can_bind(task.host)
    return means_this_host(task.host) or short_name(task.host) == short_name(socket.gethostname())


def _check_localhost(tasks: Sequence[Task], own: Task) -> None:
    """A task that is listed by name or address, beside another's localhost, shows a list copied between hosts."""
    local = next((task for task in tasks if task is not own and means_this_host(task.host)), None)
    if local and not means_this_host(own.host) and not (local.port != own.port and all(map(_is_here, tasks))):
        raise ValueError(
            f"TF_CONFIG lists {local.label} at {local.host}, which on this host means this host. "
            f"List it by an address that all hosts can reach."
        )


def _suspicion(tasks: Sequence[Task], own: Task) -> str:
    if all(means_this_host(task.host) for task in tasks):
        return f"All tasks are listed at {own.host}, so all must run here. For several hosts, list their addresses."
    here = next((task for task in tasks if _is_here(task)), None)
    if here and not _is_here(own):
        return f"This host is listed as {here.label}, but its TF_CONFIG makes it {own.label}. Is the index wrong?"
    return ""


def _how_to_start(task: Task) -> str:
    spelt = json.dumps({"type": task.type, "index": task.index})
    return f'On {task.host}, run the same script with "task": {spelt} in TF_CONFIG.'
