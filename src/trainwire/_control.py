"""Users' pickles name classes by the modules that held them in the first release. These are those names."""

import importlib
import sys

_MOVED = {
    "callbacks": "_supervisor.callbacks",
    "datasets": "_supervisor.datasets",
    "trainer": "_trainers.trainer",
    "worker_group": "_trainers.worker_group",
}
for _old, _new in _MOVED.items():
    sys.modules[f"{__name__}.{_old}"] = importlib.import_module(f"trainwire.{_new}")
