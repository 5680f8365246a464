"""The class that a RaySGD script extends. One instance lives in each worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainwire import get_context
from trainwire._run.config import check_type, refuse_if
from trainwire.sgd.torch.constants import NUM_STEPS, SCHEDULER_STEP_BATCH, SCHEDULER_STEP_EPOCH
from trainwire.sgd.utils import NUM_SAMPLES, AverageMeterCollection, TimerCollection
from trainwire.torch import prepare_data_loader, prepare_model


@dataclass
class Registered:
    """What `setup` handed over. The models are not wrapped."""

    models: list[Any] = field(default_factory=list)
    optimizers: list[Any] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    train_loader: Any = None
    validation_loader: Any = None


class TrainingOperator:
    """Override `setup`, and any of the epoch and batch methods.

    The default methods use `self.model`, `self.optimizer`, `self.criterion` and, if it is set, `self.scheduler`.
    """

    def __init__(
        self,
        config: dict[str, Any],
        world_rank: int,
        local_rank: int,
        is_distributed: bool = False,
        device: Any = None,
        use_gpu: bool = False,
        use_fp16: bool = False,
        use_tqdm: bool = False,
        wrap_ddp: bool = False,
        add_dist_sampler: bool = False,
        scheduler_step_freq: str | None = None,
    ) -> None:
        self.config = config
        self.world_rank = world_rank
        self.local_rank = local_rank
        self.device = device
        self.device_ids = [device.index] if use_gpu else None
        self.use_gpu = use_gpu
        self.use_fp16 = use_fp16
        self.use_tqdm = use_tqdm
        self.scheduler_step_freq = scheduler_step_freq
        self.global_step = 0
        self.timers = TimerCollection()
        self._wraps_models = is_distributed and wrap_ddp
        self._shards_loaders = is_distributed and add_dist_sampler
        self._registered = Registered()
        self.setup(config)

    def setup(self, config: dict[str, Any]) -> None:
        """Makes the models, optimizers and loaders, and passes them to `register` and `register_data`."""
        raise NotImplementedError(f"{type(self).__name__} must define setup(self, config).")

    def register(
        self,
        *,
        models: Any,
        optimizers: Any,
        criterion: Any = None,
        schedulers: Any = None,
        ddp_args: dict[str, Any] | None = None,
        apex_args: dict[str, Any] | None = None,
    ) -> tuple[Any, ...]:
        """Returns what it was given, in this order, ready to train. Each but `criterion` is one item or several."""
        import torch

        check_type("register(ddp_args)", ddp_args, dict)
        refuse_if(apex_args, "register(apex_args)", "use torch.autocast in train_batch.")
        if schedulers is not None and self.scheduler_step_freq is None:
            raise ValueError(
                "register(schedulers) needs TorchTrainer(scheduler_step_freq=...): 'batch', 'epoch' or 'manual'."
            )
        plain = [models] if isinstance(models, torch.nn.Module) else _listed(models)
        for model in plain:
            check_type("register(models)", model, torch.nn.Module)
        self._registered.models = plain
        self._registered.optimizers = _listed(optimizers)
        self._registered.schedulers = _listed(schedulers)

        strategy = "ddp" if self._wraps_models else None
        ready = [prepare_model(model, parallel_strategy=strategy, parallel_strategy_kwargs=ddp_args) for model in plain]
        if isinstance(criterion, torch.nn.Module):
            criterion.to(self.device)
        shaped = ready[0] if isinstance(models, torch.nn.Module) else tuple(ready) if type(models) is tuple else ready
        return (shaped, optimizers, *(part for part in (criterion, schedulers) if part is not None))

    def register_data(self, *, train_loader: Any = None, validation_loader: Any = None) -> None:
        """With several workers, each gets a share of every DataLoader: shuffled, unless it has its own sampler."""
        self._registered.train_loader = self._share_of(train_loader)
        self._registered.validation_loader = self._share_of(validation_loader)

    def train_epoch(self, iterator: Iterable[Any], info: dict[str, Any]) -> dict[str, Any]:
        """Calls `train_batch` for each batch, steps the scheduler, and returns the mean metrics."""
        self._part("model").train()
        meters = AverageMeterCollection()
        for index, batch in enumerate(self._with_progress(iterator, info, meters)):
            metrics = self.train_batch(batch, batch_info={"batch_idx": index, "global_step": self.global_step, **info})
            _record(meters, metrics, "train_batch")
            self._step_scheduler(SCHEDULER_STEP_BATCH)
            self.global_step += 1
        self._step_scheduler(SCHEDULER_STEP_EPOCH)
        return meters.summary()

    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """The batch's last item is the target, and the others are the model's arguments."""
        optimizer = self._part("optimizer")
        *inputs, target = self._on_device(batch)
        with self.timers.record("fwd"):
            loss = self._part("criterion")(self._part("model")(*inputs), target)
        with self.timers.record("grad"):
            optimizer.zero_grad()
            loss.backward()
        with self.timers.record("apply"):
            optimizer.step()
        return {"train_loss": loss.item(), NUM_SAMPLES: len(inputs[0])}

    def validate(self, val_iterator: Iterable[Any], info: dict[str, Any]) -> dict[str, Any]:
        """Calls `validate_batch` for each batch, without gradients, and returns the mean metrics."""
        import torch

        self._part("model").eval()
        meters = AverageMeterCollection()
        with torch.no_grad():
            for index, batch in enumerate(val_iterator):
                _record(meters, self.validate_batch(batch, {"batch_idx": index, **info}), "validate_batch")
        return meters.summary()

    def validate_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """`val_accuracy` means something only for a classifier."""
        *inputs, target = self._on_device(batch)
        with self.timers.record("eval_fwd"):
            output = self._part("model")(*inputs)
            loss = self._part("criterion")(output, target)
        classes = output.argmax(dim=1) if output.dim() > 1 else output
        is_comparable = classes.numel() == target.numel()
        hits = (classes.flatten() == target.flatten()).sum().item() if is_comparable else float("nan")
        return {"val_loss": loss.item(), "val_accuracy": hits / len(target), NUM_SAMPLES: len(target)}

    def state_dict(self) -> Any:
        """Override it to save state other than what was registered."""

    def load_state_dict(self, state_dict: Any) -> None:
        """Gets what `state_dict` returned."""

    @classmethod
    def from_creators(
        cls,
        model_creator: Callable[..., Any],
        optimizer_creator: Callable[..., Any],
        data_creator: Callable[..., Any] | None = None,
        loss_creator: Callable[..., Any] | None = None,
        scheduler_creator: Callable[..., Any] | None = None,
        serialize_data_creation: bool = True,
    ) -> type[TrainingOperator]:
        """An operator class whose `setup` calls these functions."""
        creators = Creators(
            model_creator, optimizer_creator, data_creator, loss_creator, scheduler_creator, serialize_data_creation
        )
        return type("CreatorOperator", (cls,), {"setup": lambda self, config: creators.set_up(self, config)})

    def _part(self, name: str) -> Any:
        if not hasattr(self, name):
            raise RuntimeError(f"Set self.{name} in {type(self).__name__}.setup, or override the methods that use it.")
        return getattr(self, name)

    def _step_scheduler(self, moment: str) -> None:
        scheduler = getattr(self, "scheduler", None)
        if scheduler is not None and self.scheduler_step_freq == moment:
            scheduler.step()

    def _on_device(self, batch: Iterable[Any]) -> Iterable[Any]:
        return [item.to(self.device, non_blocking=True) for item in batch] if self.use_gpu else batch

    def _share_of(self, loader: Any) -> Any:
        from torch.utils.data import DataLoader

        from trainwire.torch._sharding import ReshufflingSampler

        if not (self._shards_loaders and isinstance(loader, DataLoader)):
            return loader
        share = prepare_data_loader(loader, move_to_device=False)
        if share is not loader and type(share.sampler) is ReshufflingSampler:
            share.sampler.shuffle = True  # RaySGD shuffles even a loader that did not
        return share

    def _with_progress(
        self, batches: Iterable[Any], info: dict[str, Any], meters: AverageMeterCollection
    ) -> Iterator[Any]:
        if not self.use_tqdm or self.world_rank != 0:
            yield from batches
            return
        from tqdm import tqdm

        title = f"epoch {info.get('epoch_idx', 0) + 1}"
        bar = tqdm(batches, title, info.get(NUM_STEPS), leave=False, unit="batch")
        for batch in bar:
            yield batch
            bar.set_postfix(loss=meters.summary().get("last_train_loss"), refresh=False)


def _listed(items: Any) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, Iterable) else [items]


def _record(meters: AverageMeterCollection, metrics: object, method: str) -> None:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"{method} must return a dict of metrics, not {type(metrics).__name__}.")
    meters.update({name: value for name, value in metrics.items() if name != NUM_SAMPLES}, metrics.get(NUM_SAMPLES, 1))


@dataclass(frozen=True)
class Creators:
    """An operator's `setup`, made of the creator functions of earlier RaySGD scripts."""

    model: Callable[..., Any]
    optimizer: Callable[..., Any]
    data: Callable[..., Any] | None
    loss: Callable[..., Any] | None
    scheduler: Callable[..., Any] | None
    takes_turns: bool

    def __post_init__(self) -> None:
        if not (callable(self.model) and callable(self.optimizer)):
            raise ValueError("from_creators: model_creator and optimizer_creator must be functions.")

    def set_up(self, operator: Any, config: dict[str, Any]) -> None:
        import torch

        loaders = self._loaders(self.data, config) if self.data else []
        operator.register_data(**dict(zip(("train_loader", "validation_loader"), loaders, strict=False)))
        models = self.model(config)
        optimizers = self.optimizer(models, config)
        schedulers = self.scheduler(optimizers, config) if self.scheduler else None
        if self.loss:
            is_torchs_own = isinstance(self.loss, type) and issubclass(self.loss, torch.nn.modules.loss._Loss)
            operator.criterion = self.loss() if is_torchs_own else self.loss(config)
        criterion = getattr(operator, "criterion", None)
        models, *_ = operator.register(models=models, optimizers=optimizers, criterion=criterion, schedulers=schedulers)
        for name, items in {"model": models, "optimizer": optimizers, "scheduler": schedulers}.items():
            setattr(operator, f"{name}s", items)
            setattr(operator, name, next(iter(items), None) if isinstance(items, list | tuple) else items)

    def _loaders(self, create: Callable[..., Any], config: dict[str, Any]) -> list[Any]:
        import torch.distributed as dist

        # One worker of each host goes first, so that only it downloads the data.
        goes_first = not self.takes_turns or get_context().get_local_rank() == 0
        made = create(config) if goes_first else None
        if self.takes_turns:
            dist.barrier()
        if not goes_first:
            made = create(config)
        loaders = list(made) if isinstance(made, list | tuple) else [made]
        if made is None or len(loaders) not in (1, 2):
            raise ValueError("data_creator must return a training loader, or that and a validation loader.")
        return loaders
