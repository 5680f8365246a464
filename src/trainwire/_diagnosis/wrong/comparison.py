"""Sets the ranks' observations side by side, and words all findings but those on replicas."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from trainwire._agent.protocol import observations as seen
from trainwire._diagnosis.wrong.replicas import ReplicaComparison
from trainwire._diagnosis.wrong.verdict import WrongVerdict, at, by_rank, capital, groups_of, some_of
from trainwire._net.explain.words import count, listing, ranks

_AWAIT_RANKS_S = 3.0
_MOST_KEPT = 4096  # of anything that a rank can make more of
_LEAST_DIFFERENT = 4  # batches. With fewer, the job overfits on purpose.
_SPLITS = {
    "": (
        "The data comes from no DataLoader, and is drawn alike on every rank.",
        "Seed its generator with the rank added, or give each rank its own part.",
    ),
    "stream": (
        "The loader{place} reads an IterableDataset that is not split by rank.",
        "Let each rank yield only its own part, as with itertools.islice(rows, rank, None, world_size).",
    ),
    "whole": (
        "The loader{place} has no DistributedSampler, so every rank reads all of the data.",
        "Pass sampler=DistributedSampler(dataset), and call its set_epoch in each epoch.",
    ),
    "share": (
        "The DistributedSampler of the loader{place} has the same rank on these.",
        "Leave out its rank and num_replicas, and make it after init_process_group.",
    ),
}
_NOT_FINITE = {
    "input": (
        "An input of the model was not finite on {who}, before its loss or any gradient.",
        "Find that sample, or skip such a batch on all ranks together.",
    ),
    "loss": (
        "The loss was not finite on {who}, before any gradient.",
        (
            "Check that batch's labels, and look for log(0), a division by zero, an overflow in float16, "
            "or too high a rate."
        ),
    ),
    "gradient": (
        "A gradient was not finite on {who}, although the loss was.",
        (
            "Look for sqrt, norm or pow at 0, or for NaN behind torch.where. "
            "torch.autograd.set_detect_anomaly(True) names the operation."
        ),
    ),
    "update": (
        "The losses and the gradients that were seen were finite, so the update itself went wrong.",
        "Lower the rate. With weights in float16, raise the optimizer's eps, or keep them in float32.",
    ),
    "backward": (
        "The loss was finite, so a gradient or the update itself came first.",
        (
            "torch.autograd.set_detect_anomaly(True) names the operation. With weights in float16, "
            "raise the optimizer's eps."
        ),
    ),
}
_SAME_ORDER = {
    "no-set-epoch": (
        "A DistributedSampler shuffles by its epoch, which has not changed.",
        "Call sampler.set_epoch(epoch) before each epoch.",
    ),
    "reseeded": (
        "Its generator is seeded alike before each epoch.",
        "Seed once before the loop, or add the epoch to the seed.",
    ),
    "replayed": (
        "The loader has run only once. Its batches were kept and are used again, as by itertools.cycle.",
        "Iterate over the loader anew for each epoch, and call its sampler's set_epoch before that.",
    ),
}
_UNCHANGING = {
    "no-optimizer": (
        "They get gradients, but are in no optimizer.",
        "Give them to the optimizer. If they are meant to be frozen, set requires_grad to False.",
    ),
    "replaced": (
        "They are in no optimizer, which holds others that the model no longer has.",
        "Make the optimizer after the last change to the model.",
    ),
    "stale-optimizer": (
        "The optimizer holds weights that are not those of the model that runs.",
        "Make the optimizer after the model is replaced, copied, sharded or converted.",
    ),
    "no-gradient": (
        "They have no gradient when the optimizer steps.",
        "Call zero_grad() before backward(), and not between it and step(). Do not detach the loss.",
    ),
    "cut-off": (
        "They are used in the forward pass, but get no gradient.",
        (
            "Look for detach(), .data or torch.tensor(x) after them. With activation checkpointing, "
            "pass use_reentrant=False."
        ),
    ),
    "zero-rate": (
        "The learning rate is 0, and stays so.",
        "Step the scheduler after each update, if its warm-up begins at 0.",
    ),
    "rounded-away": (
        "Each update is too small for weights of 16 bits, and is rounded away.",
        "Keep the weights in float32, and compute under torch.autocast.",
    ),
}


class RankComparison:
    """Of one job in one attempt. It may give a finding more than once."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._replicas: dict[int, ReplicaComparison] = defaultdict(ReplicaComparison)
        self._batches: dict[int, dict[int, seen.Batches]] = defaultdict(dict)
        self._shares: dict[str, dict[int, seen.Share]] = defaultdict(dict)
        self._starts: dict[tuple[int, ...], dict[int, seen.Start]] = defaultdict(dict)
        self._writers: dict[tuple[int, str, int], set[int]] = {}
        self._not_finite: dict[int, seen.NotFinite] = {}
        self._not_finite_at: float | None = None
        self._ended: set[int] = set()

    def hear(self, rank: int, observation: seen.Observation, now: float) -> Iterator[WrongVerdict]:
        if len(self._replicas) + len(self._batches) + len(self._shares) + len(self._starts) > _MOST_KEPT:
            return
        if verdict := self._compare(rank, observation, now):
            yield verdict
        if isinstance(observation, seen.End) and len(self._ended) == self._size:
            yield from filter(None, (one.at_end() for one in self._replicas.values()))
        yield from self.tick(now)

    def tick(self, now: float, is_over: bool = False) -> Iterator[WrongVerdict]:
        """A rank that shares no gradients with the others may stay finite."""
        if self._not_finite_at is not None:
            have_all_said = len(self._not_finite.keys() | self._ended) == self._size
            if have_all_said or is_over or now >= self._not_finite_at + _AWAIT_RANKS_S:
                self._not_finite_at = None
                yield _not_finite(self._not_finite)

    def _compare(self, rank: int, one: seen.Observation, now: float) -> WrongVerdict | None:
        match one:
            case seen.Replica():
                return self._replicas[one.key].hear(rank, one)
            case seen.Batches():
                self._batches[one.model][rank] = one
                return (
                    _same_batches(self._batches.pop(one.model))
                    if len(self._batches[one.model]) == len(one.ranks)
                    else None
                )
            case seen.Share():
                self._shares[one.place][rank] = one
                return _overlap(self._shares.pop(one.place)) if len(self._shares[one.place]) == self._size else None
            case seen.Start():
                self._starts[one.ranks][rank] = one
                return (
                    _unlike_start(self._starts.pop(one.ranks))
                    if len(self._starts[one.ranks]) == len(one.ranks)
                    else None
                )
            case seen.WroteFile():
                return self._hear_write(rank, one)
            case seen.NotFinite():
                self._not_finite_at = self._not_finite_at if self._not_finite else now
                self._not_finite[rank] = one
            case seen.End():
                self._ended.add(rank)
            case _:
                return _of_one_rank(rank, one)
        return None

    def _hear_write(self, rank: int, wrote: seen.WroteFile) -> WrongVerdict | None:
        if len(self._writers) > _MOST_KEPT:
            del self._writers[next(iter(self._writers))]
        writers = self._writers.setdefault((wrote.file, wrote.place, wrote.step), set())
        writers.add(rank)
        if len(writers) < 2:
            return None
        return WrongVerdict(
            "one-file",
            "one-file",
            wrote.step or None,
            tuple(sorted(writers)),
            "several ranks write one file",
            f"{capital(ranks(writers))} each write {wrote.path}{at(wrote.place)}.",
            "Each begins it anew, so it ends up as one rank's, or as a mixture that cannot be read.",
            "Write it on rank 0 only, or put the rank into its name.",
            subject=wrote.place,
        )


