"""What a worker has seen of its job's training. A step is the number of updates that came before it in that process."""

from __future__ import annotations

from typing import Literal

import msgspec


class _Observation(msgspec.Struct, frozen=True, tag_field="kind"):
    pass


class Replica(_Observation, frozen=True, tag="replica"):
    """One optimizer's part of a DDP model, before a step."""

    key: int  # the same on all ranks that train these weights together
    ranks: tuple[int, ...]
    step: int
    sums: tuple[float, ...]  # of a few values of each weight
    margins: tuple[float, ...]  # within which another rank's count as equal
    names: tuple[str, ...] = ()  # only when they are new
    gradient: tuple[float, float] = (0.0, 0.0)  # a sum over this step's, and its scale
    settings: dict[str, str] = {}  # of the optimizer
    first_step: int = 0  # where the optimizer has gone on from
    place: str = ""  # where the model was wrapped
    added: tuple[int, ...] = ()  # the weights that it did not have then
    unfrozen: tuple[int, ...] = ()
    synced: int = 0  # forward passes through the wrapper, outside `no_sync`
    unsynced: int = 0
    unsynced_at: int = -1  # the first step that came straight after one inside it
    changed_at: int = -1  # the last step before which something else had changed the weights
    loads: tuple[tuple[Literal["weights", "optimizer"], str, int], ...] = ()  # with the place and the step


class Batches(_Observation, frozen=True, tag="batches"):
    """Checksums of the first that a wrapped model has been fed."""

    model: int
    ranks: tuple[int, ...]
    batches: tuple[int, ...]
    loader: str = ""
    source: Literal["", "stream", "whole", "share"] = ""  # share: it has a DistributedSampler


class Share(_Observation, frozen=True, tag="share"):
    """Of a DistributedSampler that shuffles."""

    place: str
    rank: int
    of: int
    seed: int


class WorkersRepeat(_Observation, frozen=True, tag="workers-repeat"):
    place: str
    workers: int


class SameOrder(_Observation, frozen=True, tag="same-order"):
    place: str
    step: int
    cause: Literal["no-set-epoch", "reseeded", "replayed"]


class NotFinite(_Observation, frozen=True, tag="not-finite"):
    step: int
    first: Literal["input", "loss", "gradient", ""]  # of those that this rank had in that step
    sees_gradients: bool
    place: str  # of the backward pass


class Unchanging(_Observation, frozen=True, tag="unchanging"):
    cause: Literal["no-optimizer", "replaced", "stale-optimizer", "no-gradient", "cut-off", "zero-rate", "rounded-away"]
    names: tuple[str, ...]
    count: int
    total: int
    step: int


class WroteFile(_Observation, frozen=True, tag="wrote"):
    file: int  # the same for all ranks that see this very file
    path: str
    place: str
    step: int


class Start(_Observation, frozen=True, tag="start"):
    ranks: tuple[int, ...]
    values: dict[str, str]


class End(_Observation, frozen=True, tag="end"):
    pass


Observation = Replica | Batches | Share | WorkersRepeat | SameOrder | NotFinite | Unchanging | WroteFile | Start | End
