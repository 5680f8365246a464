"""Reads a script without running it: which framework it uses, and whether PyTorch may be imported ahead of it.

Nothing is run, so nothing happens twice. Whatever could change an import counts, even in a function that is never
called: a false alarm costs only a start that is as slow as torchrun's.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

MAX_BYTES = 1 << 20
# Too large to read each time. Importing them sets nothing that PyTorch's import reads.
BUILT_ON_TORCH = frozenset(
    {"accelerate", "lightning", "pytorch_lightning", "torchmetrics", "torchvision", "transformers"}
    | {"peft", "torchdata", "torchft", "trl"}
)
# These take seconds to import, and are imported ahead of a script that does so at its top.
SLOW_TO_IMPORT = frozenset({"accelerate", "datasets", "lightning", "peft", "pytorch_lightning", "transformers", "trl"})
HARMLESS = frozenset(
    {
        "click",
        "datasets",
        "huggingface_hub",
        "matplotlib",
        "numpy",
        "pandas",
        "PIL",
        "psutil",
        "requests",
        "rich",
        "safetensors",
    }
    | {"scipy", "tokenizers", "tqdm", "trainwire", "typing_extensions", "yaml"}
)
_ENVIRON = frozenset({"environ", "environb"})
_READS = frozenset({"get", "copy", "items", "keys", "values"})
_SYS_STATE = frozenset({"path", "modules", "meta_path", "path_hooks"})
_CALLS = frozenset(
    {"putenv", "unsetenv", "sched_setaffinity", "cpu_affinity", "setdlopenflags", "addsitedir", "CDLL", "cdll"}
    | {"__import__", "import_module", "exec_module", "load_module", "run_path", "run_module"}
)
_IMPORTS = re.compile(r"(?:^|;)[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w \t.,]+))", re.MULTILINE)
_FRAMEWORKS = {"torch": "torch", "tensorflow": "tensorflow", "tf_keras": "tensorflow"}


@dataclass
class Scan:
    uses_torch: bool = False  # as far as the scan got
    has_imported_torch: bool = False  # for certain, and ahead of the obstacle
    obstacle: str = ""  # the first thing that could change an import
    libraries: list[str] = field(default_factory=list)  # the dotted names in slow ones that it uses before that


class _ObstacleError(Exception):
    pass


def scan_script(path: Path) -> Scan:
    """The script's folder must be first on sys.path."""
    scanner = _Scanner()
    with scanner.noting_obstacle():
        scanner.read(path, package="", is_certain=True)
    return scanner.scan


def scan_module(name: str) -> Scan:
    scanner = _Scanner()
    with scanner.noting_obstacle():
        scanner.follow(f"{name}.__main__", is_certain=True, is_target=True)
    return scanner.scan


class _Scanner:
    def __init__(self) -> None:
        self.scan = Scan()
        self._specs: dict[str, ModuleSpec | None] = {}
        self._bytes_left = MAX_BYTES

    @contextlib.contextmanager
    def noting_obstacle(self) -> Iterator[None]:
        try:
            yield
        except _ObstacleError as obstacle:
            self.scan.obstacle = str(obstacle)
        if hiding := _hiding_standard_modules(sys.path[0]):
            self.scan.obstacle, self.scan.has_imported_torch = f"{hiding[0]} hides a standard module", False
            self.scan.libraries.clear()

    def read(self, path: Path, package: str, is_certain: bool) -> None:
        """`is_certain`: no condition or function stands between the start of the script and this file."""
        tree = self._parse(path)
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import)]
        sys_names = {"sys", *(alias.asname or "sys" for node in imports for alias in node.names if alias.name == "sys")}
        for statement in tree.body:
            reads: set[ast.AST] = set()
            for node in ast.walk(statement):  # parents come before their children
                reads.update(_only_read_by(node))
                if node not in reads and (word := _suspect_word(node, sys_names)):
                    raise _ObstacleError(f"{path}:{getattr(node, 'lineno', 0)} uses {word}")
                for name in _imported_by(node, package):
                    self.follow(name, is_certain and node is statement)
        self._note_attributes(tree)

    def _note_attributes(self, tree: ast.Module) -> None:
        """Transformers and TRL import a class only when it is first used."""
        aliases = [alias for node in tree.body if isinstance(node, ast.Import) for alias in node.names]
        packages = {alias.asname or alias.name: alias.name for alias in aliases if alias.name in self.scan.libraries}
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in packages:
                self.scan.libraries.append(f"{packages[node.value.id]}.{node.attr}")

    def follow(self, name: str, is_certain: bool, is_target: bool = False) -> None:
        """The last parts of `name` need not be modules."""
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names and not is_target:
            return
        if top in {"torch", *BUILT_ON_TORCH, *HARMLESS} and not is_target and _is_installed(top):
            self.scan.uses_torch |= top not in HARMLESS
            self.scan.has_imported_torch |= top == "torch" and is_certain
            if top in SLOW_TO_IMPORT and is_certain:
                self.scan.libraries.append(name)
            return
        parts, folders = name.split("."), None
        for depth in range(1, len(parts) + 1):
            module = ".".join(parts[:depth])
            if module not in self._specs:
                self._specs[module] = spec = _find(module, folders)
                if spec is None and depth == 1:
                    raise _ObstacleError(f"{module} is not installed here")
                if spec and spec.origin:
                    package = module if spec.submodule_search_locations else module.rpartition(".")[0]
                    self.read(Path(spec.origin), package, is_certain)
            if not (spec := self._specs[module]) or not spec.submodule_search_locations:
                return
            folders = list(spec.submodule_search_locations)

    def _parse(self, path: Path) -> ast.Module:
        try:
            self._bytes_left -= path.stat().st_size
            if self._bytes_left < 0:
                raise _ObstacleError(f"{path} brings the code to over {MAX_BYTES >> 20} MiB")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the workers will show them
                return ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            raise _ObstacleError(f"{path} cannot be read as Python source") from None