def _same_batches(by: Mapping[int, seen.Batches]) -> WrongVerdict | None:
    batches, alike = next(iter(groups_of({rank: one.batches for rank, one in by.items()}).items()))
    if len(alike) < 2 or len(set(batches)) < _LEAST_DIFFERENT:
        return None
    one = by[alike[0]]
    explanation, fix = _SPLITS[one.source]
    text = f"The first {len(batches)} batches were the same on {ranks(alike)}, so more ranks add nothing."
    headline = "ranks train on the same batches"
    return WrongVerdict(
        "same-batches",
        one.source or "no-loader",
        0,
        tuple(alike),
        headline,
        text,
        explanation.format(place=at(one.loader)),
        fix,
    )


def _overlap(by: Mapping[int, seen.Share]) -> WrongVerdict | None:
    """Ranks that take turns in one order must shuffle alike."""
    seeds, one = {rank: share.seed for rank, share in by.items()}, by[min(by)]
    if len(set(seeds.values())) == 1 or sorted((share.rank, share.of) for share in by.values()) != [
        (n, len(by)) for n in range(len(by))
    ]:
        return None
    return WrongVerdict(
        "same-batches",
        "seeds-differ",
        0,
        tuple(sorted(by)),
        "the ranks' shares of the data overlap",
        f"The seed of the DistributedSampler of the loader{at(one.place)} is {by_rank(seeds)}.",
        "Each rank takes its turns in another order, so some samples come twice in an epoch, and others never.",
        "Give the sampler the same seed on every rank.",
    )


