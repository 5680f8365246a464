"""What makes a Ray script work once `ray` is replaced by `trainwire`.

It has `ray.init` and its companions, which a script calls even where it needs no cluster. And it leads each of Ray's
import paths to our module, to Ray's own, or to advice.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

# Ray Core and Ray's other libraries stay Ray's, with everything below them.
_RAYS_OWN = {
    *("actor", "autoscaler", "cloudpickle", "data", "exceptions", "job_submission", "runtime_env", "serve", "tune"),
    *("available_resources", "cluster_resources", "get_gpu_ids", "get_runtime_context", "nodes", "timeline", "util"),
    *("LoggingConfig", "ObjectRef", "cancel", "get", "get_actor", "kill", "method", "put", "remote", "wait"),
}
# Paths that scripts use for what Ray also offers under a shorter one. `trainwire.train` holds the common ones.
_OUR_HOMES = {
    "air.result": "air",
    "train.base_trainer": "train",
    "train.context": "train",
    "train.lightgbm.config": "lightgbm",
    "train.lightgbm.v2": "lightgbm",
    "train.tensorflow.config": "tensorflow",
    "train.tensorflow.tensorflow_trainer": "tensorflow",
    "train.torch.config": "torch",
    "train.torch.torch_trainer": "torch",
    "train.torch.train_loop_utils": "torch",
    "train.v2": "train",
    "train.v2.api": "train",
    "train.v2.api.callback": "train",
    "train.v2.api.config": "train",
    "train.v2.api.exceptions": "train",
    "train.v2.api.report_config": "train",
    "train.v2.api.result": "train",
    "train.v2.api.validation_config": "train",
    "train.v2.jax": "jax",
    "train.v2.lightgbm": "lightgbm",
    "train.v2.tensorflow": "tensorflow",
    "train.v2.torch": "torch",
    "train.v2.torch.torch_trainer": "torch",
    "train.v2.xgboost": "xgboost",
    "train.xgboost.config": "xgboost",
    "train.xgboost.v2": "xgboost",
    "util.sgd": "sgd",
    "util.sgd.torch": "sgd.torch",
    "util.sgd.torch.constants": "sgd.torch.constants",
    "util.sgd.torch.examples": "sgd.torch.examples",
    "util.sgd.torch.examples.train_example": "sgd.torch.examples.train_example",
    "util.sgd.torch.torch_trainer": "sgd.torch",
    "util.sgd.torch.training_operator": "sgd.torch",
    "util.sgd.utils": "sgd.utils",
}
_INSTEAD = {
    "BackendConfig backend": "Use TorchConfig or TensorflowConfig, and do further set-up in the training function.",
    "BaseTrainer DataParallelTrainer data_parallel_trainer trainer": (
        "Use TorchTrainer, or trainwire.WorkerGroup for workers with no framework."
    ),
    "AccelerateTrainer HuggingFaceTrainer LightningConfigBuilder LightningTrainer TransformersTrainer": (
        "Use trainwire.train.torch.TorchTrainer, and make the library's own trainer in the training function."
    ),
    "LightningCheckpoint TransformersCheckpoint": (
        "Save the model into a folder, and use Checkpoint.from_directory(folder)."
    ),
    "DatasetCheckpointConfig": "Keep your place in the data in your own checkpoint.",
    "JaxConfig": "Leave it out: JaxTrainer connects the workers by itself.",
    "LoggingConfig": "Set up Python's logging in the training function.",
    "NCCLHangError health": "Set FailureConfig(hang_timeout_s=...), and catch TrainingFailedError.",
    "RayReportCallback": "Use trainwire.train.tensorflow.keras.ReportCheckpointCallback.",
    "SyncConfig": "Leave it out: checkpoints go to RunConfig(storage_path=...), which only the driver must reach.",
    "TFTrainer tf": "Use trainwire.train.tensorflow.TensorflowTrainer.",
    "accelerate": "Use torch.autocast and torch.amp.GradScaler.",
    "backward": "Call loss.backward().",
    "prepare_optimizer": "Use the optimizer as it is.",
    "session": "Use trainwire.train.report and trainwire.train.get_context, or trainwire.air.session.",
    "mlflow": "Use trainwire.callbacks.MLflowCallback, or call MLflow in the training function.",
    "wandb": "Use trainwire.callbacks.WandbCallback, or call wandb.init in the training function on rank 0.",
    "comet": "Call the tracker in the training function on rank 0, or from a UserCallback.",
    "xla": "TPUs are not supported.",
    "examples": "Copy what you need from Ray's example into your script.",
    "horovod": "That trainer is Ray's alone: keep importing it, and its configs, from ray.train.",
}
_BY_NAME = {name: advice for names, advice in _INSTEAD.items() for name in names.split()}
_RAYS_PACKAGES = ("trainwire.train.", "trainwire.air.", "trainwire.util.")


def init(address: str | None = None, **options: Any) -> Any:
    """Calls `ray.init`. Without Ray, it says that the workers will be local processes, unless more was asked for."""
    if importlib.util.find_spec("ray") is not None:
        import ray

        return ray.init(address, **options)
    if (address or os.environ.get("RAY_ADDRESS") or "local") != "local" or options.get("runtime_env"):
        raise ModuleNotFoundError(
            "trainwire.init() was given a cluster or a runtime_env, but Ray is not installed. "
            "Install trainwire's `ray` extra.",
            name="ray",
        )
    print("trainwire: Ray is not installed, so init() does nothing, and workers are local processes", file=sys.stderr)
    return None


def is_initialized() -> bool:
    """Whether this process is connected to Ray."""
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized())


def shutdown(**options: Any) -> None:
    """Calls `ray.shutdown`, if Ray is in use."""
    if ray := sys.modules.get("ray"):
        ray.shutdown(**options)


def answer_for_missing_names(package: str) -> None:
    vars(sys.modules[package])["__getattr__"] = functools.partial(look_up, package)


def look_up(package: str, name: str) -> Any:
    """A name that `package` does not hold: a submodule that is not yet imported, or one of Ray's."""
    path = f"{package}.{name}"
    if not name.startswith("_"):
        if importlib.machinery.PathFinder.find_spec(path, sys.modules[package].__path__) or _our_home(path):
            return importlib.import_module(path)
        if home := _rays_home(path):
            try:
                return _from_ray(home)
            except ModuleNotFoundError as error:
                raise AttributeError(str(error)) from None
    raise AttributeError(f"module {package!r} has no attribute {name!r}. {advice_on(path)}".removesuffix(". "))


