"""Reads what a `ProgressCallback` stored in formats 1 and 2, which hold neither generators nor a kind of point."""

from __future__ import annotations

from typing import Any

from trainwire.torch._progress.state import LoopPosition, TrainingState
from trainwire.torch._trainers.points import AFTER_UPDATE, BEFORE_STEP


def is_old(state: TrainingState) -> bool:
    return "trainer" in state.mark.settings


def upgraded(state: TrainingState, own_loss: Any) -> tuple[TrainingState, dict[str, Any], Any]:
    """Returns the state, its loop's own part and what its ranks share, in today's form."""
    settings, position = dict(state.mark.settings), state.mark.position
    old, kind = settings.pop("trainer"), AFTER_UPDATE if state.is_past_mark else BEFORE_STEP
    if "logged_at" in old:
        loop, shared = _of_transformers(old, own_loss)
        position = LoopPosition(position.step, part=kind, item=-1)
    else:
        last = state.updated.position if state.is_past_mark else position
        loop, shared = _of_lightning(old, last.item - position.item, kind), None
        steps = loop["progress"]["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
        position = LoopPosition(steps["total"]["completed"], epoch=position.epoch, part=kind, item=last.item)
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


def _of_lightning(old: dict[str, Any], accumulated: int, kind: int) -> dict[str, Any]:
    progress, callbacks = old["state"]
    for counts in (progress["epoch_loop.batch_progress"][part] for part in ("total", "current")):
        counts.update(dict.fromkeys(counts, counts["completed"] + accumulated))
        if kind == AFTER_UPDATE:
            counts["ready"] = counts["started"] = counts["completed"] + 1
    if kind == AFTER_UPDATE:
        for counts in progress["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"].values():
            counts["ready"] += 1
    stepped = progress["epoch_loop.state_dict"]["_batches_that_stepped"]
    return {"progress": progress, "stepped": stepped, "callbacks": callbacks}
