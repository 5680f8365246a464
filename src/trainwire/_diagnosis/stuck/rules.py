"""From a snapshot to a verdict. The first rule that applies gives it."""

from __future__ import annotations

from collections.abc import Sequence

from trainwire._diagnosis.stuck import disagreement
from trainwire._diagnosis.stuck.disagreement import different_branch, rank_branch, split, subject, uneven_batches, who
from trainwire._diagnosis.stuck.lineup import Lineup, RankPosition
from trainwire._diagnosis.stuck.snapshot import StallSnapshot, place_of, users_frame
from trainwire._diagnosis.stuck.verdict import RuleMatch, StallVerdict, how_it_died, to_verdict
from trainwire._net.explain.words import listing

_SMALL_BYTES = 1 << 20  # no working link takes long over this
_WITH_ROOT = ("broadcast", "reduce", "gather", "scatter")
_CHECK_NETWORK = "Run `trainwire doctor` on these hosts. If the link comes back in time, the job goes on."


def analyse(snapshot: StallSnapshot) -> StallVerdict:
    lineup = Lineup(snapshot)
    rules = (
        disagreement.unused_parameters,
        disagreement.lone_forward_pass,
        disagreement.mismatch,
        disagreement.oversized_message,
        _dead,
        _stopped,
        _cut_off,
        _finished_early,
        _loading,
        _absent,
        _all_arrived,
        _deadlock,
    )
    return to_verdict(lineup, next(filter(None, (rule(lineup) for rule in rules)), None) or _no_one_waits(lineup))


def _dead(lineup: Lineup) -> RuleMatch | None:
    aborted = [one for one in lineup.positions if one.records.occasion == "aborted"]
    if not (dead := lineup.in_state("dead", "raised") or aborted):
        return None
    if dead[0].seen.state == "raised":
        what, fix = "raised an error", "Read its traceback, in `trainwire logs`."
    elif dead[0].seen.out_of_memory:
        what, fix = "ran out of memory", "Lower the batch size or the number of workers on that host."
    else:
        what = how_it_died(dead[0].seen).replace("killed", "was killed")
        fix = "Read its last output. If there is none, `dmesg` on that host shows whether it ran out of memory."
    explanation = f"Rank {dead[0].rank} on {dead[0].seen.host} {what}, and the others cannot go on without it."
    return RuleMatch("dead", dead, f"{who(dead)} died", explanation, fix, bool(lineup.waiting))


def _stopped(lineup: Lineup) -> RuleMatch | None:
    if not (stopped := lineup.in_state("stopped")):
        return None
    explanation = f"{subject(stopped, 'has', 'have')} been stopped by a signal or a debugger."
    fix = "Let the process go on with `kill -CONT`, or detach the debugger. `trainwire status` shows its id."
    return RuleMatch("stopped", stopped, _waiting_for(lineup, stopped), explanation, fix)


def _cut_off(lineup: Lineup) -> RuleMatch | None:
    silent = lineup.in_state("unreachable")
    if lineup.snapshot.link_fault:
        explanation = lineup.snapshot.link_fault.partition("\n")[0].rstrip(".") + "."
        return RuleMatch("broken-link", silent, "a link between the hosts is broken", explanation, _CHECK_NETWORK)
    if not silent:
        return None
    hosts = listing(list(dict.fromkeys(one.seen.host for one in silent)))
    explanation = f"The link to {hosts} is broken, or else the host is down."
    return RuleMatch("broken-link", silent, f"nothing is heard from {who(silent)}", explanation, _CHECK_NETWORK)


def _finished_early(lineup: Lineup) -> RuleMatch | None:
    finished = _awaited(lineup, "returned")
    # A wait that was not recorded may just as well be for a rank that still runs.
    if not finished or (lineup.in_state("running", "holds-gil") and not _awaited(lineup, "returned", recorded=True)):
        return None
    waiting = split(_waiting_on(lineup, finished), lambda one: one.place)[0]
    headline = _waiting_for(lineup, finished)
    is_certain = _cannot_end(lineup, waiting) and not any(one.records.has_other_threads for one in finished)
    if finding := uneven_batches(waiting, finished, headline, is_certain):
        return finding
    if len(waiting) < len(finished) and rank_branch(waiting[0], finished[0]):
        return different_branch(finished, waiting, headline, is_certain)
    explanation = f"{subject(finished, 'has', 'have')} finished without making this call."
    fix = "Let every rank make the call before it returns or exits, or let none make it."
    return RuleMatch("never-arrived", finished, headline, explanation, fix, is_certain)