class AliasFinder:
    """It comes last in `sys.meta_path`, so it is asked only for what has no file."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("trainwire."):
            return None
        if _our_home(name) or _rays_home(name):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if advice := advice_on(name):
            # It has no `name`, or `from package import name` would put Python's bare message in its place.
            raise ModuleNotFoundError(f"There is no {name}. {advice}")
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # Not the real module under a second name: its submodules would then be loaded twice.
        alias = module.__name__
        home = _our_home(alias)
        real = importlib.import_module(home) if home else _import_ray(str(_rays_home(alias)))

        def forward(name: str) -> Any:
            is_about_the_file = name.startswith("__") and name != "__all__"
            return getattr(real, name) if not is_about_the_file and hasattr(real, name) else look_up(alias, name)

        vars(module).update(__getattr__=forward, __dir__=lambda: dir(real), __doc__=real.__doc__)


def _our_home(path: str) -> str | None:
    home = _OUR_HOMES.get(path.removeprefix("trainwire."))
    return home and f"trainwire.{home}"


def _rays_home(path: str) -> str | None:
    parts = path.split(".")[1:]
    return ".".join(["ray", *parts]) if parts[0] in _RAYS_OWN and parts[:2] != ["util", "sgd"] else None


def _from_ray(path: str) -> Any:
    package, _, name = path.rpartition(".")
    parent = _import_ray(package, wanted=path)
    return getattr(parent, name) if hasattr(parent, name) else _import_ray(path)


def _import_ray(module: str, wanted: str | None = None) -> ModuleType:
    if importlib.util.find_spec("ray") is None:
        wanted = wanted or module
        raise ModuleNotFoundError(
            f"trainwire{wanted.removeprefix('ray')} stands for {wanted}, and Ray is not installed. "
            "Install it: pip install 'ray[train]'"
        )
    return importlib.import_module(module)


# What to use in place of each name of Ray Train's that trainwire lacks.


def advice_on(path: str) -> str:
    """Empty where `path` does not look like one of Ray's."""
    package, _, name = path.rpartition(".")
    if name in _BY_NAME:
        return _BY_NAME[name]
    if path.startswith(_RAYS_PACKAGES) and not name.startswith("__"):
        return (
            f"dir({package}) lists what there is. If you need Ray's ray{path.removeprefix('trainwire')}, import it "
            "from there; what reports to Ray Train works only under Ray's own trainer."
        )
    return ""
