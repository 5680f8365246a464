"""Words for the results of the check."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from trainwire._net.explain import codes
from trainwire._net.explain.gpu_errors import recognise
from trainwire._net.explain.render import table
from trainwire._net.explain.words import Names, count, listing, printable
from trainwire._net.report import BadHost, Collectives, Finding, Fix, GroupResult, Report

_MAX_ROWS = 16
_NO_SINGLE = "No single host was found at fault, so look at what the hosts have in common."
_BACKENDS = {"gloo": "Gloo", "nccl": "NCCL"}


def what_is_wrong(bad: BadHost) -> str:
    """The rest of a sentence that begins with the host's name."""
    if bad.kind == "slow":
        return f"is slow: {gbytes(bad.bus_gbytes)} with any partner, where the others reach {gbytes(bad.usual_gbytes)}"
    what = "gives wrong results" if bad.kind == "wrong" else "fails the check"
    return printable(f"{what}: {_first_line(bad.error)}")


def unexplained_failure(collectives: Collectives) -> GroupResult | None:
    """One among hosts of which none was found at fault. A sum that was wrong only once counts too."""
    bad = {one.host for one in collectives.bad}
    suspect = [*collectives.together[-1:], *(pair for pair in collectives.pairs if pair.is_wrong)]
    return next((result for result in suspect if result.error and bad.isdisjoint(result.hosts)), None)


def has_failed(collectives: Collectives | None) -> bool:
    if not collectives:
        return False
    return bool(unexplained_failure(collectives)) or any(bad.kind != "slow" for bad in collectives.bad)


def check_findings(report: Report) -> Iterator[Finding]:
    if not (collectives := report.collectives):
        return
    names = Names(report.hosts)
    alike: dict[str, list[BadHost]] = defaultdict(list)
    for bad in collectives.bad:
        alike[what_is_wrong(bad)].append(bad)
    for what, (bad, *others) in alike.items():
        hosts = (bad.host, *(other.host for other in others))
        headline = f"{names[bad.host]} {what}" + (f". The same goes for {names.of(hosts[1:])}" if others else "")
        exclude = "--exclude " + ",".join(report.hosts[host].name for host in hosts)
        if bad.kind == "slow":
            cause = "Every step of a job waits for its slowest link. This host's cable, port or card may be degraded."
            yield Finding(codes.SLOW_HOST, headline, cause, (Fix(f"Mend it, or pass {exclude}."),), hosts)
        else:
            last = f"To go on with the other hosts, pass {exclude}." if len(hosts) < len(report.hosts) else _NO_SINGLE
            yield _failure(headline, bad.error, bad.kind == "wrong", hosts, last)
    if result := unexplained_failure(collectives):
        headline = f"the all-reduce on {names.of(result.hosts)} failed: {_first_line(result.error)}"
        yield _failure(headline, result.error, result.is_wrong, result.hosts, _NO_SINGLE)


def _failure(headline: str, error: str, is_wrong: bool, hosts: tuple[int, ...], last: str) -> Finding:
    if is_wrong:
        cause = "Faulty memory, a faulty device or a network card changes numbers, and would spoil a model silently."
        return Finding(codes.WRONG_RESULTS, headline, cause, (Fix(last),), hosts)
    if known := recognise(error):
        return Finding(known.code, headline, known.cause, (Fix(known.fix), Fix(last)), hosts)
    return Finding(codes.CHECK_FAILED, headline, " ".join(error.split()), (Fix(last),), hosts)


def summarise(report: Report) -> str:
    """One line, on the hosts that passed. Empty if none did."""
    collectives = report.collectives
    if not collectives or collectives.skipped:
        return f"not checked: {collectives.skipped}" if collectives else ""
    if not collectives.together or (last := collectives.together[-1]).error:
        return ""
    who = f"{count(last.ranks, 'device')} on {count(len(last.hosts), 'host')}"
    text = f"{who} passed the check in {collectives.seconds:.1f} s"
    if last.ranks > 1:
        over = f" over {listing(sorted(set(filter(None, last.networks))))}" if last.networks else ""
        text += f"; bus bandwidth {gbytes(last.bus_gbytes)} with {_BACKENDS.get(report.backend)}{over}"
    return printable(text)


def render_collectives(report: Report, verbose: bool) -> str:
    collectives, names = report.collectives, Names(report.hosts)
    if not collectives or collectives.skipped:
        return f"Collectives: {summarise(report)}."
    products = [["host", "devices", "slowest matrix product"]]
    for host, devices in sorted(collectives.devices.items()):
        kinds = listing(sorted({device.name for device in devices}))
        slowest = min((device.gflops for device in devices), default=0)
        products.append([names[host], f"{len(devices)} x {kinds}", f"{slowest:,.0f} GFLOP/s"])
    sums = [["all-reduce on", "ranks", "size", "bus bandwidth"]]
    for result in sorted([*collectives.together, *collectives.pairs], key=lambda result: result.round):
        size, outcome = f"{result.bytes / 2**20:g} MiB", gbytes(result.bus_gbytes) if result.ranks > 1 else "-"
        if result.error:
            size, outcome = "-", "wrong results" if result.is_wrong else "failed"
        who = "all hosts" if len(result.hosts) == len(report.hosts) > 1 else names.of(result.hosts)
        sums.append([who, str(result.ranks), size, outcome])
    title = f"Collectives: {summarise(report) or 'the check failed'}."
    return "\n\n".join([title, *(_shortened(rows, verbose) for rows in (products, sums) if len(rows) > 1)])


def gbytes(value: float) -> str:
    return f"{value:.2f} GB/s" if value >= 0.1 else f"{1000 * value:.3g} MB/s"


def _shortened(rows: list[list[str]], verbose: bool) -> str:
    if verbose or len(rows) <= _MAX_ROWS:
        return table(rows)
    return f"{table(rows[:_MAX_ROWS])}\n  and {len(rows) - _MAX_ROWS} more; --verbose shows all"


def _first_line(error: str) -> str:
    return error.partition("\n")[0][:200].rstrip(".")
