"""Gets the modules beside the user's script to hosts that do not have them."""

from __future__ import annotations

import itertools
import os
import site
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from trainwire._worker.specs import Sources

MAX_BYTES = 16 << 20
MAX_FILES = 5000


def collect_sources(folder: str | None) -> Sources:
    """The modules and packages in the script's folder, those already imported first, up to the limits."""
    main = sys.modules["__main__"]
    is_script = getattr(main, "__file__", None) and main.__spec__ is None
    root = Path(folder) if folder else Path(str(main.__file__)).resolve().parent if is_script else Path.cwd()
    installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())

    def is_users(path: str) -> bool:
        return not any(Path(path).is_relative_to(prefix) for prefix in installed if not root.is_relative_to(prefix))

    files: dict[str, bytes] = {}
    size = 0
    for path in itertools.islice(itertools.chain(_imported_from(root), _importable_from(root)), MAX_FILES):
        name = str(path.relative_to(root))
        if (
            name not in files
            and os.access(path, os.R_OK)
            and path.is_file()
            and size + path.stat().st_size <= MAX_BYTES
        ):
            files[name] = path.read_bytes()
            size += len(files[name])
    entries = [os.path.abspath(entry) for entry in sys.path]
    return Sources(str(root), files, tuple(entry for entry in entries if is_users(entry) and entry != str(root)))


def _imported_from(root: Path) -> Iterator[Path]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        top = os.path.join(root, name.partition(".")[0])
        if isinstance(file, str) and file.endswith(".py") and file.startswith((top + ".py", top + os.sep)):
            yield Path(file)


def _importable_from(folder: Path, depth: int = 0) -> Iterator[Path]:
    yield from sorted(folder.glob("*.py"))
    if depth < 16:  # a link may lead in a circle
        for marker in sorted(folder.glob("*/__init__.py")):
            yield from _importable_from(marker.parent, depth + 1)


def search_path(sources: Sources, root: Path, spare_folder: Callable[[], Path]) -> list[str]:
    """sys.path for workers here. `root` serves as the script's folder if it holds the same files."""
    if not all(_holds(root / name, data) for name, data in sources.files.items()):
        root = spare_folder()
        for name, data in sources.files.items():
            if (root / name).resolve().is_relative_to(root.resolve()):  # not through a link, into the user's files
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(data)
    return list(dict.fromkeys([str(root), *sys.path, *sources.search_path]))


def _holds(path: Path, data: bytes) -> bool:
    try:
        return path.read_bytes() == data
    except OSError:
        return False
