"""Reads what a `ProgressCallback` stored in format 1, which holds neither generators nor a kind of point."""

from __future__ import annotations

from typing import Any

from trainwire.torch._progress.state import LoopPosition, TrainingState
from trainwire.torch._trainers.points import BEFORE_STEP


def is_old(state: TrainingState) -> bool:
    return "trainer" in state.mark.settings


def upgraded(state: TrainingState, own_loss: Any) -> tuple[TrainingState, dict[str, Any], Any]:
    """Returns the state, its loop's own part and what its ranks share, in today's form."""
    if state.is_past_mark:
        raise ValueError("ProgressCallback cannot go on from an older checkpoint that was made in mid-step.")
    settings, position = dict(state.mark.settings), state.mark.position
    if "logged_at" in (old := settings.pop("trainer")):
        loop, shared = _of_transformers(old, own_loss)
        position = LoopPosition(position.step, part=BEFORE_STEP)
    else:
        loop, shared = _of_lightning(old), None
        steps = loop["progress"]["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
        position = LoopPosition(steps["total"]["completed"], epoch=position.epoch, part=BEFORE_STEP, item=position.item)
    given = {name: text for name, text in (state.given or {}).items() if not name.startswith("trainer.")}
    mark = state.mark._replace(position=position, settings=settings)
    return state._replace(mark=mark, given=given or None), loop, shared


def _of_transformers(old: dict[str, Any], own_loss: Any) -> tuple[dict[str, Any], Any]:
    (values,) = old["state"]
    history, step, logged_at = list(values["log_history"]), values["global_step"], old["logged_at"]
    loss = old["loss"] if own_loss is None else own_loss
    if old["should_log"] and step > logged_at:  # the fault came just before this entry
        history.append({"loss": loss / (step - logged_at), "epoch": values["epoch"], "step": step})
        loss, logged_at = 0.0, step
    return {"state": values, "loss": loss, "attributes": {"trainer": {"_globalstep_last_logged": logged_at}}}, history


def _of_lightning(old: dict[str, Any]) -> dict[str, Any]:
    progress, callbacks = old["state"]
    stepped = progress["epoch_loop.state_dict"]["_batches_that_stepped"]
    return {"progress": progress, "stepped": stepped, "callbacks": callbacks}
