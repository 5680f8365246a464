"""Findings that do not stop a job."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from trainwire._net.choose import Choice
from trainwire._net.explain import codes
from trainwire._net.explain.collectives import check_findings
from trainwire._net.explain.fabric import fabric_findings
from trainwire._net.explain.public import public_address_findings
from trainwire._net.explain.words import Names
from trainwire._net.report import Finding, Fix, Report

_MIN_OPEN_FILES = 4096
_MIN_SHM_BYTES = 1 << 30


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
