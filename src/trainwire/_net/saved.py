"""Reports as versioned JSON files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import msgspec

from trainwire._net.explain.examination import predict
from trainwire._net.explain.verdict import NetworkVerdict
from trainwire._net.pin import exports_for
from trainwire._net.report import FORMAT, Report, parse_ip
from trainwire._net.settings import parse_rules

MAX_BYTES = 256 << 20
_KIND = "trainwire-network-report"


def to_json(verdict: NetworkVerdict) -> str:
    """`measured` is the record. The rest is for people and scripts, and is derived again on reading."""
    report, choice = verdict.report, verdict.choice
    document = {
        "kind": _KIND,
        "format": FORMAT,
        "can_train": verdict.can_train,
        "findings": verdict.diagnosis.findings,
        "warnings": verdict.advice,
        "choice": [
            {
                "host": host.name,
                "addresses": [
                    {"for": mesh.backend, **msgspec.to_builtins(option.address)}
                    for mesh in choice.meshes
                    for option in mesh.in_use(index)
                ],
                "exports": exports_for(report, choice, index),
            }
            for index, host in enumerate(report.hosts)
        ]
        if choice
        else None,
        "without_trainwire": predict(report, choice),
        "measured": report,
    }
    return msgspec.json.format(msgspec.json.encode(document), indent=1).decode()


def load(path: Path) -> Report:
    """Raises ValueError, with the cause, for anything but a whole report."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than the {MAX_BYTES >> 20} MiB that a report may be")
    try:
        return _from_document(_first_document(data))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a report that can be read: {error}") from None


def _first_document(data: bytes) -> Any:
    # A launcher's log holds progress lines before the report, and one copy from each host.
    text = data.decode(json.detect_encoding(data))
    start = 0 if text.lstrip().startswith("{") else text.find("\n{") + 1
    return json.JSONDecoder().raw_decode(text[start:].lstrip())[0]


def _from_document(document: Any) -> Report:
    if not isinstance(document, dict) or document.get("kind") != _KIND:
        raise ValueError("it was not written by `trainwire doctor --json`")
    if document.get("format") != FORMAT:
        raise ValueError(
            f"it has format {document.get('format')!r}, and this trainwire reads {FORMAT}; upgrade trainwire"
        )
    report = msgspec.convert(document.get("measured"), Report, str_keys=True)
    _check(report)
    return report


def _check(report: Report) -> None:
    hosts = range(len(report.hosts))
    if not hosts and not report.aborted:
        raise ValueError("it lists no host")
    if len(report.checkups) not in (0, len(hosts)):
        raise ValueError("its check-ups do not match its hosts")
    if report.aborted and any(fix.hosts for fix in report.aborted.fixes):
        raise ValueError("a fix names a host that it does not list")
    if report.nccl_failure and any(host not in hosts for fix in report.nccl_failure.fixes for host in fix.hosts):
        raise ValueError("a fix names a host that it does not list")
    if report.tunnel_failure and any(fix.hosts for fix in report.tunnel_failure.fixes):
        raise ValueError("a fix for its tunnels names a host")
    if report.tunnels and (
        len(report.tunnels.ips) != len(hosts)
        or any(end not in hosts for link in report.tunnels.links for end in (link.source, link.target))
    ):
        raise ValueError("its tunnels do not match its hosts")
    if done := report.collectives:
        grouped = (host for result in (*done.together, *done.pairs) for host in result.hosts)
        if any(host not in hosts for host in (*done.devices, *grouped, *(bad.host for bad in done.bad))):
            raise ValueError("its check names a host that it does not list")
    held = [{address.ip for address in host.addresses} for host in report.hosts]
    for link in report.links:
        if any(end not in hosts for end in (link.source, link.target, link.answered_by or 0)):
            raise ValueError(f"a link to {link.ip} names a host that it does not list")
        if link.ip not in held[link.target] or link.source == link.target:
            raise ValueError(f"a link leads to {link.ip}, which is not an address of its target")
    for host in report.hosts:
        parse_rules([*host.settings.use, *host.settings.avoid], host.name)
        for ip in (host.known_as or "::", *host.also_known_as):
            parse_ip(ip)
    for ips in (ips for checkup in report.checkups for ips in checkup.resolved.values()):
        for ip in ips or ():
            parse_ip(ip)