def _find(module: str, folders: Sequence[str] | None) -> ModuleSpec | None:
    """It imports nothing, not even the parent package."""
    last = module.rpartition(".")[2]
    if folders is not None:
        return PathFinder.find_spec(last, folders)
    try:
        return PathFinder.find_spec(last) or importlib.util.find_spec(last)  # an editable install has its own finder
    except (ImportError, ValueError):
        return None


def _is_installed(package: str) -> bool:
    """False for a module of the user's that merely has its name."""
    beside = PathFinder.find_spec(package, sys.path[:1])
    return beside is None or beside.origin is None


def _hiding_standard_modules(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [name for name in os.listdir(folder) if name.endswith(".py") and name[:-3] in sys.stdlib_module_names]
    return []


def _imported_by(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    try:
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
    except ImportError:
        raise _ObstacleError("a relative import leads nowhere") from None
    return [f"{module}.{alias.name}" for alias in node.names]


def _only_read_by(node: ast.AST) -> list[ast.AST]:
    """Those of its children that, if they are `os.environ`, it cannot change."""
    match node:
        case ast.Subscript(ctx=ast.Load()):
            children = [node.value]
        case ast.Attribute() if node.attr in _READS:
            children = [node.value]
        case ast.Compare():
            children = node.comparators
        case _:
            children = []
    return [child for child in children if _last_name(child) in _ENVIRON]


def _suspect_word(node: ast.AST, sys_names: set[str]) -> str:
    match node:
        case ast.Name(id="exec" | "eval"):
            return node.id
        case ast.Attribute() if _last_name(node.value) in sys_names:
            is_redirected = node.attr in ("stdout", "stderr") and isinstance(node.ctx, ast.Store)
            if node.attr in _SYS_STATE or is_redirected:
                return f"sys.{node.attr}"
        case ast.ImportFrom(module="sys"):
            for alias in node.names:
                if alias.name in {*_SYS_STATE, "*"}:
                    return f"sys.{alias.name}"
        case ast.alias(name="environ" | "environb", asname=None):
            return ""  # each use is judged
    name = _last_name(node)
    return name if name in _ENVIRON or name in _CALLS else ""


def _last_name(node: ast.AST) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
            return name
        case ast.Constant(value=str(text)):  # as in getattr(os, "environ") or patch.dict("os.environ", ...)
            return text.removeprefix("os.")
    return ""


# Guesses a script's framework from its text, without running it.


def read_script(path: Path) -> str:
    """Empty for anything but a readable .py file."""
    if path.suffix != ".py":
        return ""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_BYTES)
    except OSError:
        return ""


def imported_packages(source: str) -> set[str]:
    imports = [name for package, listed in _IMPORTS.findall(source) for name in (package or listed).split(",")]
    return {re.split(r"[. \t]", name.strip())[0] for name in imports}


def imported_frameworks(source: str) -> set[str]:
    packages = imported_packages(source)
    return {framework for package, framework in _FRAMEWORKS.items() if package in packages}