def _loading(lineup: Lineup) -> RuleMatch | None:
    late = _awaited(lineup, "running") if lineup.waiting else lineup.in_state("running")
    if not (loading := [one for one in late if one.seen.loading_s >= lineup.long_s]):
        return None
    explanation = (
        f"{subject(loading, 'has', 'have')} waited {loading[0].seen.loading_s:.0f} s for a batch from the data loader."
    )
    fix = "Check the storage that it reads. DataLoader(num_workers=0) shows the line, and timeout= makes it an error."
    if frame := users_frame(frames := loading[0].seen.loader_frames):
        explanation += f" A process of that loader stands at {place_of(frames)} in {frame.function}."
        fix = "Find what that line waits for. If it is a lock, the fork may have copied it while it was held."
    return RuleMatch("data-loader", loading, _waiting_for(lineup, loading), explanation, fix)


def _absent(lineup: Lineup) -> RuleMatch | None:
    if not (late := _awaited(lineup, "holds-gil") or _awaited(lineup, "running")):
        return None
    first, place = late[0], late[0].place or "start-up"
    if first.seen.state == "holds-gil":
        doing = f"holds the GIL at {place}"
    elif first.seen.still_s >= lineup.long_s:
        doing = f"has not moved from {place} for {first.seen.still_s:.0f} s"
    else:
        doing = f"is still at work, now at {place}"
    explanation = f"{subject(late, 'has', 'have')} not arrived. {'It' if len(late) == 1 else subject([first])} {doing}."
    if lineup.snapshot.has_crashed:
        fix = "If that is long work, give init_process_group a longer timeout. If not, find what that line waits for."
    else:
        fix = "If that is long work, such as an evaluation, do nothing. If not, find what that line waits for."
    return RuleMatch("never-arrived", late, _waiting_for(lineup, late), explanation, fix)


def _all_arrived(lineup: Lineup) -> RuleMatch | None:
    """Nobody is missing from a call, and yet it does not end."""
    inside = [one for one in lineup.waiting if one.call and not any(one.awaited)]
    if not inside and len(parts := split(lineup.waiting, lambda one: (one.op, one.place))) == 1:
        inside = [] if any(one.call for one in parts[0]) or parts[0][0].op in ("wait", "send", "recv") else parts[0]
    if not inside:
        return None
    first, snapshot = inside[0], lineup.snapshot
    headline = f"every rank that it needs is in {first.collective.title if first.collective else first.op}"
    members = first.collective.calls if first.collective else [one.rank for one in inside]
    crosses_hosts = len({snapshot.ranks[rank].host for rank in members}) > 1
    is_idle = all(one.seen.blocked_s >= lineup.long_s for one in inside)
    if (
        first.call
        and first.call.op in _WITH_ROOT
        and not first.call.caller
        and (is_idle or first.call.size < _SMALL_BYTES)
    ):
        explanation = f"Most likely the ranks name different roots for this {first.call.op}."
        if crosses_hosts:
            explanation += " If not, a link does not let its data through."
        fix = "Pass the same src or dst on every rank. It is a rank of the whole job, even in a smaller group."
        return RuleMatch("different-collective", [], headline, explanation, fix)
    is_quick = is_idle or (first.call is not None and first.call.size < _SMALL_BYTES)
    if first.call and is_quick and crosses_hosts:
        explanation = "The calls agree, so most likely their data does not get through a link."
        if snapshot.link_fault == "":
            explanation += " New connections work: a firewall or NAT may have dropped the job's, or lose large packets."
        if first.collective and first.collective.group.backend != "gloo":
            explanation += " A GPU that hangs in an earlier kernel looks the same."
        return RuleMatch("broken-link", [], headline, explanation, _CHECK_NETWORK)
    explanation = "No rank is missing. The call may just be slow, as when much data crosses a slow link."
    return RuleMatch("unknown", [], headline, explanation, "If it does not end, run `trainwire doctor` on these hosts.")


