"""Python imports this at start-up in each process below a command or a worker of trainwire."""

import importlib
import os
import sys
import types

_PACKAGE = "_trainwire_boot"


def _start() -> None:
    # As a package under a name of its own, since this Python may have another trainwire, or none.
    here = os.path.dirname(os.path.abspath(__file__))
    package = sys.modules[_PACKAGE] = types.ModuleType(_PACKAGE)
    package.__path__ = [here]
    importlib.import_module(f"{_PACKAGE}._trainwire_hooks").pin_frameworks()
    if "TRAINWIRE_LOADER_DUMPS" in os.environ and "--multiprocessing-fork" in getattr(sys, "argv", ()):
        importlib.import_module(f"{_PACKAGE}._trainwire_loader_dumps").prepare_loader_processes()
    if "TRAINWIRE_COMMAND_HOSTS" in os.environ:
        importlib.import_module(f"{_PACKAGE}._trainwire_ranks").find_rank()
    elif "TRAINWIRE_WATCHER" in os.environ:
        importlib.import_module(f"{_PACKAGE}._trainwire_watch").watch_workers()

    # Step aside, and let the sitecustomize that this one hides have its turn.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        sys.modules[__name__] = ours
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    _start()
