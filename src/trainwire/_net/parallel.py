"""Further networks, which a job uses beside the chosen one.

Gloo hands its collectives to its devices in turn, and never splits one. So a slower link would hold the job back.
"""

from __future__ import annotations

from collections.abc import Sequence

from trainwire._net.reach import CEILING_MBIT, Option, Reach

LIKE_SPEED = 0.94
MAX_NETWORKS = 4
_RTT_SLACK_MS = 1.0
_TUNNEL_HEADER_BYTES = 256

Picks = tuple[Option, ...]  # by host


def further_networks(reach: Reach, first: Picks, ranked: Sequence[Sequence[Option]]) -> tuple[Picks, ...]:
    """`ranked`: each host's working options, the preferred first."""
    alike = [
        [option for option in options if _keeps_pace(reach, option, pick)]
        for pick, options in zip(first, ranked, strict=True)
    ]
    networks = [first]
    while len(networks) < MAX_NETWORKS:
        unused = [
            [option for option in options if all(_is_apart(option, picks[host]) for picks in networks)]
            for host, options in enumerate(alike)
        ]
        if not all(unused):
            break
        networks.append(tuple(options[0] for options in unused))
    return tuple(networks[1:])


def _keeps_pace(reach: Reach, option: Option, pick: Option) -> bool:
    address, chosen, mbit = option.address, pick.address, reach.mbit(pick)
    if option is pick or (option.exposed and not pick.exposed) or not 0 < mbit < float("inf"):
        return False
    return (
        reach.mbit(option) >= LIKE_SPEED * min(mbit, CEILING_MBIT)
        # A busy CPU times fast links alike, so the cards must agree; past the ceiling only they can tell.
        and address.advertised_mbit >= chosen.advertised_mbit
        and (mbit < CEILING_MBIT or chosen.advertised_mbit > 0)
        and reach.round_trip_ms(option) <= 2 * reach.round_trip_ms(pick) + _RTT_SLACK_MS
        # An MTU just below the other's is a tunnel's, which runs over the same wire.
        and not 0 < chosen.mtu - address.mtu < _TUNNEL_HEADER_BYTES
    )


def _is_apart(option: Option, other: Option) -> bool:
    """Whether they differ in the interface at both ends. Two cards on one subnet usually leave by the same."""
    ways_out = {(link.source, link.interface) for link in other.links}
    return (
        option.address.interface != other.address.interface
        and not (option.is_translated or other.is_translated)
        and not any((link.source, link.interface) in ways_out for link in option.links)
    )
