"""Keeps a number or two of each input, loss, gradient and update, so as to say which was the first not to be finite."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any

from .looking import Observer, users_line

_READ_EVERY = 16  # updates
_KEPT = 512
_SMALL = 1 << 20


class FiniteWatch:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._unread: deque[tuple[str, int, Any]] = deque(maxlen=8 * _KEPT)  # what it is, the step, and its values
        self._since_update: deque[tuple[str, bool]] = deque(maxlen=_KEPT)  # and whether that was finite
        self._have_been_finite: set[str] = set()
        self._hooks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._updates = 0
        self._has_told = False
        self._backward_place = ""

    def follow_gradients(self, module: Any) -> None:
        """Before DDP averages them. A NaN flows back to the first layers, so one small weight there will do."""
        weights = [one for one in module.parameters() if one.requires_grad and self._observer.dense(one) is not None]
        if weights:
            small = [one for one in weights if one.numel() <= _SMALL] or weights[-1:]
            first = min(small[:2], key=lambda one: one.numel())  # a bias, if there is one
            with self._observer.torch.enable_grad():
                node = self._observer.torch.autograd.graph.get_gradient_edge(first).node
            node.register_prehook(self._observer.guarded(self._hear_gradient, in_any_thread=True))
            self._hooks[module] = node

    def hear_input(self, tensor: Any) -> None:
        self._keep("input", tensor.sum(dtype=self._observer.torch.float32))

    def hear_loss(self, loss: Any) -> None:
        self._backward_place = self._backward_place or users_line()
        self._keep("loss", loss.clone())  # the job may yet average it in place

    def hear_update(self, step: int, samples: list[Any]) -> None:
        if self._has_told:
            return
        samples = [one for one in samples if len(one) and one.device == samples[0].device] or samples[:1]
        self._unread.append(("weights", step, self._observer.torch.cat(samples)))
        self._updates += 1
        if self._updates % _READ_EVERY == 0:
            self.read()

    def extremes_of(self, weights: list[Any]) -> list[Any]:
        dense = [self._observer.dense(weight) for weight in weights]
        torch = self._observer.torch
        usable = [one for one in dense if one is not None and one.is_floating_point() and one.element_size() > 1]
        return [torch.stack(torch.aminmax(one)) for one in usable]

    def hear_first_update(self, step: int, before: list[Any], after: list[Any]) -> None:
        """It is seen whole: an optimizer that cannot work spoils only some values, and the next loss gets the blame."""

        def judge(values: list[list[float]]) -> None:
            are_finite = [all(map(math.isfinite, extremes)) for extremes in values]
            if any(was and not are_finite[len(before) + n] for n, was in enumerate(are_finite[: len(before)])):
                self.tell(step)

        if len(before) == len(after):
            self.read()
            self._observer.read([*before, *after], judge)

    def read(self) -> None:
        entries = [self._unread.popleft() for _ in range(len(self._unread))]

        def judge(values: list[list[float]]) -> None:
            for number, (kind, step, _) in enumerate(entries):
                self._judge(kind, step, values[number])

        self._observer.read([tensor.reshape(-1) for _, _, tensor in entries], judge)

    def tell(self, step: int) -> None:
        if not self._has_told:
            self._has_told = True
            bad = {kind for kind, is_finite in self._since_update if not is_finite}
            bad -= {"input"} - self._have_been_finite  # a mask may be infinite in every step
            first = next((kind for kind in ("input", "loss", "gradient") if kind in bad), "")
            sees = any(kind == "gradient" for kind, _ in self._since_update)
            self._observer.send("not-finite", step=step, first=first, sees_gradients=sees, place=self._backward_place)

    def _hear_gradient(self, gradients: tuple[Any, ...]) -> None:
        if gradients[0] is not None and (values := self._observer.dense(gradients[0])) is not None:
            self._keep("gradient", values.sum(dtype=self._observer.torch.float32))

    def _keep(self, kind: str, value: Any) -> None:
        if not self._has_told:
            self._unread.append((kind, 0, value))

    def _judge(self, kind: str, step: int, values: list[float]) -> None:
        total = sum(values)
        if kind != "weights":
            self._since_update.append((kind, math.isfinite(total)))
        elif math.isnan(total) or (math.isinf(total) and kind in self._have_been_finite):
            self.tell(step)
        else:
            seen = [*self._since_update, (kind, math.isfinite(total))]
            self._have_been_finite |= {one for one, _ in seen} - {one for one, is_finite in seen if not is_finite}
            self._since_update.clear()
