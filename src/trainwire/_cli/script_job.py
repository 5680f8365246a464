"""Makes a job of an unmodified script or module."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib.util
import logging
import os
import pkgutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainwire._agent.worker.jobs import Job, ScriptJob
from trainwire._agent.worker.script import run_module, run_script
from trainwire._agent.worker.specs import Framework
from trainwire._cli.command_job import as_script, command_job
from trainwire._hosts.launchers.scripts import Scan, imported_frameworks, read_script, scan_module, scan_script
from trainwire._supervisor.pickling import pack_function
from trainwire.tensorflow._keras_version import check_keras, keras_use_in_script
from trainwire.tensorflow._trainer import TensorflowScript
from trainwire.torch._trainer import PRELOAD, PRELOAD_WITHOUT_DYNAMO, TorchScript

_log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parent.parent


def job_of(words: list[str], arguments: argparse.Namespace, own_code: Mapping[str, tuple[int, bytes]]) -> Job:
    """`own_code`: of a run that is resumed. The folder may no longer have its script, or have another."""
    root, name = Path.cwd(), os.path.relpath(words[0])
    tops = {Path(one).parts[0].removesuffix(".py") for one in own_code}
    is_own_module = arguments.is_module and words[0].partition(".")[0] in tops
    if not (name in own_code or is_own_module):
        return _job_here(words, arguments)
    with tempfile.TemporaryDirectory(prefix="trainwire-") as folder:
        copy = Path(folder).resolve()
        for one, (mode, text) in own_code.items():
            (copy / one).parent.mkdir(parents=True, exist_ok=True)
            (copy / one).write_bytes(text)
            (copy / one).chmod(mode | 0o400)
        os.chdir(copy)
        try:
            job = _job_here([name, *words[1:]] if os.path.isabs(words[0]) else words, arguments)
        finally:
            os.chdir(root)
    script_folder = str(root / Path(job.script_folder or copy).relative_to(copy))
    sys.path[:] = [script_folder if entry == job.script_folder else entry for entry in sys.path]
    return dataclasses.replace(job, script_folder=script_folder)


def _job_here(words: list[str], arguments: argparse.Namespace) -> Job:
    if script := as_script(words, arguments.is_module):
        return script_job(script[0], arguments.is_module, script[1:], arguments.backend)
    return command_job(words, arguments)


def script_job(target: str, is_module: bool, arguments: Sequence[str], backend: str | None) -> ScriptJob:
    """Puts the script's folder first on sys.path, as Python would, for workers to inherit."""
    if is_module:
        _put_first(folder := Path.cwd())
        source, scan = _module_source(target), scan_module(target)
        function = functools.partial(run_module, target, arguments)
    else:
        path = Path(target).resolve()
        holds_main = path.exists() and pkgutil.get_importer(str(path)) is not None  # a folder or a zip file
        source, folder = (path / "__main__.py", path) if holds_main else (path, path.parent)
        if not (source.is_file() or path.is_file()):
            raise ValueError(f"there is no script {target}.")
        _put_first(folder)
        scan = scan_script(source)
        function = functools.partial(run_script, target, "" if holds_main else source.name, arguments)
    return ScriptJob(_framework(source, backend, scan), pack_function(function, None), str(folder))


def _put_first(folder: Path) -> None:
    """It takes the place of the entry that Python made for this command, unless trainwire itself is found there."""
    is_needed = getattr(sys.flags, "safe_path", False) or Path(sys.path[0], "trainwire") == _PACKAGE
    sys.path[: 0 if is_needed else 1] = [str(folder)]


def _module_source(name: str) -> Path:
    """Found without importing the module's package, which may import a framework."""
    top, *inner = name.split(".")
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    if spec is None:
        raise ValueError(f"there is no module {name}.")
    if not spec.submodule_search_locations:
        return Path(spec.origin or top)
    path = Path(next(iter(spec.submodule_search_locations)), *inner)
    return path / "__main__.py" if path.is_dir() else path.with_suffix(".py")


def _framework(source: Path, backend: str | None, scan: Scan) -> Framework:
    """A framework's folder may hold `_script.py`, whose `claim` gives its Framework for a script that is its own."""
    text = read_script(source)
    for file in sorted(_PACKAGE.glob("*/_script.py")):
        claimed: Framework | None = importlib.import_module(f"trainwire.{file.parent.name}._script").claim(
            text, backend
        )
        if claimed:
            return claimed
    imported = {"tensorflow" if backend == "grpc" else "torch"} if backend else imported_frameworks(text)
    if imported == {"tensorflow"} or (not imported and not scan.uses_torch and _has_only_tensorflow()):
        check_keras(use := keras_use_in_script(text))
        return TensorflowScript(use)
    return TorchScript(
        backend,
        preload=_preload(scan),
        uses_torch=scan.uses_torch or "torch" in imported,
        writes_tf_config=imported != {"torch"},
    )


def _has_only_tensorflow() -> bool:
    return not importlib.util.find_spec("torch") and importlib.util.find_spec("tensorflow") is not None


def _preload(scan: Scan) -> str:
    """As much of PyTorch as can be imported ahead of the script with no change to what the script does."""
    if scan.libraries and scan.uses_torch:
        _log.debug("torch and %s are imported once a host", ", ".join(libraries := dict.fromkeys(scan.libraries)))
        return " ".join([PRELOAD, *libraries])
    if scan.obstacle and scan.has_imported_torch:
        _log.debug("torch is imported once a host, and torch._dynamo by each worker: %s", scan.obstacle)
        return PRELOAD_WITHOUT_DYNAMO
    if scan.obstacle or not scan.uses_torch:
        _log.debug("nothing is imported ahead of the script: %s", scan.obstacle or "it does not import torch")
        return ""
    _log.debug("torch is imported once a host")
    return PRELOAD
