"""Compares the replicas of a DDP model, and says why they have drifted apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from trainwire._agent.protocol.observations import Replica
from trainwire._diagnosis.wrong.verdict import WrongVerdict, at, by_rank, capital, some_of
from trainwire._net.explain.words import ranks

_OPEN_STEPS = 64
_LONGEST_LOCAL_SGD = 2000  # steps between two averagings
_ROUNDING = 1e-4

Look = Mapping[int, Replica]  # by rank, at one step


class Reason(NamedTuple):
    cause: str
    explanation: str
    fix: str
    step: int | None = None  # where it knows better than the samples


class ReplicaComparison:
    """Of one optimizer's part of one model."""

    def __init__(self) -> None:
        self._names: tuple[str, ...] = ()
        self._open: dict[int, dict[int, Replica]] = defaultdict(dict)  # by step
        self._equal: Look | None = None  # the last at which they were
        self._first_apart: Look | None = None
        self._latest: Look | None = None

    def hear(self, rank: int, replica: Replica) -> WrongVerdict | None:
        self._names = replica.names or self._names
        look = self._open[replica.step]
        look[rank] = replica
        if len(self._open) > _OPEN_STEPS:  # a rank looks more rarely than this one
            del self._open[min(self._open)]
        if len(look) < len(replica.ranks) or len({len(one.sums) for one in look.values()} | {len(self._names)}) > 1:
            return None
        self._open.pop(replica.step, None)
        if not _differing(look):
            self._equal, self._first_apart, self._latest = look, None, None
            return None
        self._first_apart, self._latest = self._first_apart or look, look
        is_local_sgd = _never_averages(look) and (replica.step < _LONGEST_LOCAL_SGD or replica.changed_at >= 0)
        return None if is_local_sgd else self._verdict(look)

    def at_end(self) -> WrongVerdict | None:
        """Only now is it certain that steps under `no_sync` were not waiting for the weights to be averaged."""
        look = self._latest
        is_unaveraged = look and _never_averages(look) and not self._equal_after_start()
        return (
            self._verdict(look) if look and is_unaveraged and all(one.changed_at < 0 for one in look.values()) else None
        )

    def _equal_after_start(self) -> bool:
        return self._equal is not None and _any(self._equal).step > 1

    def _verdict(self, look: Look) -> WrongVerdict:
        numbers, odd = _differing(look), _odd_ranks(look)
        reason, first = _explain(look, self._equal, numbers, odd), _any(self._first_apart or look)
        last_equal = _any(self._equal).step if self._equal else -1
        step = first.step if reason.step is None else min(max(reason.step, last_equal), first.step)
        names = some_of([self._names[number] for number in numbers], len(numbers))
        seen = (
            f"{names} {'differs' if len(numbers) == 1 else 'differ'} between rank {min(look.keys() - set(odd))} "
            f"and {ranks(odd)}"
        )
        if equal := len(self._names) - len(numbers):
            seen += "; the other tensor is equal" if equal == 1 else f"; the other {equal} tensors are equal"
        offset = min(one.first_step for one in look.values())
        if reason.step is None and first.step > last_equal + 1:
            seen += f"; all were equal at step {offset + last_equal}"
        headline = "the ranks train different models"
        return WrongVerdict(
            "replicas-differ",
            reason.cause,
            offset + step,
            tuple(odd),
            headline,
            f"{seen}.",
            reason.explanation,
            reason.fix,
        )


