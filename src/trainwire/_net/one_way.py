"""The last resort: addresses on which every pair connects in at least one direction."""

from __future__ import annotations

from collections.abc import Sequence

from trainwire._net.reach import Option

# The search is exponential at worst. Real one-way firewalls need a handful of steps.
_MAX_STEPS = 200_000


def choose_one_way(options_by_host: Sequence[Sequence[Option]]) -> tuple[Option, ...] | None:
    if not all(options_by_host):
        return None
    in_use = {link.source_ip for options in options_by_host for option in options for link in option.links if link.ok}
    ranked = [_undominated(options, in_use) for options in options_by_host]
    if all(options[0].blocked for options in ranked):
        return None  # no host could hold the store

    picks: list[Option] = []
    untried = [iter(ranked[0])]
    for _ in range(_MAX_STEPS):
        option = next(untried[-1], None)
        if option is None:
            if not picks:
                return None
            untried.pop()
            picks.pop()
        elif not any(peer < option.host and option.host in picks[peer].blocked for peer in option.blocked):
            picks.append(option)
            if len(picks) == len(ranked):
                return tuple(picks)
            untried.append(iter(ranked[len(picks)]))
    return None


def _undominated(options: Sequence[Option], in_use: set[str]) -> list[Option]:
    kept: list[Option] = []
    for option in sorted(options, key=lambda o: (len(o.blocked), o.exposed, o.address.ip not in in_use)):
        if not any(better.blocked <= option.blocked for better in kept):
            kept.append(option)
    return kept
