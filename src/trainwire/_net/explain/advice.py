"""Findings that do not stop a job: on versions, limits, public addresses and the fabric."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from trainwire._net.choose import NEAR_TIE, Choice, Mesh, faster_public_mesh, slowest_card_mbit, slowest_mbit
from trainwire._net.explain import codes
from trainwire._net.explain.collectives import check_findings
from trainwire._net.explain.words import Names, count, listing, speed
from trainwire._net.reach import CEILING_MBIT, Option, Reach, needs_of
from trainwire._net.report import Address, Finding, Fix, Host, Outcome, RdmaPort, Report, endpoint
from trainwire._net.settings import AVOID_VARIABLE, OUTSIDE_VARIABLE, USE_VARIABLE

_MIN_OPEN_FILES = 4096
_MIN_SHM_BYTES = 1 << 30
_RISK = "Training traffic is neither authenticated nor encrypted."
_MIN_LOCKED_BYTES = 1 << 30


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


# What breaks or slows a job on InfiniBand, RoCE or a cloud's fabric.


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
    most = max(len(host.active_rdma) for host in report.hosts)
    down: dict[int, list[RdmaPort]] = {}
    for index, host in enumerate(report.hosts):
        idle = [port for port in host.rdma if not port.is_ruled_out and port.state != "ACTIVE"]
        waiting = [port for port in idle if port.physical_state == "LinkUp"]
        if waiting or (len(host.active_rdma) < most and (idle or not host.rdma)):
            down[index] = waiting or idle
    if not down:
        return
    first = min(down)
    states = listing([f"{port.name} is {_state(port)}" for port in down[first]]) or "there is no RDMA device"
    headline, cause = f"an RDMA port is not active on {names.of(down)}", "NCCL passes it over, and so runs slower."
    fixes = [Fix("Check the cable and the switch; `ibstat` shows the ports. One in INIT waits for a subnet manager.")]
    if most and not any(report.hosts[index].active_rdma for index in down):
        headline = f"no RDMA port is active on {names.of(down)}, unlike on the other hosts"
        cause = "NCCL needs the same transport on every host."
        fixes.append(Fix("To use TCP instead, set NCCL_NET=Socket on all hosts."))
    cause = f"On {names[first]}, {states}. {cause}"
    yield Finding(codes.RDMA_DOWN, headline, cause, tuple(fixes), tuple(down))


def _no_device_files(report: Report, names: Names) -> Iterator[Finding]:
    # A container that is given some of a host's cards still sees all of them in /sys.
    if shut := tuple(index for index, host in enumerate(report.hosts) if host.active_rdma and not host.usable_rdma):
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


def _state(port: RdmaPort) -> str:
    return f"{port.state} ({port.physical_state})" if port.physical_state else port.state