def _explain(look: Look, equal: Look | None, numbers: list[int], odd: list[int]) -> Reason:
    one, before = _any(look), equal or {}
    wrapped = f"wrapped in DistributedDataParallel{f' ({one.place})' if one.place else ''}"
    if set(numbers) <= set(one.added):
        text = f"These were added after the model was {wrapped}, so their gradients are never averaged."
        return Reason("added-after-wrapping", text, "Make them before you wrap the model.")
    if set(numbers) <= {*one.added, *one.unfrozen}:
        text = f"These were frozen when the model was {wrapped}, so their gradients are never averaged."
        return Reason("unfrozen-after-wrapping", text, "Wrap the model again whenever you unfreeze weights.")
    if reason := _loaded_by_some(look, _any(equal).step if equal else 0):
        return reason
    passes = {rank: replica.synced + replica.unsynced for rank, replica in look.items()}
    earlier = {rank: replica.synced + replica.unsynced for rank, replica in before.items()}
    if not equal:
        text = f"The weights were changed after the model was {wrapped}, and differently on each rank."
        return Reason("changed-after-wrapping", text, "Set or load the weights before you wrap the model.")
    if passes == earlier or 0 in passes.values() or max(passes.values()) < one.step:
        text = (
            f"The model was {wrapped}, but forward passes go round the wrapper, as through model.module, "
            "so no gradient is averaged."
        )
        return Reason(
            "bypassed-wrapper",
            text,
            "Call the wrapper itself. Put other methods that you train through into forward().",
        )
    if unsynced := [replica.unsynced_at for replica in look.values() if replica.unsynced_at >= 0]:
        text = "The optimizer steps straight after a pass under no_sync(), on gradients that were not averaged."
        fix = "Make the last forward and backward pass before each step outside no_sync()."
        return Reason("not-averaged", text, fix, min(unsynced) + 1)
    for settings in (before, look):
        for name in one.settings:
            if (
                len(set((values := {rank: replica.settings.get(name) for rank, replica in settings.items()}).values()))
                > 1
            ):
                fix = (
                    "Give every rank the same value. Step a scheduler on all ranks, "
                    "and with a metric that is averaged over them."
                )
                return Reason(
                    "settings-differ",
                    (
                        f"{capital(name) if ' ' in name and name[:3] == 'the' else f'The setting {name}'} is "
                        f"{by_rank(values)}."
                    ),
                    fix,
                )
    if len(set(passes.values())) > 1:
        skipping = [rank for rank, made in passes.items() if made > min(passes.values())]
        text = f"{capital(ranks(skipping))} skipped an update that the others made."
        return Reason(
            "skipped-update", text, "Decide on all ranks together whether to skip a step, as with an all_reduce."
        )
    if changed := [rank for rank, replica in look.items() if replica.changed_at >= _any(equal).step]:
        text = f"Something other than the optimizer has changed the weights on {ranks(changed)}."
        return Reason(
            "changed-in-place",
            text,
            "Make that change alike on every rank, or broadcast its result.",
            look[changed[0]].changed_at,
        )
    if _gradients_differ(equal) or _gradients_differ(look):
        text = (
            "The gradients differ by rank when the optimizer steps. "
            "Something changes them after DDP has averaged them, or adds to them outside the wrapper."
        )
        return Reason(
            "gradients-differ",
            text,
            "Use the same scale, clipping and noise on every rank, and make every backward pass through the wrapper.",
        )
    text = (
        "The gradients are equal, so the optimizer's state differs, or it draws random numbers, "
        "or the weights are changed through .data."
    )
    return Reason("unknown", text, "Load the optimizer's state on every rank, and change weights alike on all.")


def _loaded_by_some(look: Look, since: int) -> Reason | None:
    for rank, replica in look.items():
        for what, place, step in replica.loads:
            loaders = [other for other, theirs in look.items() if (what, place, step) in theirs.loads]
            if len(loaders) < len(look) and (step >= since or what == "optimizer"):
                state = "the weights" if what == "weights" else "the optimizer's state"
                text = (
                    f"Only {ranks(loaders or [rank])} loaded {state}{at(place)}. "
                    "DDP copies weights only as it wraps a model."
                )
                return Reason("loaded-by-some", text, "Load on every rank.", step if what == "weights" else None)
    return None


def _any(look: Look) -> Replica:
    return look[min(look)]


def _apart(one: Replica, other: Replica) -> list[int]:
    rows = enumerate(zip(one.sums, other.sums, one.margins, strict=False))
    return [number for number, (own, theirs, margin) in rows if abs(own - theirs) > margin]


def _differing(look: Look) -> list[int]:
    first = _any(look)
    return sorted({number for other in look.values() if other.sums != first.sums for number in _apart(first, other)})


def _odd_ranks(look: Look) -> list[int]:
    """Those that differ from the first, or the first alone if all others agree."""
    odd = [rank for rank in sorted(look) if _apart(_any(look), look[rank])]
    do_agree = len(odd) == len(look) - 1 > 1 and not any(_apart(look[odd[0]], look[rank]) for rank in odd)
    return [min(look)] if do_agree else odd


def _never_averages(look: Look) -> bool:
    """As under local SGD, which averages the weights instead. That may have begun after a warm-up."""
    return all(
        one.unsynced_at >= 0
        and one.synced <= one.unsynced_at + 1 <= one.step
        and one.unsynced >= one.step - one.unsynced_at
        for one in look.values()
    )


def _gradients_differ(look: Look) -> bool:
    sums = [one.gradient[0] for one in look.values()]
    return max(sums) - min(sums) > _ROUNDING * max(one.gradient[1] for one in look.values())