def _deadlock(lineup: Lineup) -> RuleMatch | None:
    """All who are waited for are waiting themselves."""
    if not (involved := _in_cycles(lineup)):
        return None
    is_certain = (
        not lineup.in_state("running", "holds-gil")
        and _cannot_end(lineup, lineup.waiting)
        and not any(one.records.has_other_threads for one in lineup.positions)
    )
    usual, *rest = split(involved, lambda one: (one.op, one.place))
    odd = [one for part in rest for one in part]
    headline = f"{who(involved)} wait for each other"
    if any(map(_is_transfer, involved)):
        fix = "Give each send a receive with the same tag, in the same order, or post them with batch_isend_irecv."
        explanation = "A send ends only when its peer receives, and a receive when its peer sends. No such pair meets."
        return RuleMatch("send-receive-deadlock", involved, headline, explanation, fix, is_certain)
    if odd and (finding := uneven_batches(usual, odd, headline, is_certain)):
        return finding
    if len(groups := dict.fromkeys(one.collective.group_title for one in involved if one.collective)) > 1:
        explanation = f"The ranks call {listing(list(groups))} in different orders, or one has skipped a call."
        fix = "Make the calls on all groups in one order, the same on every rank."
        culprits = odd if 0 < len(odd) < len(usual) else involved
        return RuleMatch("group-deadlock", culprits, headline, explanation, fix, is_certain)
    return different_branch(usual, odd, "ranks wait in different calls", is_certain) if odd else None


def _no_one_waits(lineup: Lineup) -> RuleMatch:
    running = lineup.in_state("holds-gil") or [one for one in lineup.positions if one.seen.state != "returned"]
    parts = split(running, lambda one: one.place)
    is_a_few = len(parts) > 1 or len(running) < len(lineup.positions)
    return RuleMatch(
        "unknown",
        parts[-1] if parts and is_a_few else [],
        "no rank is seen to wait for another",
        "It may be long work, or a wait for something outside the job, such as storage or a server.",
        "Look at what those lines wait for. `trainwire status --stacks` shows the whole stacks.",
    )


def _awaited(lineup: Lineup, state: str, recorded: bool = False) -> list[RankPosition]:
    """The ranks in that state that others wait for. Unless `recorded`, an unrecorded wait may be for any."""
    if not recorded and any(not one.call for one in lineup.waiting):
        return _awaited(lineup, state, recorded=True) or lineup.in_state(state)
    awaited = _union(lineup.waiting)
    return [one for one in lineup.in_state(state) if one.rank in awaited]


def _union(waiting: Sequence[RankPosition]) -> set[int]:
    distinct = {id(missing): missing for one in waiting for missing in one.awaited}  # a collective's members share one
    return set().union(*distinct.values())


def _waiting_on(lineup: Lineup, late: Sequence[RankPosition]) -> list[RankPosition]:
    numbers = {one.rank for one in late}
    recorded = [one for one in lineup.waiting if any(not numbers.isdisjoint(missing) for missing in one.awaited)]
    return recorded or [one for one in lineup.waiting if not one.call]


def _waiting_for(lineup: Lineup, late: Sequence[RankPosition]) -> str:
    if not (waiting := _waiting_on(lineup, late)):
        return f"{who(late)} {'stands' if len(late) == 1 else 'stand'} still"
    side = split(waiting, lambda one: one.collective or one.op)[0]
    call = side[0].collective.title if side[0].collective else side[0].op
    return f"{who(side)} {'waits' if len(side) == 1 else 'wait'} for {who(late)} in {call}"


def _in_cycles(lineup: Lineup) -> list[RankPosition]:
    """Leaves out those who merely wait for the deadlock to end, as at a later barrier."""
    involved = lineup.waiting
    while all(one.call for one in involved):
        awaited = _union(involved)
        if len(kept := [one for one in involved if one.rank in awaited]) == len(involved):
            break
        involved = kept
    return involved


def _is_transfer(position: RankPosition) -> bool:
    """A wait on a handle, with no collective unfinished, is for an `isend` or an `irecv`."""
    if position.call:
        return position.call.peer is not None
    return position.op in ("send", "recv") or (position.op == "wait" and _records_collectives(position))


def _records_collectives(position: RankPosition) -> bool:
    return any(group.calls for group in position.records.groups)


def _cannot_end(lineup: Lineup, waiting: Sequence[RankPosition]) -> bool:
    """Whether each is known to wait for the job's own ranks, and not for something that is on its way."""

    def is_known(one: RankPosition) -> bool:
        is_in_the_call = one.call is not None and any(one.awaited) and one.seen.waits_in not in ("", "wait")
        return is_in_the_call or one.seen.blocked_s >= lineup.long_s

    return lineup.snapshot.has_crashed or all(map(is_known, waiting))
