"""Rules for ranks that have made different calls, so that none will end the others' wait."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from trainwire._agent.protocol.records import Call
from trainwire._diagnosis.stuck.lineup import Collective, Lineup, RankPosition
from trainwire._diagnosis.stuck.verdict import Cause, RuleMatch
from trainwire._net.explain.words import listing, ranks

_SAME_CALLS = "Make the same collective calls in the same order on every rank. Only the work around them may differ."
_DECIDE_TOGETHER = "All ranks must share that decision. Average what it depends on with all_reduce, or broadcast it."
_EVEN_BATCHES = (
    "Give every rank equally many batches, as DistributedSampler does, and skip none on one rank alone. "
    "With DDP, `with model.join():` around the loop also works."
)


def who(positions: Iterable[RankPosition]) -> str:
    return ranks(one.rank for one in positions)


def subject(positions: Sequence[RankPosition], one: str = "", many: str = "") -> str:
    """The start of a sentence, with the verb that fits."""
    words = who(positions)
    return f"R{words[1:]} {one if len(positions) == 1 else many or one}".rstrip()


def split(positions: Iterable[RankPosition], key: Callable[[RankPosition], Hashable]) -> list[list[RankPosition]]:
    """The largest part comes first, and of equal ones, that which does what it has done before."""
    parts = defaultdict(list)
    for one in positions:
        parts[key(one)].append(one)
    return sorted(parts.values(), key=lambda part: (-len(part), not (part[0].is_training or part[0].repeats_itself)))


def unused_parameters(lineup: Lineup) -> RuleMatch | None:
    if not (culprits := [one for one in lineup.positions if one.records.unused_parameters]):
        return None
    in_backward = [one for one in lineup.waiting if one.is_training and not one.records.unused_parameters]
    if not (in_backward or lineup.snapshot.has_crashed):
        return None
    return RuleMatch(
        "unused-parameters",
        culprits,
        f"a backward pass on {who(culprits)} gave no gradient for {listing(culprits[0].records.unused_parameters)}",
        f"{subject(culprits, 'did not use')} every parameter in this step, and DDP waits for the gradients of all.",
        "Pass find_unused_parameters=True to DistributedDataParallel, or let every parameter add to the loss.",
        # A second backward pass may yet follow a wait for a rank that is merely late.
        is_certain=lineup.snapshot.has_crashed or not lineup.in_state("running", "holds-gil"),
    )


def lone_forward_pass(lineup: Lineup) -> RuleMatch | None:
    """Some ranks call the DDP wrapper behind a test of the rank. It begins a forward pass by sending its buffers."""
    sending = [
        one
        for one in lineup.waiting
        if one.is_training and one.op in ("broadcast", "DDP") and not _is_making_model(one)
    ]
    others = [one for one in lineup.positions if one not in sending]
    if not (sending and others and all(one.waits or one.seen.state == "returned" for one in others)):
        return None
    _, own, _ = _parted(sending[0], others[0])
    if not (branch := next((scope for scope in own if scope.kind == "rank"), None)):
        return None
    explanation = (
        f"{subject(sending, 'runs', 'run')} the model alone at {sending[0].place}, behind the test of the rank at "
        f"{branch.place}. A forward pass through DDP begins by sending its buffers, such as BatchNorm's, to all ranks."
    )
    fix = "Call model.module there, or let every rank evaluate."
    headline = f"only {who(sending)} {'calls' if len(sending) == 1 else 'call'} the DDP wrapper"
    return RuleMatch("different-collective", sending, headline, explanation, fix, is_certain=True)


def mismatch(lineup: Lineup) -> RuleMatch | None:
    """Members of a group have made different calls under one number."""
    for collective in sorted(lineup.collectives, key=lambda one: one.number):
        if len({_signature(call) for call in collective.calls.values()}) > 1:
            return _explain_mismatch(collective, [lineup.at(collective, rank) for rank in collective.calls])
    return None


def oversized_message(lineup: Lineup) -> RuleMatch | None:
    """Gloo aborts on it. The sender has gone on by then."""
    for one in lineup.waiting:
        if one.records.occasion == "aborted" and one.call and one.call.op == "recv":
            return RuleMatch(
                "different-shape",
                [one],
                f"rank {one.rank} aborted while it received from rank {one.call.peer}",
                f"Most likely rank {one.call.peer} sent more bytes than the tensor of rank {one.rank} holds.",
                "Receive into a tensor of the sender's shape and dtype. Where the shape varies, send it first.",
                is_certain=True,
            )
    return None


def uneven_batches(
    one: Sequence[RankPosition], other: Sequence[RankPosition], headline: str, is_certain: bool
) -> RuleMatch | None:
    """If one of the two sides is past a loop that the other is still in."""
    pairs = sorted(
        [(one, other), (other, one)], key=lambda pair: not (pair[0][0].is_training or pair[0][0].repeats_itself)
    )
    for stayers, leavers in pairs:
        loop: Scope | None = loop_left(stayers[0], leavers[0])
        has_finished = leavers[0].seen.state == "returned"
        # A library's loop, such as Lightning's, is not seen, but its backward pass is.
        if loop or (has_finished and stayers[0].is_training and not _is_making_model(stayers[0])):
            where = f"the loop at {loop.place}" if loop else "the training loop"
            left = subject(leavers, "has", "have") + (" finished" if has_finished else " gone on")
            still = f"{who(stayers)} {'is' if len(stayers) == 1 else 'are'} still in {where}"
            explanation = f"{left}, while {still}. Most likely {who(leavers)} had fewer batches, or skipped one."
            if place := _break_taken(stayers[0], leavers[0]):
                explanation = (
                    f"{left}, while {still}. Most likely {who(leavers)} left the loop at the break at {place}."
                )
                return RuleMatch(
                    "left-loop", leavers, headline, explanation, _DECIDE_TOGETHER, is_certain, [*one, *other]
                )
            culprits = min(leavers, stayers, key=len)
            return RuleMatch(
                "uneven-batches", culprits, headline, explanation, _EVEN_BATCHES, is_certain, [*one, *other]
            )
    return None


def different_branch(
    usual: Sequence[RankPosition], odd: Sequence[RankPosition], headline: str, is_certain: bool
) -> RuleMatch:
    if branch := rank_branch(odd[0], usual[0]):
        explanation = (
            f"{subject(odd, 'took')} another branch than the others, at the test of the rank at {branch.place}."
        )
    else:
        explanation = f"{subject(odd, 'took')} a branch that the others did not, or skipped a collective."
    return RuleMatch("different-collective", odd, headline, explanation, _SAME_CALLS, is_certain, [*usual, *odd])


def _explain_mismatch(collective: Collective, members: list[RankPosition]) -> RuleMatch:
    usual, *rest = split(members, lambda one: _signature(collective.calls[one.rank]))
    odd = [one for part in rest for one in part]
    headline, is_certain = f"ranks disagree about {collective.title}", not collective.group.has_transfers
    ours, theirs = collective.calls[usual[0].rank], collective.calls[odd[0].rank]
    if ours.caller == theirs.caller == "FSDP" and (ours.in_backward or theirs.in_backward):
        return RuleMatch(
            "unused-parameters",
            odd,
            headline,
            f"Most likely {who(odd)} used other parameters in this step than the rest. FSDP needs the same on all.",
            "Run the same modules on every rank. Add the output of one that is not needed to the loss, times zero.",
            is_certain,
            [*usual, *odd],
        )
    if finding := uneven_batches(usual, odd, headline, is_certain):
        return finding
    if (ours.op, ours.caller) != (theirs.op, theirs.caller):
        return different_branch(usual, odd, headline, is_certain)
    is_dtype = ours.shape == theirs.shape and ours.dtype != theirs.dtype
    explanation = f"{subject(odd, 'passed')} a tensor of another {'dtype' if is_dtype else 'shape'} than the others."
    if usual[0].place != odd[0].place:
        explanation += " The calls come from different lines, so they may not have been meant for each other."
    if ours.caller:
        fix = f"Build the same model on every rank, and run the same modules of it: {ours.caller} made this call."
    elif is_dtype:
        fix = "Convert the tensor to one dtype on every rank before the call."
    else:
        fix = "Pass the same shape on every rank: pad to the largest, or use all_gather_object where sizes vary."
    cause: Cause = "different-dtype" if is_dtype else "different-shape"
    return RuleMatch(cause, odd, headline, explanation, fix, is_certain, [*usual, *odd])


def _signature(call: Call) -> tuple[str, int]:
    """Calls that are alike in this end, even if their shapes differ. The parts of an all-to-all may be uneven."""
    return call.op, 0 if call.op.startswith("all_to_all") else call.size


def _is_making_model(position: RankPosition) -> bool:
    return any(frame.function == "__init__" for frame in position.frames if not frame.is_users)


# Compares the ways that two ranks took through the user's code.


class Scope(NamedTuple):
    kind: str  # one of a `Block`, or "line"
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def rank_branch(one: RankPosition, other: RankPosition) -> Scope | None:
    """The first test of the rank that only one of the two has passed."""
    _, own, others = _parted(one, other)
    return next((scope for scope in (*own, *others) if scope.kind == "rank"), None)


def loop_left(stayer: RankPosition, leaver: RankPosition) -> Scope | None:
    """The loop that `stayer` is still in, if `leaver` is past it and no test of the rank accounts for that."""
    shared, own, _ = _parted(stayer, leaver)
    if rank_branch(stayer, leaver) and not (stayer.is_training and leaver.seen.state == "returned"):
        return None
    # A model's loop over its layers, or any loop inside one step, has nothing to do with the data.
    loops = [scope for scope in own if scope.kind in ("batches", "loop") and scope.function != "forward"]
    if over_batches := [scope for scope in loops if scope.kind == "batches"]:
        return over_batches[-1]
    if not loops or any(scope.kind == "batches" for scope in shared):
        return None
    may_be_skipped = any(scope.kind == "branch" for scope in own[own.index(loops[-1]) :]) and not stayer.is_training
    return None if may_be_skipped else loops[-1]


def _break_taken(stayer: RankPosition, leaver: RankPosition) -> str:
    """The place of a `break` in a loop that only `leaver` is past, unless its loader has run out earlier."""
    if leaver.records.batches and leaver.records.batches != stayer.records.batches:
        return ""
    loops = [scope for scope in _parted(stayer, leaver)[1] if scope.place in stayer.records.breaks]
    return f"{loops[0].file}:{stayer.records.breaks[loops[0].place]}" if loops else ""


def _parted(one: RankPosition, other: RankPosition) -> tuple[list[Scope], list[Scope], list[Scope]]:
    """The scopes that both are in, and then those of each alone."""
    own, others = _scopes(one), _scopes(other)
    shared = 0
    while shared < min(len(own), len(others)) and own[shared] == others[shared]:
        shared += 1
    return own[:shared], own[shared:], others[shared:]


def _scopes(position: RankPosition) -> list[Scope]:
    """Outermost first. Files go by their last name, since hosts may keep the code in different folders."""
    scopes = []
    for frame in position.frames:
        if frame.is_users:
            blocks = [*position.records.blocks.get(f"{frame.file}:{frame.line}", ()), ("line", frame.line)]
            scopes += [Scope(kind, os.path.basename(frame.file), line, frame.function) for kind, line in blocks]
    return scopes
