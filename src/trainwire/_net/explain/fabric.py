"""What breaks or slows a job on InfiniBand, RoCE or a cloud's fabric. None of it stops a job."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from trainwire._net.choose import Choice
from trainwire._net.explain import codes
from trainwire._net.explain.words import Names, count, listing
from trainwire._net.report import Address, Finding, Fix, Host, Outcome, RdmaPort, Report, endpoint

_MIN_LOCKED_BYTES = 1 << 30


def fabric_findings(report: Report, choice: Choice | None) -> Iterator[Finding]:
    if report.backend != "nccl":
        return
    names = Names(report.hosts)
    if choice:
        yield from _other_address(report, choice, names)
    if len(report.hosts) > 1:
        for find in (_ports_down, _no_device_files, _unequal, _roce_unreachable, _locked_memory, _libraries, _sockets):
            yield from find(report, names)


def _other_address(report: Report, choice: Choice, names: Names) -> Iterator[Finding]:
    wrong: dict[int, str] = {}
    for index, checkup in enumerate(report.checkups):
        if not (answer := checkup.nccl):
            continue
        low, high = report.hosts[index].settings.ports or (0, 0xFFFF)
        chosen = [option.address.ip for option in choice.meshes[-1].in_use(index)]
        if answer.error:
            wrong[index] = f"finds no address: {answer.error}"
        elif answer.ip not in chosen:
            wrong[index] = f"would listen at {endpoint(answer.ip, answer.port)}, and not at {listing(chosen)}"
        elif not low <= answer.port <= high:
            wrong[index] = f"would listen on port {answer.port}, outside {low}-{high}"
    if wrong:
        first = min(wrong)
        yield Finding(
            codes.NCCL_ADDRESS,
            f"NCCL on {names[first]} {wrong[first]}",
            "It was asked with the variables that a worker would get, so something else steers it.",
            (Fix(f"Look for NCCL_COMM_ID or a plug-in in the environment and nccl.conf on {names.of(wrong)}."),),
            tuple(wrong),
        )


def _ports_down(report: Report, names: Names) -> Iterator[Finding]:
    """Most cards have a port with no cable. One counts where other hosts have more, or it waits for its switch."""
    most = max(len(_active(host)) for host in report.hosts)
    down: dict[int, list[RdmaPort]] = {}
    for index, host in enumerate(report.hosts):
        idle = [port for port in host.rdma if not port.is_ruled_out and port.state != "ACTIVE"]
        waiting = [port for port in idle if port.physical_state == "LinkUp"]
        if waiting or (len(_active(host)) < most and (idle or not host.rdma)):
            down[index] = waiting or idle
    if not down:
        return
    first = min(down)
    states = listing([f"{port.name} is {_state(port)}" for port in down[first]]) or "there is no RDMA device"
    headline, cause = f"an RDMA port is not active on {names.of(down)}", "NCCL passes it over, and so runs slower."
    fixes = [Fix("Check the cable and the switch; `ibstat` shows the ports. One in INIT waits for a subnet manager.")]
    if most and not any(_active(report.hosts[index]) for index in down):
        headline = f"no RDMA port is active on {names.of(down)}, unlike on the other hosts"
        cause = "NCCL needs the same transport on every host."
        fixes.append(Fix("To use TCP instead, set NCCL_NET=Socket on all hosts."))
    cause = f"On {names[first]}, {states}. {cause}"
    yield Finding(codes.RDMA_DOWN, headline, cause, tuple(fixes), tuple(down))


def _no_device_files(report: Report, names: Names) -> Iterator[Finding]:
    # A container that is given some of a host's cards still sees all of them in /sys.
    if shut := tuple(index for index, host in enumerate(report.hosts) if _active(host) and not host.usable_rdma):
        yield Finding(
            codes.RDMA_NO_ACCESS,
            f"the RDMA devices of {names.of(shut)} cannot be opened",
            "Their files in /dev/infiniband are missing or closed to this user, so NCCL will use TCP there.",
            (
                Fix(
                    "With Docker pass --device=/dev/infiniband; on Kubernetes ask for the RDMA or EFA resource. "
                    "Outside a container, load the module ib_uverbs."
                ),
            ),
            shut,
        )


def _unequal(report: Report, names: Names) -> Iterator[Finding]:
    def mtu(host: Host, port: RdmaPort) -> str:
        address = host.address(port.ip)
        return str(address.mtu) if address else ""

    traits: Mapping[str, tuple[Callable[[Host, RdmaPort], str], str]] = {
        "link layer": (lambda host, port: port.link_layer, "NCCL cannot connect ports of different kinds."),
        "rate": (lambda host, port: port.rate.partition(" (")[0], "The slowest port sets the speed of the whole job."),
        "MTU": (mtu, "RoCE takes the smaller of two MTUs, and a switch may drop the larger packets."),
    }
    for trait, (value_of, cause) in traits.items():
        hosts = defaultdict(list)
        for index, host in enumerate(report.hosts):
            if values := {value_of(host, port) for port in host.usable_rdma} - {""}:
                hosts[listing(sorted(values))].append(index)
        if len(hosts) > 1:
            usual = max(hosts.values(), key=len)
            found = "; ".join(f"{value} on {names.of(on)}" for value, on in hosts.items())
            yield Finding(
                codes.RDMA_DIFFERS,
                f"the {trait} of the RDMA ports differs between hosts: {found}",
                cause,
                (Fix("Make the ports alike, or name those that are in NCCL_IB_HCA. `ibstat` shows them."),),
                tuple(index for on in hosts.values() if on is not usual for index in on),
            )
            if trait == "link layer":  # which explains the rest
                return


def _roce_unreachable(report: Report, names: Names) -> Iterator[Finding]:
    ports = [[port for port in host.usable_rdma if port.link_layer == "Ethernet"] for host in report.hosts]
    addresses = {
        index: own
        for index, host in enumerate(report.hosts)
        if (own := [address for port in ports[index] if (address := host.address(port.ip))])
    }
    fix = Fix("Give every RoCE interface an address, with a route to the other hosts' addresses on that interface.")
    if addresses and (bare := tuple(i for i, own in enumerate(ports) if own and not any(port.ip for port in own))):
        cause = "RoCE v2 sends to IP addresses, which the other hosts' ports have."
        yield Finding(codes.ROCE_UNREACHABLE, f"no RoCE port of {names.of(bare)} has an address", cause, (fix,), bare)
    if pair := next(_cut_off(report, addresses), None):
        ends = [f"{names[index]} has {listing([one.ip for one in addresses[index]])}" for index in pair]
        headline = f"the RoCE addresses of {names.of(pair)} cannot reach each other"
        yield Finding(codes.ROCE_UNREACHABLE, headline, f"{ends[0]}, and {ends[1]}. No route joins them.", (fix,), pair)


def _cut_off(report: Report, addresses: Mapping[int, list[Address]]) -> Iterator[tuple[int, int]]:
    """A firewall may stop TCP and pass RoCE, so only a missing route counts."""
    no_route = {(link.source, link.ip) for link in report.links if link.outcome is Outcome.NO_ROUTE}
    subnets = {index: {address.subnet for address in own} for index, own in addresses.items()}
    for source, own in addresses.items():
        gateways = report.checkups[source].gateway_interfaces if report.checkups else None
        may_be_routed = gateways is None or any(address.interface in gateways for address in own)
        if may_be_routed and not no_route:
            continue
        for target, theirs in addresses.items():
            is_elsewhere = not may_be_routed and subnets[source].isdisjoint(subnets[target])
            if is_elsewhere or all((source, address.ip) in no_route for address in theirs):
                yield source, target


def _locked_memory(report: Report, names: Names) -> Iterator[Finding]:
    limits = {index: host.locked_bytes for index, host in enumerate(report.hosts) if host.usable_rdma}
    if low := {index: limit for index, limit in limits.items() if limit is not None and limit < _MIN_LOCKED_BYTES}:
        yield Finding(
            codes.LOW_LOCKED_MEMORY,
            f"a process may lock only {min(low.values()) >> 10:,} KiB of memory on {names.of(low)}",
            "RDMA locks the memory that it sends from, and NCCL fails with a system error when it cannot.",
            (Fix("Run `ulimit -l unlimited` where the job is started, or with Docker pass --ulimit memlock=-1."),),
            tuple(low),
        )


def _libraries(report: Report, names: Names) -> Iterator[Finding]:
    hosts = defaultdict(list)
    for index, checkup in enumerate(report.checkups):
        for library in checkup.missing_libraries:
            hosts[library].append(index)
    for library, on in hosts.items():
        package = "rdma-core" if "ibverbs" in library else "the fabric's NCCL plug-in, such as aws-ofi-nccl for EFA"
        yield Finding(
            codes.PLUGIN_MISSING,
            f"{library} is not found on {names.of(on)}",
            "NCCL needs it for this network, and without it falls back to TCP and says nothing.",
            (Fix(f"Install {package}, or add its folder to LD_LIBRARY_PATH. An SSH login skips /etc/profile."),),
            tuple(on),
        )


def _sockets(report: Report, names: Names) -> Iterator[Finding]:
    results = report.collectives.together if report.collectives else ()
    networks = {host: name for result in results for host, name in zip(result.hosts, result.networks, strict=False)}
    if slow := tuple(host for host, name in networks.items() if name == "Socket" and report.hosts[host].has_fabric):
        yield Finding(
            codes.NCCL_ON_SOCKETS,
            f"NCCL fell back to TCP sockets on {count(len(slow), 'host')} with a faster network: {names.of(slow)}",
            "Its own log says so. A job will train, but several times slower between hosts.",
            (Fix("Mend what the other warnings name. With NCCL_DEBUG=INFO, NCCL's lines with NET/ say why."),),
            slow,
        )


def _active(host: Host) -> list[RdmaPort]:
    return [port for port in host.rdma if port.state == "ACTIVE" and not port.is_ruled_out]


def _state(port: RdmaPort) -> str:
    return f"{port.state} ({port.physical_state})" if port.physical_state else port.state
