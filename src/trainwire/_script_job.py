"""Makes a job of an unmodified script or module."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from trainwire._control.pickling import pack_function
from trainwire._launchers.scripts import imported_frameworks, read_script
from trainwire._worker.process import Job
from trainwire._worker.script import run_module, run_script
from trainwire._worker.specs import Framework
from trainwire.tensorflow._framework import Tensorflow
from trainwire.tensorflow._keras_version import check_keras, keras_use_in_script
from trainwire.torch._framework import Torch


def script_job(target: str, is_module: bool, arguments: Sequence[str], backend: str | None) -> Job:
    """Puts the script's folder first on sys.path, as Python would, for workers to inherit."""
    if not is_module and not Path(target).is_file():
        hint = " Leave out `python`: give the script itself." if target.startswith("python") else ""
        raise ValueError(f"there is no script {target}.{hint}")
    folder = Path.cwd() if is_module else Path(target).resolve().parent
    sys.path.insert(0, str(folder))
    if is_module:
        source, function = _module_source(target), functools.partial(run_module, target, arguments)
    else:
        source = Path(target).resolve()
        function = functools.partial(run_script, str(source), arguments)
    return Job(_framework(source, backend), pack_function(function, None), str(folder))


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


def _framework(source: Path, backend: str | None) -> Framework:
    """A framework's folder may hold `_script.py`, whose `claim` gives its Framework for a script that is its own."""
    text = read_script(source)
    for file in sorted(Path(__file__).parent.glob("*/_script.py")):
        claimed: Framework | None = importlib.import_module(f"trainwire.{file.parent.name}._script").claim(
            text, backend
        )
        if claimed:
            return claimed
    imported = {"tensorflow" if backend == "grpc" else "torch"} if backend else imported_frameworks(text)
    if imported == {"tensorflow"} or (not imported and not importlib.util.find_spec("torch")):
        check_keras(use := keras_use_in_script(text))
        return Tensorflow(use, is_script=True, preload="")
    return Torch(backend, makes_group=False, writes_tf_config=imported != {"torch"})
