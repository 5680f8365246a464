"""Samples the weights that each optimizer trains: at the first steps, and then ever more rarely."""

from __future__ import annotations

import math
import time
import weakref
from typing import Any

from .finite import FiniteWatch
from .learning import LearningWatch, Sampled
from .looking import Observer, checksum, users_line
from .models import Models, WrappedModel

_FIRST_LOOKS = frozenset({0, 1, 2, 3, 4, 6, 8, 12})
_LEAST_APART = 16  # it is only ever doubled, so that ranks with different paces still meet
_SHARE_OF_TIME, _ALLOWANCE_S = 0.002, 0.5
_MOST_OPTIMIZERS = 8
_ROUNDING = 3e-5  # of a weight's size. Other processors may differ by that much, and mean no harm.


class _Optimizer:
    def __init__(self) -> None:
        self.updates = 0
        self.first_step = 0  # where it has gone on from
        self.is_stepping = False
        self.apart = _LEAST_APART
        self.before: Any = None  # the weights' samples, at a step that is looked at
        self.first_extremes: list[Any] = []
        self.version = -1
        self.changed_at = -1  # the last step before which something else had changed its weights
        self.unsynced_at = -1  # the first that followed a forward pass under `no_sync`
        self.names_sent: dict[int, list[str]] = {}


