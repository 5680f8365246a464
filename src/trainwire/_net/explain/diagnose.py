"""Says why no choice works, or why the one found may not: one finding for each fault."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from trainwire._net.candidates import Need, needs_of
from trainwire._net.choose import FAMILIES, Mesh, choose_mesh
from trainwire._net.explain import codes, confinement
from trainwire._net.explain.causes import Causes, observation
from trainwire._net.explain.faults import BrokenPair, broken_pairs, cut_off_hosts, nearest_miss
from trainwire._net.explain.tunnels import offer_tunnels
from trainwire._net.explain.words import Names, count
from trainwire._net.reach import Option, Reach
from trainwire._net.report import Finding, Report

_MAX_OBSERVATIONS = 4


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

    names, causes = Names(report.hosts), Causes(report, picks)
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
