"""Tells from a thread's Python stack what it spends its time on."""

from __future__ import annotations

import functools
import inspect
import linecache
import re
from types import FrameType

from ._trainwire_stacks import OUR_FOLDER, is_users, short_name
from ._trainwire_torch import count_groups

COMPUTE, DATA, CHECKPOINT, WAIT, SLEEP = "compute", "data", "checkpoint", "wait", "sleep"
BACKWARD = "backward"

_COLLECTIVE = re.compile(r"all_|barrier|broadcast|reduce|gather|scatter|send|recv|monitored_barrier")
_PEER_WAITS = {
    "_engine_run_backward": BACKWARD,
    "_sync_module_states": "DDP",
    "_distributed_broadcast_coalesced": "DDP",
    "_verify_param_shape_across_processes": "DDP",
    "_sync_params_and_buffers": "DDP",
}
_OUR_WAITS = {"_expect": BACKWARD, "await_all": "the outer step"}
_SLEEPS = re.compile(r"\bsleep\(")
_WAITS_ON_HANDLE = re.compile(r"\.wait\(")

# These match "file:function". A library's own frame settles the matter, whatever is called from it.
_SAVES = re.compile(
    r"/torch/serialization\.py:save$|/torch/distributed/checkpoint/|/safetensors/.*:save|/orbax/checkpoint/"
    r"|/keras/.*/saving/|:(report_checkpoint|await_uploads|_?save_checkpoint|save_pretrained|save_state)$"
)
_LOADS = re.compile(
    r"/torch/utils/data/|-packages/(torchdata|datasets|webdataset|streaming|litdata|grain|ray/data|nvidia/dali)/"
    r"|/tensorflow/python/data/"
)
_COMPUTES = re.compile(r"/torch/(nn|optim|autograd|_dynamo|_inductor)/")
# The user's own functions count by their names, unless they were once seen to run the model.
_NAMED_SAVING = re.compile(r"(^|_)(save|checkpoint|ckpt|snapshot)(_|$)")
_NAMED_LOADING = re.compile(r"__(next|getitem)__|collate|(get|next|load|fetch|read|make|sample)_(batch|data|sample)")
_runs_the_model: set[tuple[str, str]] = set()


def waits_in(frame: FrameType) -> str:
    """The call in which PyTorch waits for peers, if the innermost `frame` is part of one."""
    code = frame.f_code
    if code.co_filename.endswith("torch/distributed/distributed_c10d.py"):
        return code.co_name if _COLLECTIVE.match(code.co_name) else ""
    if "/_trainwire_ddp/" in code.co_filename:
        return _OUR_WAITS.get(code.co_name, "")
    return _PEER_WAITS.get(code.co_name, "") if "/torch/" in code.co_filename and count_groups() else ""


def activity_of(innermost: FrameType) -> tuple[str, str]:
    """What the thread does, and the user's innermost line. WAIT and SLEEP hold only if the thread is asleep."""
    certain, likely, line, in_model = "", "", "", False
    frame: FrameType | None = innermost
    while frame:
        code = frame.f_code
        kind, is_certain = _kind_of(code.co_filename, code.co_name, bool(code.co_flags & inspect.CO_GENERATOR))
        if is_certain:
            certain = kind
        elif kind == COMPUTE:
            in_model = True
        elif kind and in_model:
            _runs_the_model.add((code.co_filename, code.co_name))
        elif kind and (code.co_filename, code.co_name) not in _runs_the_model:
            likely = likely or kind
        if not line and is_users(code.co_filename):
            line = f"{short_name(code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    if certain:
        return certain, line
    if count_groups() and _may_await_peers(innermost.f_code.co_filename, innermost.f_lineno):
        return WAIT, line
    if likely and not in_model:
        return likely, line
    return (SLEEP if _calls_sleep(innermost.f_code.co_filename, innermost.f_lineno) else COMPUTE), line


@functools.lru_cache(maxsize=1024)
def _calls_sleep(file: str, line: int | None) -> bool:
    return bool(line and _SLEEPS.search(linecache.getline(file, line)))


@functools.lru_cache(maxsize=4096)
def _kind_of(file: str, function: str, is_generator: bool) -> tuple[str, bool]:
    """Also whether that is certain."""
    name = f"{file}:{function}"
    if _SAVES.search(name):
        return CHECKPOINT, True
    if _LOADS.search(name):
        return DATA, True
    if _COMPUTES.search(name):
        return COMPUTE, False
    if is_users(file) or file.startswith(OUR_FOLDER):
        if _NAMED_SAVING.search(function):
            return CHECKPOINT, False
        if _NAMED_LOADING.search(function) or (is_generator and function != "<genexpr>"):
            return DATA, False
    return "", False


@functools.lru_cache(maxsize=1024)
def _may_await_peers(file: str, line: int | None) -> bool:
    """A wait on an asynchronous collective is C code, so only the line that calls it shows."""
    if "/torch/distributed/" in file or file.endswith(("/torch/nn/parallel/distributed.py", "/torch/_ops.py")):
        return True
    return bool(line and _WAITS_ON_HANDLE.search(linecache.getline(file, line)))
