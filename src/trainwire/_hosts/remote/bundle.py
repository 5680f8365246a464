"""trainwire itself, and the libraries that it needs, packed for hosts that lack them."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import io
import sysconfig
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

# By module: what an agent and its workers import.
LIBRARIES = {
    "msgspec": "msgspec>=0.19",
    "psutil": "psutil>=5.9.4",
    "cloudpickle": "cloudpickle>=3.0",
    "pynvml": "nvidia-ml-py",
}
_COMPILED = {"msgspec", "psutil"}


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
