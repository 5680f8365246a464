"""Finds weights that should learn, and never change. Where the job may mean that, it says nothing."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from .looking import Observer
from .models import Models

_JUDGED_AT = 16
_LEFT_OUT_FOR = 12  # steps
_MOST_CALLS = 50_000
_MOST_LEFT_OUT = 0.6  # of a model's values. With more, only a part of it is meant to be trained.
_LEAST_CUT_OFF = 0.2  # of the tensors. Fewer are mostly a head whose output is not needed.
_NAMED = 50


class Sampled(NamedTuple):
    weight: Any
    values: list[float]  # before the update
    gradient: list[float]
    has_gradient: bool


class _History:
    """Of one optimizer's first steps."""

    def __init__(self) -> None:
        self.first: dict[int, list[float]] = {}
        self.with_gradient: set[int] = set()
        self.has_moved = self.has_nonzero_gradient = False
        self.rates: set[tuple[str, ...]] = set()


class LearningWatch:
    def __init__(self, observer: Observer, models: Models) -> None:
        self._observer = observer
        self._models = models
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
        self._called: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # and if with gradients
        self._roots: list[weakref.ref[Any]] = []
        self._hook: Any = None
        self._calls = 0
        self._left_out: dict[int, tuple[int, list[float]]] = {}  # since when, and its values then
        self._has_told = False

    def hear_optimizer(self, optimizer: Any, *_: object, **__: object) -> None:
        self._optimizers.add(optimizer)

    def hear_step(self, optimizer: Any, step: int) -> None:
        """The modules that the job calls are noted during one step, since nothing else says what its model is."""
        self._optimizers.add(optimizer)
        if step == 1 and not self._hook and not _has_compiled():
            self._called.clear()
            modules = self._observer.torch.nn.modules.module
            self._calls, self._hook = (
                0,
                modules.register_module_forward_pre_hook(self._observer.guarded(self._hear_call)),
            )
        elif step > 1:
            self.stop_hearing_calls()
        if step > 1 and not self._has_told:
            self._look_for_left_out(optimizer, step)

    def stop_hearing_calls(self) -> None:
        if self._hook:
            self._hook.remove()
            self._hook, self._roots = None, []
            covered: set[int] = set()
            for module in list(self._called):
                if id(module) not in covered:
                    covered.update(map(id, module.modules()))
                    self._roots.append(weakref.ref(module))

    def hear_look(self, optimizer: Any, step: int, sampled: list[Sampled], settings: dict[str, str]) -> None:
        if step > _JUDGED_AT or self._has_told:
            return
        history = self._histories.setdefault(optimizer, _History())
        history.rates.add(tuple(value for name, value in settings.items() if name.split()[0] == "lr"))
        for one in sampled:
            history.has_moved |= history.first.setdefault(id(one.weight), one.values) != one.values
            history.has_nonzero_gradient |= any(one.gradient)
            if one.has_gradient:
                history.with_gradient.add(id(one.weight))
        if step == _JUDGED_AT:
            self._judge(history, [one for one in sampled if one.weight.requires_grad], sampled)

    def _hear_call(self, module: Any, _inputs: object) -> None:
        self._calls += 1
        if self._calls > _MOST_CALLS:
            self.stop_hearing_calls()
        elif isinstance(module, Hashable):
            self._called[module] = (
                self._called.get(module) or self._observer.torch.is_grad_enabled() or _is_recomputed_later()
            )

    def _judge(self, history: _History, trained: list[Sampled], sampled: list[Sampled]) -> None:
        names, is_alone = self._names(), not any(other.has_moved for other in self._histories.values())
        idle = [one.weight for one in trained if id(one.weight) not in history.with_gradient]
        rates = next(iter(history.rates))
        if not history.has_moved and is_alone and any(one.values for one in sampled):
            if not history.with_gradient:
                is_stale = bool(names) and not any(id(one.weight) in names for one in sampled)
                self._tell(
                    "stale-optimizer" if is_stale else "no-gradient", [one.weight for one in sampled], len(sampled)
                )
            elif len(history.rates) == 1 and rates and all(float(rate) == 0 for rate in rates):
                self._tell("zero-rate", [one.weight for one in trained], len(trained))
            elif (
                len(history.rates) == 1
                and rates
                and history.has_nonzero_gradient
                and sampled[0].weight.element_size() == 2
            ):
                self._tell("rounded-away", [one.weight for one in trained], len(trained))
            return
        called = {
            id(weight)
            for module, is_learning in self._called.items()
            if is_learning
            for weight in module.parameters(False)
        }
        cut_off = [weight for weight in idle if id(weight) in called and "pooler" not in names.get(id(weight), "")]
        learning = [number for number, one in enumerate(trained) if id(one.weight) in history.with_gradient]
        order = {id(one.weight): number for number, one in enumerate(trained)}
        # What lies after the last weight that learns is a head whose output the loss does not need.
        cut_off = [weight for weight in cut_off if learning and order[id(weight)] < learning[-1]]
        if cut_off and len(cut_off) >= _LEAST_CUT_OFF * len(trained):
            self._tell("cut-off", cut_off, len(trained))

    def _look_for_left_out(self, optimizer: Any, step: int) -> None:
        owned = {
            id(weight) for one in list(self._optimizers) for group in one.param_groups for weight in group["params"]
        }
        own = [weight for group in optimizer.param_groups for weight in group["params"]]
        for root in self._root_modules():
            weights = [weight for weight in root.parameters() if weight.requires_grad]
            left_out = [weight for weight in weights if id(weight) not in owned and weight.grad is not None]
            if not left_out or not set(map(id, own)) & set(map(id, weights)):
                continue
            names = self._names()
            has_orphans = any(
                weight.grad is None and weight.requires_grad and id(weight) not in names for weight in own
            )
            if has_orphans or _size(left_out) <= _MOST_LEFT_OUT * _size(weights):
                self._see_if_they_move(left_out, len(weights), step, "replaced" if has_orphans else "no-optimizer")

    def _see_if_they_move(self, weights: list[Any], total: int, step: int, cause: str) -> None:
        """The job may update them by hand, or from copies of its own."""

        def compare(values: list[list[float]]) -> None:
            still = []
            for number, weight in enumerate(weights):
                since, first = self._left_out.setdefault(id(weight), (step, values[number]))
                if first == values[number] != [] and step - since >= _LEFT_OUT_FOR:
                    still.append(weight)
            if len(still) == len(weights) and not self._has_told:
                self._tell(cause, still, total, min(self._left_out[id(weight)][0] for weight in still))

        self._observer.read([self._observer.sample(weight) for weight in weights], compare)

    def _root_modules(self) -> list[Any]:
        wrapped = [model.module() for model in self._models.all()]
        return [root for root in wrapped or [reference() for reference in self._roots] if root is not None]

    def _names(self) -> dict[int, str]:
        roots = [*(reference() for reference in self._roots), *self._root_modules()]
        return {id(weight): name for root in roots if root is not None for name, weight in root.named_parameters()}

    def _tell(self, cause: str, weights: list[Any], total: int, since: int = 0) -> None:
        self._has_told, names = True, self._names()
        named = [names.get(id(weight), f"a weight of the shape {list(weight.shape)}") for weight in weights[:_NAMED]]
        since = since if since > 2 else 0  # nothing is known of the steps before
        self._observer.send("unchanging", cause=cause, names=named, count=len(weights), total=total, step=since)


def _size(weights: list[Any]) -> int:
    return sum(weight.numel() for weight in weights)


def _has_compiled() -> bool:
    """A compiled model would be compiled again for a new hook."""
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def _is_recomputed_later() -> bool:
    """Reentrant activation checkpointing runs its first pass without gradients."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_filename.endswith("torch/utils/checkpoint.py") for frame, _ in frames)
