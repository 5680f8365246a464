"""The models that the job has wrapped in DDP or FSDP2, and the batches that they are fed."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from .._trainwire_torch import count_groups
from .finite import FiniteWatch
from .loaders import LoaderWatch
from .looking import Observer, checksum, sums_of, users_line

BATCHES_COMPARED = 12
_REPLAYED = 4
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks", "_trainwire_ddp.hook")


class WrappedModel:
    def __init__(self, module: Any, ranks: list[int], is_replicated: bool) -> None:
        self.module = weakref.ref(module)
        self.ranks = ranks  # those with which it shares its gradients
        self.is_replicated = is_replicated
        self.place = users_line()
        self.key = checksum(([name for name, _ in module.named_parameters()], ranks))
        self.ignored: set[str] = set()
        self.averaged = {id(weight) for weight in module.parameters() if weight.requires_grad}
        self.frozen = {id(weight) for weight in module.parameters() if not weight.requires_grad}
        self.synced = self.unsynced = 0  # forward passes with gradients, outside and inside `no_sync`
        self.is_last_synced = self.awaits_backward = False
        self.all_reduces = 0
        self.batches: list[list[float]] = []
        self.batches_asked = 0
        self.after_epoch: list[list[float]] = []  # the batches since the only pass of its loader has ended
        self.passes_after_epoch = 0


class Models:
    def __init__(self, observer: Observer, loaders: LoaderWatch, finite: FiniteWatch) -> None:
        self._observer, self._loaders, self._finite = observer, loaders, finite
        self._by_wrapper: weakref.WeakKeyDictionary[Any, WrappedModel] = weakref.WeakKeyDictionary()

    def all(self) -> list[WrappedModel]:
        return [model for model in self._by_wrapper.values() if model.module() is not None]

    def follow_ddp(self, module: Any) -> None:
        ddp, observer = module.DistributedDataParallel, self._observer
        observer.after(ddp, "__init__", self._hear_new_ddp)
        observer.before(ddp, "_pre_forward", self._hear_ddp_forward)
        observer.before(ddp, "register_comm_hook", self._hear_hook)

    def follow_fsdp(self, module: Any) -> None:
        self._observer.before(module.FSDPState, "_root_pre_forward", self._hear_fsdp_forward)

    def hear_backward(self) -> None:
        for model in self._by_wrapper.values():
            model.all_reduces += model.awaits_backward
            model.awaits_backward = False

    def finish(self) -> None:
        for model in self.all():
            if 0 < len(model.batches) < BATCHES_COMPARED:
                self._send_batches(model)

    def _hear_new_ddp(self, ddp: Any, _: None) -> None:
        ranks = self._observer.torch.distributed.get_process_group_ranks(ddp.process_group)
        # With `--sync-every`, the hosts are meant to differ.
        is_local_sgd = getattr(sys.modules.get("_trainwire_ddp"), "flag", "").startswith("--sync-every")
        model = self._by_wrapper[ddp] = WrappedModel(ddp.module, ranks, not is_local_sgd)
        model.ignored = set(ddp.parameters_to_ignore)
        self._finite.follow_gradients(ddp.module)

    def _hear_hook(self, ddp: Any, state: object = None, hook: Any = None) -> None:
        """One that we do not know may leave the ranks apart on purpose."""
        if model := self._by_wrapper.get(ddp):
            model.is_replicated &= str(getattr(hook, "__module__", "")).endswith(_AVERAGING_HOOKS)

    def _hear_ddp_forward(self, ddp: Any, /, *inputs: Any, **named: Any) -> None:
        if (model := self._by_wrapper.get(ddp)) and self._observer.torch.is_grad_enabled():
            model.is_last_synced = is_synced = ddp.require_backward_grad_sync
            model.awaits_backward |= is_synced
            model.synced, model.unsynced = model.synced + is_synced, model.unsynced + (not is_synced)
            self._hear_inputs(model, (*inputs, *named.values()))

    def _hear_fsdp_forward(self, state: Any, module: Any, inputs: Any, named: Any) -> None:
        if not (state._is_root and self._observer.torch.is_grad_enabled()):
            return
        if state not in self._by_wrapper:
            ranks = list(range(self._observer.torch.distributed.get_world_size()))
            self._by_wrapper[state] = WrappedModel(module, ranks, is_replicated=False)
        self._hear_inputs(self._by_wrapper[state], (*inputs, *named.values()))

    def _hear_inputs(self, model: WrappedModel, inputs: tuple[Any, ...]) -> None:
        observer = self._observer
        tensors = list(observer.tensors_in(inputs))
        for tensor in tensors:
            if tensor.is_floating_point():
                self._finite.hear_input(tensor)
        self._look_for_replay(model, tensors)
        if model.batches_asked >= BATCHES_COMPARED or not tensors or len(model.ranks) == 1:
            return
        model.batches_asked += 1
        # Beside further groups, some of these ranks may share a batch on purpose, as for parts of a sequence.
        if count_groups() > 1 and len(model.ranks) == observer.torch.distributed.get_world_size():
            return

        def keep(values: list[list[float]]) -> None:
            model.batches.append([value for some in values for value in some])
            if len(model.batches) == BATCHES_COMPARED:
                self._send_batches(model)

        observer.read([sums_of(tensor, observer.torch) for tensor in tensors], keep)

    def _look_for_replay(self, model: WrappedModel, tensors: list[Any]) -> None:
        """A loader that shuffles has run out, and the job goes on with the same batches in the same order."""
        if not (tensors and self._loaders.has_run_out) or model.passes_after_epoch >= _REPLAYED:
            return
        model.passes_after_epoch += 1
        place, step = self._loaders.latest[0], self._observer.steps - _REPLAYED + 1

        def compare(values: list[list[float]]) -> None:
            model.after_epoch.append([value for some in values for value in some])
            if model.after_epoch == model.batches[:_REPLAYED] and len(set(map(tuple, model.after_epoch))) == _REPLAYED:
                self._observer.send("same-order", place=place, step=max(step, 0), cause="replayed")

        self._observer.read([sums_of(tensor, self._observer.torch) for tensor in tensors], compare)

    def _send_batches(self, model: WrappedModel) -> None:
        place, kind = self._loaders.latest
        # Rounded, so that the same samples in another order count as the same batch.
        batches = [checksum([f"{value:.7g}" for value in batch]) for batch in model.batches]
        self._observer.send("batches", model=model.key, ranks=model.ranks, batches=batches, loader=place, source=kind)
