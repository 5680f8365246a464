"""Python imports this at start-up in the commands that `trainwire exec` runs."""

import importlib
import os
import sys


def _start() -> None:
    importlib.import_module("_trainwire_hooks").pin_frameworks()

    # Step aside, and let the sitecustomize that this one hides have its turn.
    here = os.path.dirname(os.path.abspath(__file__))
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
