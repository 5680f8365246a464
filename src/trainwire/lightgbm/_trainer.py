"""The LightGBM trainer, LightGBM's part in a run, and the callback that reports its metrics and models."""

from __future__ import annotations

import functools
import os
import re
import socket
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import lightgbm
from lightgbm.basic import LightGBMError
from lightgbm.callback import CallbackEnv, EarlyStopException

from trainwire._agent.worker.context import gather_from_all, get_context
from trainwire._agent.worker.forking import import_for_workers
from trainwire._agent.worker.specs import Framework, WorkerSpec
from trainwire._net.probe.sockets import reserve_ports
from trainwire._net.report import Backend
from trainwire._run.config import own_config
from trainwire._run.storage.checkpoint import Checkpoint, ModelCheckpoint
from trainwire._supervisor.boosting import MetricNames, Postprocessing, RoundReporter
from trainwire._supervisor.trainer import Trainer, TrainerArguments

if TYPE_CHECKING:
    from typing_extensions import Unpack

_network: dict[str, Any] = {}
_held: list[socket.socket] = []  # this worker's port, until LightGBM is about to bind it
_MASKED_TYPES = {"i": "Int{}", "u": "UInt{}", "f": "Float{}", "b": "boolean"}  # by NumPy's kind

_LEARNER_NAMES = ("tree_learner", "tree", "tree_type", "tree_learner_type")

_in_training: dict[RayTrainReportCallback, Any] = {}  # each one's model, until its last round


@dataclass
class LightGBMConfig:
    """Has no settings, like Ray Train's."""