def _unlike_start(by: Mapping[int, seen.Start]) -> WrongVerdict | None:
    names = set.intersection(*(set(one.values) for one in by.values()))
    values = {name: {rank: one.values[name] for rank, one in by.items()} for name in sorted(names)}
    if not (differing := {name: found for name, found in values.items() if len(set(found.values())) > 1}):
        return None
    lines = []
    for name, found in list(differing.items())[:4]:
        sides = [ranks(group) for group in groups_of(found).values()][:3]
        is_checksum = name.startswith(("the code", "the content"))
        lines.append(f"{name} differs between {listing(sides)}" if is_checksum else f"{name} is {by_rank(found)}")
    odd = [rank for group in list(groups_of(next(iter(differing.values()))).values())[1:] for rank in group]
    return WrongVerdict(
        "unlike-start",
        "unlike-start",
        0,
        tuple(sorted(odd)),
        "the ranks have started with different settings or code",
        f"{capital('; '.join(lines))}.",
        "Their gradients are averaged as if they came from one program.",
        "Give every host the same command, files and libraries.",
    )


def _not_finite(by: Mapping[int, seen.NotFinite]) -> WrongVerdict:
    step = min(one.step for one in by.values())
    earliest = {rank: one for rank, one in by.items() if one.step == step}
    unseen = "update" if all(one.sees_gradients for one in earliest.values()) else "backward"
    first = next(
        (kind for kind in ("input", "loss", "gradient") if any(one.first == kind for one in earliest.values())), unseen
    )
    sources = sorted(rank for rank, one in earliest.items() if one.first == first) or sorted(earliest)
    explanation, fix = _NOT_FINITE[first]
    text = f"They hold NaN or infinity on {ranks(by)}, from the backward pass{at(by[sources[0]].place)} on."
    return WrongVerdict(
        "not-finite",
        first,
        step,
        tuple(sources),
        "the weights are no longer finite",
        text,
        explanation.format(who=ranks(sources)),
        fix,
    )


def _of_one_rank(rank: int, one: seen.Unchanging | seen.SameOrder | seen.WorkersRepeat) -> WrongVerdict:
    if isinstance(one, seen.Unchanging):
        text = (
            f"{one.count} of {count(one.total, 'tensor')} {'has' if one.count == 1 else 'have'} not moved: "
            f"{some_of(one.names, one.count)}."
        )
        return WrongVerdict(
            "unchanging",
            one.cause,
            one.step,
            (rank,),
            "weights that should learn never change",
            text,
            *_UNCHANGING[one.cause],
        )
    if isinstance(one, seen.WorkersRepeat):
        text = f"The loader{at(one.place)} gives each batch {one.workers} times in a row."
        explanation = f"Each of its {one.workers} processes reads the whole IterableDataset."
        fix = "Let each yield only its own part, by torch.utils.data.get_worker_info()."
        return WrongVerdict(
            "same-batches",
            "workers-repeat",
            0,
            (rank,),
            "the job trains on each batch several times",
            text,
            explanation,
            fix,
        )
    text = f"The loader{at(one.place)} is meant to shuffle, and has begun this epoch as it did the last."
    headline = "every epoch has the same order"
    return WrongVerdict("same-order", one.cause, one.step, (rank,), headline, text, *_SAME_ORDER[one.cause])
