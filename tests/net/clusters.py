"""Reports made up from a rule that says which dials work."""

from trainwire._net.plan import addresses_to_probe, peers_of
from trainwire._net.report import Address, Host, Link, NetworkSettings, Outcome, Report


def address(ip, interface="eth0", prefix=24, **details):
    return Address(ip, 64 if ":" in ip else prefix, interface, details.pop("mtu", 1500), **details)


def host(number, *addresses, **settings):
    return Host(f"node{number}", addresses, settings=NetworkSettings(**settings))


def on_networks(count, networks, **settings):
    """`networks` maps an interface to a prefix, such as "10.1" or "fd01:"."""

    def ip(prefix, number):
        return f"{prefix}:{number + 1:x}" if ":" in prefix else f"{prefix}.{number // 250}.{number % 250 + 1}"

    return [
        host(number, *(address(ip(prefix, number), name, 16) for name, prefix in networks.items()), **settings)
        for number in range(count)
    ]


def measured(
    hosts, outcome=lambda source, target, to: Outcome.OK, mbit=lambda source, target, to: None, backend="gloo"
):
    probed = addresses_to_probe(hosts, backend)
    links = []
    for source, caller in enumerate(hosts):
        by_interface = {own.interface: own.ip for own in caller.addresses}
        for target in peers_of(source, len(hosts)):
            for to in (to for to in hosts[target].addresses if to.ip in probed[target]):
                result = outcome(source, target, to)
                speed = mbit(source, target, to) if result is Outcome.OK else None
                source_ip = by_interface.get(to.interface, "")
                links.append(Link(source, target, to.ip, 33000, result, source_ip, to.interface, mbit=speed))
    return Report(backend, tuple(hosts), tuple(links))


def drop_if(condition, how=Outcome.DROPPED):
    return lambda source, target, to: how if condition(source, target, to) else Outcome.OK