class LightGBMTrainer(Trainer):
    """Runs a function on each of several workers, which train one model if it passes `get_network_params()` on.

    The function takes no argument, or one: `train_loop_config`. The other arguments are those of `TorchTrainer`.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        lightgbm_config: LightGBMConfig | None = None,
        **arguments: Unpack[TrainerArguments],
    ) -> None:
        own_config("lightgbm_config", lightgbm_config, LightGBMConfig)
        super().__init__(train_loop_per_worker, **arguments)

    def _framework(self) -> Framework:
        return LightGBM()


# LightGBM's part in a run. It connects the workers itself, from a list of their addresses.


def get_network_params() -> dict[str, Any]:
    """Returns `machines`, `num_machines` and `local_listen_port`, to be added to LightGBM's parameters.

    Outside a `LightGBMTrainer` it warns, and returns an empty dict.
    """
    if not _network:
        warnings.warn("get_network_params() is empty, since no LightGBMTrainer runs this process.", stacklevel=2)
    while _held:
        _held.pop().close()
    return dict(_network)


def preload() -> bool:
    return import_for_workers(["lightgbm"])


@dataclass(frozen=True)
class LightGBM(Framework):
    preload: str = __name__

    def needed_module(self) -> str:
        return "lightgbm"

    def backend(self, use_gpu: bool, shares_gpu: bool) -> Backend:
        return "tcp4"

    def prepare(self, spec: WorkerSpec, store_fd: int | None) -> None:
        if spec.gpus:
            spec.hide_other_gpus()

    def connect(self, spec: WorkerSpec, store_fd: int | None) -> None:
        _held.extend(reserve_ports(1, spec.pin.ports))
        port = _held[0].getsockname()[1]
        machines = gather_from_all(f"{spec.pin.ips[0]}:{port}")
        if spec.pin.tunnelled:  # LightGBM finds its rank by its address, which no interface has then
            machines.insert(0, f"rank={spec.rank}")
        _network.update(num_machines=spec.world_size, local_listen_port=port, machines=",".join(machines))

    def blames_peer(self, error: BaseException) -> bool:
        return isinstance(error, LightGBMError) and re.search("Socket (recv|send) error", str(error)) is not None


# Makes Ray Data's frames fit for LightGBM.


def normalize_pandas_for_lightgbm(df: Any) -> Any:
    """Returns the frame with pandas' own types in place of Arrow's numbers and booleans, which LightGBM refuses."""
    import pandas

    arrow_types = {name: kind for name, kind in df.dtypes.items() if isinstance(kind, pandas.ArrowDtype)}
    return df.astype(
        {
            name: _MASKED_TYPES[kind.kind].format(8 * kind.itemsize)
            for name, kind in arrow_types.items()
            if kind.kind in _MASKED_TYPES
        }
    )


# Reports LightGBM's metrics and models, and loads those again.


class RayTrainReportCallback:
    """Reports the metrics of each round, under names such as `valid-l2`, and checkpoints the model.

    Args:
        metrics: Picks from them: a name, a list of names, or a dict from the name to report to LightGBM's name.
        filename: The model's file in each checkpoint.
        frequency: Checkpoints after every so many rounds. With 0, a restart begins again.
        checkpoint_at_end: Whether to checkpoint the final model. After an early stop, that is the best round's.
        results_postprocessing_fn: Changes the metrics before they are reported.
    """

    CHECKPOINT_NAME = "model.txt"

    def __init__(
        self,
        metrics: MetricNames = None,
        filename: str = CHECKPOINT_NAME,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Postprocessing = None,
    ) -> None:
        self._reporter = RoundReporter(metrics, filename, frequency, results_postprocessing_fn)
        self._checkpoint_at_end = checkpoint_at_end

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> lightgbm.Booster:
        """Loads the model that this callback has stored."""
        with checkpoint.as_directory() as folder:
            return lightgbm.Booster(model_file=os.path.join(folder, filename))

    def __call__(self, env: CallbackEnv) -> None:
        """LightGBM calls this after each round."""
        if env.iteration == env.begin_iteration:
            self._begin(env)
        rounds = env.iteration + 1
        if rounds == env.end_iteration:
            _in_training.pop(self, None)
        is_due = self._reporter.is_due(rounds) or (self._checkpoint_at_end and rounds == env.end_iteration)
        self._reporter.report(_named(env.evaluation_result_list or ()), env.model if is_due else None)

    def _begin(self, env: CallbackEnv) -> None:
        if env.model not in _in_training.values():
            _in_training.clear()  # of a training that an error ended
        if _trains_apart(env.params):  # the workers would stop in different rounds, and so share no checkpoint
            if get_context().get_world_rank() == 0:
                warnings.warn(
                    "Each worker trains a model of its own, and only rank 0's is stored. To train one together, add "
                    '"tree_learner": "data" and **get_network_params() to the parameters.',
                    stacklevel=4,
                )
        elif self._checkpoint_at_end:
            _hear_early_stops()
            _in_training[self] = env.model

    def _report_best(self, model: Any, stop: EarlyStopException) -> None:
        model.best_iteration = stop.best_iteration + 1  # as LightGBM is about to; it then saves no later round
        self._reporter.report(_named(stop.best_score), model)


class LightGBMCheckpoint(ModelCheckpoint):
    """A checkpoint that holds one LightGBM model, as `model.txt`."""

    MODEL_FILENAME = "model.txt"

    @classmethod
    def from_model(
        cls, booster: lightgbm.Booster, *, preprocessor: Any = None, path: str | None = None
    ) -> LightGBMCheckpoint:
        """Saves the model in the folder `path`, or in a new temporary one."""
        return cls._saved(booster.save_model, cls.MODEL_FILENAME, preprocessor, path)

    def get_model(self) -> lightgbm.Booster:
        """Loads the model."""
        return RayTrainReportCallback.get_model(self, self.MODEL_FILENAME)


@functools.cache
def _hear_early_stops() -> None:
    """LightGBM calls no callback after the one that stops it. The only sign is that this exception is made."""
    initialize = EarlyStopException.__init__

    def initialize_and_tell(stop: EarlyStopException, *arguments: Any, **keywords: Any) -> None:
        initialize(stop, *arguments, **keywords)
        for callback in list(_in_training):
            callback._report_best(_in_training.pop(callback), stop)

    EarlyStopException.__init__ = initialize_and_tell


def _named(evaluations: Sequence[Any]) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for data, name, value, _, *spread in evaluations:
        if spread and spread[0] is not None:  # from cross-validation
            results |= {f"{data}-{name}-mean": value, f"{data}-{name}-stdv": spread[0]}
        else:
            results[f"{data}-{name}"] = value
    return results


def _trains_apart(params: dict[str, Any]) -> bool:
    is_parallel = "machines" in params and any(params.get(name, "serial") != "serial" for name in _LEARNER_NAMES)
    return not is_parallel and get_context().get_world_size() > 1
