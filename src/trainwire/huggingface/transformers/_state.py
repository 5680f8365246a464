"""What Transformers' Trainer knows beside its weights and optimizer: its counts, running losses and callbacks."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from transformers import Trainer

from trainwire.torch._progress.plain_values import ChangedAttributes
from trainwire.torch._trainers.adapting import Patches

# These follow from the script's arguments, which may have changed.
_GIVEN = {"logging_steps", "eval_steps", "save_steps", "max_steps", "num_train_epochs", "train_batch_size"}
_NOT_OWN = {*_GIVEN, "log_history", "is_local_process_zero", "is_world_process_zero", "stateful_callbacks"}
_ALWAYS = ("_globalstep_last_logged", "_initial_global_step", "_total_loss_scalar", "current_flos")
_WITHOUT_STATE = ("transformers.integrations", "transformers.utils.notebook", "trainwire.")


class TrainerLoopState:
    """Make it once the callbacks have heard that training begins."""

    def __init__(self, trainer: Trainer) -> None:
        self.grad_norm: Any = None  # of the update that is under way
        self._trainer = trainer
        self._owners = {"trainer": ChangedAttributes(trainer, left_out=("_tr_loss", "is_in_train"))}
        seen: Counter[str] = Counter()
        for callback in trainer.callback_handler.callbacks:
            kind = type(callback)
            is_bar = (kind.__module__, kind.__name__) == ("transformers.trainer_callback", "ProgressCallback")
            if hasattr(callback, "__dict__") and not (is_bar or kind.__module__.startswith(_WITHOUT_STATE)):
                seen[kind.__name__] += 1
                self._owners[f"{kind.__name__} {seen[kind.__name__]}"] = ChangedAttributes(callback)

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        attributes = {name: owner.state_dict() for name, owner in self._owners.items()}
        attributes["trainer"] |= {name: getattr(trainer, name) for name in _ALWAYS if hasattr(trainer, name)}
        return {
            "state": {name: value for name, value in vars(trainer.state).items() if name not in _NOT_OWN},
            "max_steps": trainer.state.max_steps,
            "control": vars(trainer.control),
            "loss": trainer._tr_loss,
            "grad_norm": self.grad_norm,
            "attributes": attributes,
        }

    def shared_state(self) -> Any:
        return list(self._trainer.state.log_history)

    def load_state_dict(self, state: dict[str, Any], shared: Any) -> None:
        trainer = self._trainer
        vars(trainer.state).update({name: value for name, value in state["state"].items() if name not in _NOT_OWN})
        trainer.state.log_history = list(shared)
        vars(trainer.control).update(state.get("control", {}))
        if self.has_steps_left(state) and state["state"]["global_step"] >= state.get("max_steps", 0):
            trainer.control.should_training_stop = False
        trainer._tr_loss.fill_(float(state["loss"]))
        self.grad_norm = state.get("grad_norm")
        for name in self._owners.keys() & state["attributes"].keys():
            self._owners[name].load_state_dict(state["attributes"][name])

    def has_steps_left(self, ended: dict[str, Any]) -> bool:
        """Of a training that had ended: whether its limit has ended it, and has been raised since."""
        return bool(ended.get("max_steps", 0) <= ended["state"]["global_step"] < self._trainer.state.max_steps)

    def trackers(self) -> dict[str, Any]:
        found = {}
        for callback in self._trainer.callback_handler.callbacks:
            if run := getattr(getattr(callback, "_wandb", None), "run", None):
                found["wandb"] = str(run.id)
            elif hasattr(callback, "_ml_flow") and (run := callback._ml_flow.active_run()):
                found["mlflow"] = str(run.info.run_id)
            elif getattr(callback, "tb_writer", None):
                found["tensorboard"] = str(callback.logging_dir)
        return found


@contextlib.contextmanager
def continuing_trackers(trainer: Trainer, runs: dict[str, Any]) -> Iterator[None]:
    """While the callbacks start them. A run that the script has started or named itself is left alone."""
    with Patches() as patches:
        for callback in trainer.callback_handler.callbacks:
            if "wandb" in runs and getattr(callback, "_wandb", None) and "WANDB_RUN_ID" not in os.environ:
                going_on = {"id": runs["wandb"], "resume": "allow"}
                patches.wrap(
                    callback._wandb, "init", lambda real, *given, more=going_on, **named: real(*given, **more | named)
                )
            elif "mlflow" in runs and hasattr(callback, "_ml_flow"):
                patches.wrap(
                    callback._ml_flow, "start_run", lambda real, **named: _start_mlflow(real, runs["mlflow"], named)
                )
            elif "tensorboard" in runs and hasattr(callback, "tb_writer") and not callback.logging_dir:
                callback.logging_dir = runs["tensorboard"]
        yield


def _start_mlflow(start: Any, run_id: str, named: dict[str, Any]) -> Any:
    from mlflow.exceptions import MlflowException

    with contextlib.suppress(MlflowException):  # its store was on a host that is gone
        return start(**{"run_id": run_id} | named)
    return start(**named)
