"""Follows the steps on one rank, so as to know at any moment which state it could go on from."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainwire._boot._trainwire_ddp.settings import from_environment
from trainwire._boot._trainwire_torch import expect_gradients, nccl_backends
from trainwire.torch._progress.objects import StatefulObjects, are_same, sample
from trainwire.torch._progress.serialization import bytes_of, fill, is_sharded
from trainwire.torch._progress.state import Bookmark, LastUpdate, LoopPosition, RunHistory, TrainingState

_LARGE_BYTES = 1 << 16


class StepTracker:
    """The last place from which this rank can go on, and how far the weights have gone since."""

    def __init__(
        self,
        objects: StatefulObjects,
        models: Sequence[DistributedDataParallel],
        history: RunHistory,
        freeze: Callable[[Any], bytes],
        start: Bookmark | None,
    ) -> None:
        self.objects = objects
        self.models = models  # see `replicating_models`
        self.history = history
        self.buffers = ModuleBuffers([model.module for model in models] or objects.modules.values())
        self.updates = UpdateTracker(objects.optimizers.values())
        self.data = start.data if start else b""
        self.keeps_marks = False
        self.on_mark: Callable[[Bookmark, bool], None] | None = None  # it is also told whether the mark is a later one
        self.mark: Bookmark | None = None
        self.earlier: Bookmark | None = None
        self.position = LoopPosition()  # of the last step that has begun
        self.is_between_steps = False
        self.gpu_work = GpuWork()  # up to the mark
        self.untrained: dict[str, list[torch.Tensor]] = {}  # a sample, at the mark
        self.replay: StepReplay | None = None
        self.marked: tuple[int, int] | None = None  # the updates and the step at this process's last mark
        self._freeze = freeze
        self._first_step = start.position.step if start else 0
        self._orders: list[GradientOrder] = []
        self._buffers_at_mark: Callable[[], bytes] = bytes
        self._weights_after_loop: list[torch.Tensor] | None = None

    def keep_gradient_orders(self, known: Sequence[Sequence[int]]) -> None:
        orders = itertools.chain(known, itertools.repeat(()))
        self._orders = [GradientOrder(model, order) for model, order in zip(self.models, orders, strict=False)]

    def go_on_from(self, mark: Bookmark | None) -> None:
        """So that a fault before the first step loses nothing."""
        if mark and self.keeps_marks:
            self._move_to(mark.position, mark)

    def begin_step(self, position: LoopPosition) -> bool:
        """Returns whether it is a later step from which this rank can go on, since no gradients are pending."""
        self.finish_replay()
        self.updates.forget_failed()
        count, marked = self.updates.count, self.marked
        is_clean = not marked or count > marked[0] or position.step == marked[1] or not self.objects.optimizers
        if not is_clean or (self.replay and not self.replay.is_over):
            self._move_to(position, None)
            return False
        self.marked = (count, position.step)
        if position.step > self._first_step:
            self.buffers.leave_constants_out()
        for order in self._orders:
            order.stop_watching_if_known()
        if self.on_mark:
            self._move_to(position, self.mark_at(position))
        elif self.keeps_marks:
            self._move_to(position, self.mark_at(position, with_buffers=False), self.buffers.copy())
        else:
            self.replay = None
        return not marked or position.step > marked[1]

    def end_step(self, step: int) -> None:
        if self.replay:
            self.replay.end_step(step)

    def finish_replay(self) -> None:
        if self.replay and self.replay.is_over:
            self.replay.put_back()

    def end_loop(self, is_between_steps: bool) -> None:
        if self.keeps_marks:
            self._weights_after_loop, self.is_between_steps = sample(self.objects.trained.values()), is_between_steps

    def mark_at(self, position: LoopPosition, with_buffers: bool = True) -> Bookmark:
        settings, own = self.objects.settings(), self.objects.frozen_own(self._freeze)
        buffers = self.buffers.read() if with_buffers else b""
        if with_buffers:  # any of these may have come from a collective. Otherwise, whoever saves the mark confirms it.
            self.updates.collectives.confirm()
        return Bookmark(position, time.time(), self.updates.count, settings, own, buffers, self.data)

    def state_before(self, position: LoopPosition) -> TrainingState:
        """As that step begins."""
        return self._state_at(self.mark_at(position))

    def state(self) -> TrainingState:
        """No update may be under way."""
        after_loop = self._weights_after_loop
        if after_loop and not are_same(after_loop, sample(self.objects.trained.values())):
            raise RuntimeError("the script has put other weights into the model since its last step")
        now = self.objects.sample_untrained()
        changed = tuple(name for name, before in self.untrained.items() if not are_same(before, now[name]))
        updated = LastUpdate(self.position, self.updates.count, changed)
        state = self._state_at(self._with_buffers())._replace(earlier_mark=self.earlier, updated=updated)
        return self.replay.as_it_began(state) if self.replay else state

    def state_after(self, end: Bookmark) -> TrainingState:
        """At the end of a loop, with the way back to its last step."""
        return self._state_at(end)._replace(earlier_mark=self._with_buffers())

    def _move_to(self, position: LoopPosition, mark: Bookmark | None, buffers: Callable[[], bytes] = bytes) -> None:
        """`buffers` stands in for those that the mark lacks."""
        untrained = self.objects.sample_untrained() if mark else self.untrained
        is_new = mark is not None and (self.mark is None or mark.position.step > self.mark.position.step)
        with self.updates.lock:
            self.position, self._weights_after_loop, self.untrained = position, None, untrained
            self.is_between_steps = False
            if is_new:
                self.earlier = self.mark
            if mark:
                self.mark, self._buffers_at_mark, self.gpu_work = mark, buffers, GpuWork()
            if self.replay and self.replay.is_over:
                self.replay = None
        if mark and self.on_mark:
            self.on_mark(mark, is_new)

    def _state_at(self, mark: Bookmark) -> TrainingState:
        return TrainingState(
            large=self.objects.large(),
            mark=mark,
            earlier_mark=None,
            updated=LastUpdate(mark.position, mark.updates, ()),
            gradient_orders=[order.order for order in self._orders],
            **vars(self.history),
        )

    def _with_buffers(self) -> Bookmark:
        assert self.mark
        return self.mark._replace(buffers=self.mark.buffers or self._buffers_at_mark())


class StepReplay:
    """Finishes a step whose update was made before the fault, though the rest of it was not.

    That rest may step a scheduler, or validate, and no loop can be entered in its middle. So the step runs again with
    its update skipped, and what must not happen twice is then put back.
    """

    def __init__(self, state: TrainingState, buffers_after: bytes, steps: StepTracker) -> None:
        objects, buffers, updates = steps.objects, steps.buffers, steps.updates
        self.updated = state.updated
        self.is_over = False
        self._buffers_after = buffers_after or buffers.read()
        self._changed: dict[str, Any] = objects.untrained_part(state.large, state.updated.changed)
        self._objects = objects
        self._buffers = buffers
        self._updates = updates
        updates.made_before = state.updated.updates

    def end_step(self, step: int) -> None:
        if step == self.updated.position.step:
            self._buffers.load(self._buffers_after)
            self._updates.count, self._updates.made_before = max(self._updates.count, self.updated.updates), 0
            self.is_over = True
            self.put_back()

    def put_back(self) -> None:
        """Once more at the next mark, for objects that are changed only after an epoch."""
        self._objects.load_part(self._changed)

    def as_it_began(self, now: TrainingState) -> TrainingState:
        """For a fault that comes meanwhile."""
        large = dict(now.large)
        for name, state in self._changed.items():
            large[name] = {**large[name], **state} if name in self._objects.modules else state
        changed = tuple(dict.fromkeys(now.updated.changed + self.updated.changed))
        updated = self.updated._replace(updates=max(self.updated.updates, now.updated.updates), changed=changed)
        return now._replace(large=large, updated=updated)


class UpdateTracker:
    """Knows when an optimizer is changing the weights, keeps broken gradients from it, and can have it skip."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self.count = 0
        self.made_before = 0  # up to this count, updates are skipped: the weights have them from an earlier attempt
        self.is_under_way = False
        self.collectives = NcclErrorCheck()
        # For weights that are to be copied after a fault. An update that is queued behind a dead peer's all-reduce
        # would spoil them as soon as the watchdog aborts that. This waits for the GPU, so nothing else asks for it.
        self.confirms_each = False
        self.gpu_work = GpuWork()  # up to the last update
        self.lock = threading.Lock()  # whoever holds it may read the weights, unless an update is under way
        self.before_each: Callable[[], object] = lambda: None
        self._depth = 0  # a subclass's step() may call its parent's
        self._set_aside: list[tuple[dict[str, Any], Any]] = []
        self._hooks = [
            hook
            for optimizer in optimizers
            for hook in (optimizer.register_step_pre_hook(self._enter), optimizer.register_step_post_hook(self._leave))
        ]

    def forget_failed(self) -> None:
        """For a script that has caught an error in step(), and goes on."""
        self._depth, self.is_under_way = 0, False

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        closure: Any = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._begin(optimizer)
            return None

        def then_begin() -> Any:  # the closure holds the forward and backward passes, which change no weight
            loss = closure()
            if not self.is_under_way:
                self._begin(optimizer)
            return loss

        return ((args[0], then_begin, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": then_begin})

    def _begin(self, optimizer: Optimizer) -> None:
        if self.confirms_each:
            self.collectives.confirm()
        self.before_each()
        with self.lock:
            self.is_under_way = True
        if self.count < self.made_before:
            for group in optimizer.param_groups:
                self._set_aside.append((group, group["params"]))
                group["params"] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        while self._set_aside:
            group, weights = self._set_aside.pop()
            group["params"] = weights
        if self.confirms_each:
            self.collectives.confirm()  # some optimizers exchange weights. If that fails, the update stays under way.
        with self.lock:
            self.count, self.is_under_way, self.gpu_work = self.count + 1, False, GpuWork()


class NcclErrorCheck:
    """On NCCL, a collective that fails raises nothing. The watchdog aborts it, and the GPU goes on with its buffer.

    The watchdog notes its error first. So if the GPU has got past a collective and there is no error, it has succeeded.
    """

    def __init__(self) -> None:
        self._awaited = 0

    @property
    def can_be_confirmed(self) -> bool:
        """PyTorch shows that error from 2.7 on. Only these two modes abort."""
        mode = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", os.environ.get("NCCL_ASYNC_ERROR_HANDLING"))
        return mode not in ("1", "2") or all(hasattr(backend, "get_error") for backend in nccl_backends())

    def count(self) -> int:
        return _count_begun(nccl_backends())

    def confirm(self) -> None:
        """Raises unless all those have succeeded whose results this rank may have used."""
        if not (backends := nccl_backends()):
            return
        if (count := _count_begun(backends)) != self._awaited:
            _await_gpu()
            self._awaited = count
        for backend in backends:
            if hasattr(backend, "get_error") and (error := backend.get_error().name) != "SUCCESS":
                raise RuntimeError(f"Progress: the NCCL communicator was aborted ({error}), so this step is not kept.")

    def confirm_together(self) -> None:
        """Every rank calls it. Where PyTorch shows no error, an aborted communicator still refuses a collective."""
        if not self.can_be_confirmed:
            _await_gpu()
            dist.barrier()


def _count_begun(backends: list[Any]) -> int:
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def _await_gpu() -> None:
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()


class GpuWork:
    """What the main thread has asked of its GPU up to now."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None
        self._device = torch.cuda.current_device() if self._event else None

    @contextlib.contextmanager
    def then_beside_training(self) -> Iterator[None]:
        """For another thread. It copies on a stream of its own, since the main one may wait for a dead peer."""
        if self._event is None:
            yield
            return
        self._event.synchronize()
        with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.Stream()):
            yield


class ModuleBuffers:
    """Such as BatchNorm's statistics. A forward pass changes them, and differently on each rank.

    `read` gives a byte for each buffer that says whether it is there, and then their values.
    """

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._places: list[tuple[dict[str, Any], str]] = []
        for module in modules:
            saved = module.state_dict().keys()
            for name, buffer in module.named_buffers():
                if name in saved and not is_sharded(buffer):
                    owner, _, own_name = name.rpartition(".")
                    self._places.append((module.get_submodule(owner)._buffers, own_name))
        self.are_on_cpu = all(buffer.device.type == "cpu" for buffer in self._all())
        self._is_there = bytes([1] * len(self._places))
        self._unproven: dict[int, torch.Tensor] = {}
        self._read_places = self._places
        self._addresses: list[int] = []
        self._views: list[memoryview] = []

    def __bool__(self) -> bool:
        return any(self._is_there)

    def look_for_constants(self) -> None:
        self._unproven = {index: one.clone() for index, one in enumerate(self._all()) if one.nbytes > _LARGE_BYTES}

    def leave_constants_out(self) -> None:
        """Large buffers that a step has not changed, such as attention masks, are not worth copying at each."""
        if self._unproven:
            buffers = self._all()
            constant = {index for index, before in self._unproven.items() if torch.equal(before, buffers[index])}
            self._is_there, self._unproven = bytes(index not in constant for index in range(len(buffers))), {}
            self._read_places = list(itertools.compress(self._places, self._is_there))

    def read(self) -> bytes:
        return self.copy()()

    def copy(self) -> Callable[[], bytes]:
        """Returns what reads them as they are now. Only that waits for a GPU."""
        buffers, is_there = [owner[name] for owner, name in self._read_places], self._is_there
        if not buffers:
            return bytes
        if not self.are_on_cpu:
            joined = torch.cat([one.detach().reshape(-1).view(torch.uint8).to(buffers[0].device) for one in buffers])
            return lambda: is_there + bytes_of(joined)
        if (addresses := [buffer.data_ptr() for buffer in buffers]) != self._addresses:
            self._views = [bytes_of(buffer.detach()) for buffer in buffers]
            self._addresses = addresses if all(buffer.is_contiguous() for buffer in buffers) else []
        data = b"".join([is_there, *self._views])
        return lambda: data

    def load(self, data: bytes) -> None:
        """Buffers that have changed their size since are left as they are."""
        stream = io.BytesIO(data)
        buffers = [one for one, is_there in zip(self._all(), stream.read(len(self._places)), strict=False) if is_there]
        if len(data) == len(self._places) + sum(buffer.nbytes for buffer in buffers):
            for buffer in buffers:
                fill(buffer.detach(), stream.readinto)

    def _all(self) -> list[torch.Tensor]:
        return [owner[name] for owner, name in self._places]


def replicating_models(
    objects: StatefulObjects, world_size: int, candidates: Iterable[Any] = ()
) -> list[DistributedDataParallel]:
    """Empty unless they cover all that the optimizers train. The script may have given only the models inside them."""
    if world_size == 1 or not objects.trained or objects.meshes or objects.has_optimizer_by_rank:
        return []
    if from_environment(os.environ).sync_every > 1:  # then the hosts' weights differ
        return []
    order = {weight: number for number, weight in enumerate(objects.trained)}
    found, covered = {}, set()
    for model in [
        value for value in candidates or gc.get_objects() if issubclass(type(value), DistributedDataParallel)
    ]:
        trained = {id(weight) for weight in _reduced(model)} & order.keys()
        if trained and model.process_group.size() == world_size:
            found[min(map(order.__getitem__, trained))] = model
            covered |= trained
    needed = {number for number, weight in objects.trained.items() if weight.requires_grad}
    return [found[first] for first in sorted(found)] if covered >= needed else []


class GradientOrder:
    """After its first backward pass, DDP regroups its buckets in the order in which the gradients came.

    Among three ranks or more, the grouping decides the rounding of the sums. So a restart first repeats that order.
    """

    def __init__(self, model: DistributedDataParallel, known: Sequence[int]) -> None:
        self._weights = _reduced(model)
        self._seen: dict[int, None] = {}
        self._hooks: list[Any] = []
        if model.process_group.size() < 3 or model.find_unused_parameters or model.static_graph:
            return
        if len(known) == len(self._weights):
            self._seen = dict.fromkeys(known)
            self._repeat(model)
            return
        for number, weight in enumerate(self._weights):
            self._hooks.append(weight.register_post_accumulate_grad_hook(functools.partial(self._see, number)))

    @property
    def order(self) -> list[int]:
        return list(self._seen)

    def stop_watching_if_known(self) -> None:
        while self._hooks and len(self._seen) == len(self._weights):
            self._hooks.pop().remove()

    def _see(self, number: int, weight: torch.Tensor) -> None:
        self._seen.setdefault(number)

    def _repeat(self, model: DistributedDataParallel) -> None:
        if not expect_gradients(model):
            return
        for number in self._seen:
            self._weights[number].backward(torch.zeros_like(self._weights[number]))
        for weight in self._weights:
            weight.grad = None


def _reduced(model: DistributedDataParallel) -> list[torch.Tensor]:
    ignored = model.parameters_to_ignore
    return [weight for name, weight in model.module.named_parameters() if weight.requires_grad and name not in ignored]
