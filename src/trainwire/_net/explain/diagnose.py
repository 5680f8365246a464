"""Says why no choice works, or why the one found may not: one finding for each fault."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from trainwire._net.choose import FAMILIES, Mesh, choose_mesh
from trainwire._net.explain import codes, confinement
from trainwire._net.explain.causes import FaultCauses, observation
from trainwire._net.explain.confinement import offer_tunnels
from trainwire._net.explain.words import Names, count
from trainwire._net.nat import sighted_addresses
from trainwire._net.reach import Need, Option, Reach, needs_of
from trainwire._net.report import Finding, Link, Outcome, Report

_MAX_OBSERVATIONS = 4
# One fault looks different from its two ends. The earlier kind is the more telling.
KINDS = (
    codes.BEHIND_NAT,
    codes.WRONG_HOST,
    codes.LARGE_PACKETS_LOST,
    codes.PORTS_BLOCKED,
    codes.NO_ROUTE,
    codes.CONNECTION_REFUSED,
    codes.PEERS_UNREACHABLE,
)
_KIND_OF_OUTCOME = {
    Outcome.OWN_ADDRESS: codes.WRONG_HOST,
    Outcome.WRONG_HOST: codes.WRONG_HOST,
    Outcome.LARGE_PACKETS_LOST: codes.LARGE_PACKETS_LOST,
    Outcome.NO_ROUTE: codes.NO_ROUTE,
    Outcome.REFUSED: codes.CONNECTION_REFUSED,
}


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    picks: tuple[Option, ...] = ()  # the addresses that the findings speak of


def diagnose(report: Report) -> Diagnosis:
    """No findings means that every pair connects, in both directions."""
    direct = _diagnose_links(report)
    if report.tunnel_failure:
        return Diagnosis((report.tunnel_failure, *direct.findings), direct.picks)
    if report.tunnel_setting and direct.findings:
        first, *others = direct.findings
        offered = replace(first, fixes=(offer_tunnels(report.tunnel_setting), *first.fixes))
        return Diagnosis((offered, *others), direct.picks)
    return direct


def _diagnose_links(report: Report) -> Diagnosis:
    if report.aborted:
        return Diagnosis((report.aborted,))
    reach = Reach(report)
    needs = needs_of(report.hosts, report.backend)
    meshes = [choose_mesh(reach, need) for need in needs]
    for need, mesh in zip(needs, meshes, strict=True):
        if mesh is None:
            return _explain_failure(report, reach, need, meshes[0])
    picks = next((mesh.picks for mesh in meshes if mesh and mesh.one_way), ())
    return Diagnosis(_pair_findings(report, picks) if picks else (), picks)


def _explain_failure(report: Report, reach: Reach, need: Need, gloo: Mesh | None) -> Diagnosis:
    picks = nearest_miss(report, reach, need) or ()
    if need.backend == "nccl" and gloo and not gloo.one_way:
        stuck = {
            pick.host: pick.address
            for pick in gloo.picks
            if pick.address.secondary and (not picks or picks[pick.host].blocked)
        }
        if stuck:
            return Diagnosis((confinement.second_address(report, stuck),), picks)

    findings = _pair_findings(report, picks) if picks else (_address_finding(report, reach, need),)
    if confinement.settings_in_force(report, need):
        findings = (confinement.unusable_setting(report, need, findings[0]), *findings[1:])
    return Diagnosis(findings, picks)


def _address_finding(report: Report, reach: Reach, need: Need) -> Finding:
    lacking = {
        family: [host for host, options in enumerate(reach.options(need, family)) if not options] for family in FAMILIES
    }
    bare = sorted(set(lacking[4]) & set(lacking[6]))
    return confinement.no_address(report, bare) if bare else confinement.no_common_family(report, lacking)


def _pair_findings(report: Report, picks: Sequence[Option]) -> tuple[Finding, ...]:
    pairs = broken_pairs(report, picks)
    cut_off = cut_off_hosts(picks, pairs)
    groups: dict[str, list[BrokenPair]] = defaultdict(list)
    for pair in pairs:
        groups[codes.BAD_HOST if pair.hosts & cut_off else codes.ONE_WAY if pair.one_way else pair.kind].append(pair)

    names, causes = Names(report.hosts), FaultCauses(report, picks)
    findings = []
    for code, group in sorted(groups.items(), key=lambda item: (item[0] == codes.ONE_WAY, -len(item[1]))):
        kind = Counter(pair.kind for pair in group).most_common(1)[0][0]
        failed = [link for pair in sorted(group, key=lambda pair: pair.kind != kind) for link in pair.failed]
        cause, fixes = causes.explain(kind, failed)
        hosts = {end for pair in group for end in pair.hosts}
        if code == codes.BAD_HOST:
            hosts = cut_off
            headline = (
                f"{names.of(hosts)} cannot connect with any of the other {count(len(picks) - len(hosts), 'host')}"
            )
        elif code == codes.ONE_WAY:
            hosts = {link.target for link in failed}
            headline = (
                f"{names.of(link.source for link in failed)} cannot reach {names.of(hosts)}, though the reverse works"
            )
        elif len(group) == len(hosts) * (len(hosts) - 1) // 2:
            headline = f"{names.of(hosts)} cannot reach each other"
        else:
            headline = f"{count(len(group), 'pair')} among {names.of(hosts)} cannot connect"
        tried = [observation(link, names) for link in failed[:_MAX_OBSERVATIONS]]
        if len(failed) > _MAX_OBSERVATIONS:
            tried.append(f"and {len(failed) - _MAX_OBSERVATIONS} more")
        findings.append(Finding(code, headline, cause, tuple(fixes), tuple(sorted(hosts)), tuple(tried)))
    return tuple(findings)


# Finds the choice that came nearest to working, and the kind of fault on each of its broken pairs.


@dataclass(frozen=True)
class BrokenPair:
    hosts: frozenset[int]
    failed: tuple[Link, ...]
    kind: str
    one_way: bool


def nearest_miss(report: Report, reach: Reach, need: Need) -> tuple[Option, ...] | None:
    """None where the hosts have no address family in common."""

    def distance(option: Option) -> tuple[int, ...]:
        outcomes = [link.outcome for link in option.links]
        return (
            len(option.blocked),
            outcomes.count(Outcome.OWN_ADDRESS),
            option.address.ip != report.hosts[option.host].known_as,
            outcomes.count(Outcome.NO_ROUTE),
            option.exposed,
        )

    attempts = [
        tuple(min(options, key=distance) for options in by_host)
        for by_host in (reach.options(need, family) for family in FAMILIES)
        if all(by_host)
    ]
    return min(
        attempts, key=lambda picks: [sum(part) for part in zip(*map(distance, picks), strict=True)], default=None
    )


def broken_pairs(report: Report, picks: Sequence[Option]) -> list[BrokenPair]:
    translated = sighted_addresses(report)
    links_by_pair: dict[frozenset[int], list[Link]] = defaultdict(list)
    for link in (link for pick in picks for link in pick.links):
        links_by_pair[frozenset((link.source, link.target))].append(link)
    pairs = []
    for hosts, links in links_by_pair.items():
        kinds = {link: _kind(link, link.target in translated) for link in links if not link.ok}
        if failed := tuple(sorted(kinds, key=lambda link: (KINDS.index(kinds[link]), link.source))):
            pairs.append(BrokenPair(hosts, failed, kinds[failed[0]], one_way=len(failed) < len(links)))
    return sorted(pairs, key=lambda pair: sorted(pair.hosts))


def cut_off_hosts(picks: Sequence[Option], pairs: Sequence[BrokenPair]) -> set[int]:
    """Hosts that connect with no other, provided that most hosts are not like them."""
    dead = {pair.hosts for pair in pairs if not pair.one_way}
    connected = {
        end
        for pick in picks
        for link in pick.links
        if frozenset((link.source, link.target)) not in dead
        for end in (link.source, link.target)
    }
    isolated = set(range(len(picks))) - connected
    return isolated if len(isolated) < len(connected) else set()


def _kind(link: Link, target_is_translated: bool) -> str:
    if link.via and link.outcome is not Outcome.LARGE_PACKETS_LOST:
        return codes.BEHIND_NAT
    if link.open_port is not None:
        return codes.PORTS_BLOCKED
    # Cloud hosts have a translated address too, beside a private network on which they are neighbours.
    if target_is_translated and not link.via and not link.reaches_neighbour:
        return codes.BEHIND_NAT
    return _KIND_OF_OUTCOME.get(link.outcome, codes.PEERS_UNREACHABLE)