class WeightWatch:
    def __init__(self, observer: Observer, models: Models, finite: FiniteWatch) -> None:
        self.learning = LearningWatch(observer, models)
        self._observer, self._models, self._finite = observer, models, finite
        self._optimizers: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
        self._loads: list[tuple[str, str, int]] = []  # what, where, and before which step
        self._began, self._spent_s = time.monotonic(), 0.0

    def hear_load(self, what: str) -> None:
        if what == "optimizer" or self._models.all():
            self._loads = [*self._loads[-7:], (what, users_line(), self._observer.steps)]

    def before_step(self, optimizer: Any, *_: object) -> None:
        if (state := self._optimizers.get(optimizer)) is None:
            if len(self._optimizers) >= _MOST_OPTIMIZERS or self._observer.torch._C._current_graph_task_id() != -1:
                return  # there is one for each weight, which steps during the backward pass
            state = self._optimizers[optimizer] = _Optimizer()
            state.first_step = _steps_made_by(optimizer)
            state.first_extremes = self._finite.extremes_of(_weights_of(optimizer))
        state.is_stepping = True
        if state.version not in (-1, _version_of(optimizer)):
            state.changed_at = state.updates
        if state.updates in _FIRST_LOOKS or state.updates % state.apart == 0:
            began = time.monotonic()
            state.before = _copied([self._observer.sample(one) for one in _weights_of(optimizer)], self._observer.torch)
            self._spent_s += time.monotonic() - began

    def after_step(self, optimizer: Any, *_: object) -> None:
        if not ((state := self._optimizers.get(optimizer)) and state.is_stepping):  # a subclass's step has its parent's
            return
        observer, step = self._observer, state.updates
        state.is_stepping, state.updates, state.version = False, step + 1, _version_of(optimizer)
        observer.steps = max(observer.steps, state.updates)
        observer.collect()
        if step == 0:
            after = self._finite.extremes_of(_weights_of(optimizer))
            self._finite.hear_first_update(state.first_step, state.first_extremes, after)
        if ends := [group["params"][end] for group in optimizer.param_groups[:2] if group["params"] for end in (0, -1)]:
            self._finite.hear_update(state.first_step + step, [observer.sample(weight) for weight in ends])
        if state.unsynced_at < 0 and any(one.unsynced and not one.is_last_synced for one in self._models.all()):
            state.unsynced_at = step
        if state.before is not None:
            began, before, state.before = time.monotonic(), state.before, None
            self._look(optimizer, state, step, before)
            self._spent_s += time.monotonic() - began
            if self._spent_s > _ALLOWANCE_S + _SHARE_OF_TIME * (began - self._began):
                state.apart *= 2
            elif self._spent_s < _SHARE_OF_TIME * (began - self._began) / 2:
                state.apart = max(state.apart // 2, _LEAST_APART)

    def _look(self, optimizer: Any, state: _Optimizer, step: int, before: list[Any]) -> None:
        weights = _weights_of(optimizer)
        if len(weights) != len(before):
            return
        gradients = [self._observer.sample(weight.grad) for weight in weights]
        has_gradient = [weight.grad is not None for weight in weights]
        settings = _settings_of(optimizer)
        replicas = [self._facts_of(model, state, weights) for model in self._models.all() if model.is_replicated]
        self.learning.hear_step(optimizer, step)

        def judge(values: list[list[float]]) -> None:
            sampled = [
                Sampled(weight, values[n], values[len(weights) + n], has_gradient[n])
                for n, weight in enumerate(weights)
            ]
            if any(math.isnan(sum(one.values)) for one in sampled):
                self._finite.read()
                self._observer.read([], lambda _: self._finite.tell(state.first_step + max(step - 1, 0)))
                return
            self.learning.hear_look(optimizer, step, sampled, settings)
            for numbers, facts in replicas:
                if numbers:
                    chosen = [sampled[number] for number in numbers]
                    self._observer.send("replica", step=step, settings=settings, **facts, **self._sums(chosen))

        self._observer.read([*before, *gradients], judge)

    def _facts_of(self, model: WrappedModel, state: _Optimizer, weights: list[Any]) -> tuple[list[int], dict[str, Any]]:
        """Which of the weights are its own, and what could explain it if they differ from another rank's."""
        module = model.module()
        if len(model.ranks) == 1 or module is None:
            return [], {}
        known = {id(weight): name for name, weight in module.named_parameters() if name not in model.ignored}
        numbers = [number for number, weight in enumerate(weights) if id(weight) in known]
        own = [id(weights[number]) for number in numbers]
        names = [known[weight] for weight in own]
        is_news, state.names_sent[model.key] = state.names_sent.get(model.key) != names, names
        return numbers, {
            "key": checksum((model.key, names)),
            "ranks": model.ranks,
            "names": names if is_news else [],
            "first_step": state.first_step,
            "place": model.place,
            "added": [n for n, weight in enumerate(own) if weight not in model.averaged and weight not in model.frozen],
            "unfrozen": [
                n for n, weight in enumerate(own) if weight in model.frozen and weights[numbers[n]].requires_grad
            ],
            "synced": model.synced,
            "unsynced": model.unsynced,
            "unsynced_at": state.unsynced_at,
            "changed_at": state.changed_at,
            "loads": self._loads,
        }

    def _sums(self, sampled: list[Sampled]) -> dict[str, list[float]]:
        """With the margins within which another rank's count as equal."""
        finfo = self._observer.torch.finfo
        rounding = [max(_ROUNDING, finfo(one.weight.dtype).eps / 4) if one.values else 0.0 for one in sampled]
        return {
            "sums": [_weighted_sum(one.values) for one in sampled],
            "margins": [share * math.hypot(*one.values) for share, one in zip(rounding, sampled)],  # noqa: B905
            "gradient": [
                sum(_weighted_sum(one.gradient) for one in sampled),
                sum(math.hypot(*one.gradient) for one in sampled),
            ],
        }


def _weighted_sum(values: list[float]) -> float:
    """The rows of a softmax's gradient add up to nothing, so a plain sum might not move."""
    return sum(values) + sum(values[::3]) - sum(values[1::4]) / 2


def _copied(samples: list[Any], torch: Any) -> list[Any]:
    if len({one.device for one in samples}) != 1:
        return [one.clone() for one in samples]
    return list(torch.cat(samples).split([len(one) for one in samples]))


def _weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _version_of(optimizer: Any) -> int:
    """PyTorch counts the changes that are made to a tensor in place."""
    return sum(
        group["params"][0]._version + group["params"][-1]._version
        for group in optimizer.param_groups
        if group["params"]
    )


def _settings_of(optimizer: Any) -> dict[str, str]:
    settings = {"the optimizer": type(optimizer).__name__}
    for number, group in enumerate(optimizer.param_groups[:8]):
        where = f" of group {number}" if len(optimizer.param_groups) > 1 else ""
        for name, value in group.items():
            if isinstance(value, (int, float)) and not isinstance(value, bool):
                settings[f"{name}{where}"] = f"{value:.6g}"
            elif name == "betas" and all(isinstance(one, float) for one in value):
                settings[f"{name}{where}"] = str(tuple(value))
    return settings


def _steps_made_by(optimizer: Any) -> int:
    """Unless its count is on a device."""
    state = next(iter(optimizer.state.values()), None)
    count = state.get("step") if isinstance(state, dict) else None
    return int(count) if count is not None and getattr(count, "is_cpu", True) else 0
