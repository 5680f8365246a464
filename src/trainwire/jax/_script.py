"""Tells a JAX script, for `trainwire run`."""

from __future__ import annotations

import importlib.util
import re

from trainwire._hosts.launchers.scripts import imported_frameworks, imported_packages
from trainwire.jax._trainer import JaxScript

# JAX scripts often import PyTorch or TensorFlow, but only to load data.
_TRAINS_WITH_ANOTHER = re.compile(r"init_process_group|MultiWorkerMirroredStrategy|TF_CONFIG")


def claim(source: str, backend: str | None) -> JaxScript | None:
    if backend == "grpc" or _TRAINS_WITH_ANOTHER.search(source):
        return None
    installed = {name for name in ("jax", "torch", "tensorflow") if importlib.util.find_spec(name)}
    if "jax" in imported_packages(source) or (installed == {"jax"} and not imported_frameworks(source)):
        return JaxScript()
    return None
