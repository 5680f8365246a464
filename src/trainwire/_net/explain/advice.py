"""Findings that do not stop a job."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from trainwire._net.candidates import needs_of
from trainwire._net.choose import NEAR_TIE, Choice, Mesh, faster_public_mesh, slowest_card_mbit, slowest_mbit
from trainwire._net.explain import codes
from trainwire._net.explain.collectives import check_findings
from trainwire._net.explain.fabric import fabric_findings
from trainwire._net.explain.words import Names, listing, speed
from trainwire._net.reach import CEILING_MBIT, Option, Reach
from trainwire._net.report import Finding, Fix, Report
from trainwire._net.settings import AVOID_VARIABLE, OUTSIDE_VARIABLE, USE_VARIABLE

_MIN_OPEN_FILES = 4096
_MIN_SHM_BYTES = 1 << 30
_RISK = "Training traffic is neither authenticated nor encrypted."


def advise(report: Report, choice: Choice | None) -> list[Finding]:
    names = Names(report.hosts)
    return [
        *check_findings(report),
        *_nccl_failure(report),
        *(public_address_findings(report, choice) if choice else ()),
        *fabric_findings(report, choice),
        *_versions(report, names),
        *_limits(report, names),
    ]


def _nccl_failure(report: Report) -> Iterator[Finding]:
    if failure := report.nccl_failure:
        yield replace(
            failure,
            headline=f"Gloo can train here, but NCCL cannot: {failure.headline}",
            cause=f"{failure.cause} The job may use Gloo, so it goes ahead, and NCCL's settings stay as they are.",
            fixes=(*failure.fixes, Fix("To say which the job uses, pass --backend gloo or --backend nccl.")),
        )


def _versions(report: Report, names: Names) -> Iterator[Finding]:
    for product in dict.fromkeys(product for checkup in report.checkups for product in checkup.versions):
        hosts = defaultdict(list)
        for index, checkup in enumerate(report.checkups):
            hosts[checkup.versions.get(product, "none")].append(index)
        if len(hosts) > 1:
            usual = max(hosts.values(), key=len)
            yield Finding(
                codes.VERSIONS_DIFFER,
                f"{product} differs between hosts: " + "; ".join(f"{v} on {names.of(on)}" for v, on in hosts.items()),
                "Mixed versions can fail at start-up, or hang in a collective.",
                (Fix(f"Install the same {product} on every host."),),
                tuple(index for on in hosts.values() if on is not usual for index in on),
            )


def _limits(report: Report, names: Names) -> Iterator[Finding]:
    checkups = list(enumerate(report.checkups))
    if few := {i: checkup.open_files for i, checkup in checkups if 0 <= checkup.open_files < _MIN_OPEN_FILES}:
        yield Finding(
            codes.FEW_OPEN_FILES,
            f"a process may open only {min(few.values())} files on {names.of(few)}",
            "Each rank holds a socket to every other in each group, and DataLoader workers pass tensors as files.",
            (Fix("ulimit -n 65536", tuple(few)),),
            tuple(few),
        )
    if small := {i: c.shm_bytes for i, c in checkups if c.shm_bytes and c.shm_bytes < _MIN_SHM_BYTES}:
        yield Finding(
            codes.SMALL_SHM,
            f"/dev/shm holds only {min(small.values()) >> 20} MiB on {names.of(small)}",
            "DataLoader workers and NCCL die with a bus error when it fills.",
            (Fix("With Docker pass --shm-size=8g; on Kubernetes mount an emptyDir of medium Memory at /dev/shm."),),
            tuple(small),
        )


def public_address_findings(report: Report, choice: Choice) -> Iterator[Finding]:
    """Warnings about public addresses: those that the job uses, and faster ones that it does not."""
    names = Names(report.hosts)
    if exposed := [pick for pick in choice.picks if pick.exposed]:
        is_for_speed = any(mesh.is_public_for_speed for mesh in choice.meshes)
        yield _taken_for_speed(exposed, names) if is_for_speed else _only_way(exposed, names)
    reach, mesh = Reach(report), choice.meshes[-1]
    if faster := faster_public_mesh(reach, needs_of(report.hosts, report.backend)[-1], mesh, with_routed=True):
        yield _passed_over(reach, mesh, faster)


def _only_way(exposed: list[Option], names: Names) -> Finding:
    dialled = {pick.host: next((link.via for link in pick.links if link.via), pick.address.ip) for pick in exposed}
    setting = OUTSIDE_VARIABLE if any(pick.is_translated for pick in exposed) else USE_VARIABLE
    return Finding(
        codes.PUBLIC_ADDRESS,
        f"only a public address works for {names.of(dialled)}: {listing(list(dialled.values()))}",
        _RISK,
        (Fix(f"Let only the job's hosts through the firewall. To accept this, set {setting}."),),
        tuple(dialled),
    )


def _taken_for_speed(exposed: list[Option], names: Names) -> Finding:
    hosts = tuple(dict.fromkeys(pick.host for pick in exposed))
    subnets = ",".join(dict.fromkeys(str(pick.address.subnet) for pick in exposed))
    return Finding(
        codes.PUBLIC_ADDRESS,
        f"the fastest network has public addresses on {names.of(hosts)}",
        f"The hosts share its subnet, so the job uses it. {_RISK}",
        (
            Fix(f"Let only the job's hosts through the firewall. To accept this, set {USE_VARIABLE}={subnets}"),
            Fix(f"To take the slower private network, set {AVOID_VARIABLE}={subnets}"),
        ),
        hosts,
    )


def _passed_over(reach: Reach, mesh: Mesh, faster: Mesh) -> Finding:
    ours, theirs = slowest_mbit(reach, mesh), slowest_mbit(reach, faster)
    if ours >= NEAR_TIE * CEILING_MBIT:
        ours, theirs = slowest_card_mbit(mesh), slowest_card_mbit(faster)
    public = [pick for pick in faster.picks if pick.exposed]
    return Finding(
        codes.PUBLIC_ADDRESS,
        f"passed over {listing(_interfaces(public))}, which has {speed(theirs)} against {speed(ours)}",
        f"Its addresses are public, and a router lies between the hosts. {_RISK}",
        (Fix(f"If you trust that network, set {USE_VARIABLE}={','.join(_interfaces(faster.picks))}"),),
        tuple(pick.host for pick in public),
    )


def _interfaces(options: Iterable[Option]) -> list[str]:
    return list(dict.fromkeys(option.address.interface for option in options))
