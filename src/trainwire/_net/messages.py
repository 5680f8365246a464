"""What a survey asks of each host, and what the hosts answer."""

from __future__ import annotations

from trainwire._net.report import Checkup, Firewall, Host, Link, PortRange, Record, Settings


class Message(Record, frozen=True, tag=True):
    pass


class Describe(Message, frozen=True):
    variables: dict[str, str]  # apply where the host's own environment lacks them
    given: Settings  # from flags or a config; they win over any variable


class Described(Message, frozen=True):
    host: Host


class Listen(Message, frozen=True):
    index: int
    ips: tuple[str, ...]
    ports: tuple[int, ...]  # wishes: a port in use gives way to one nearby


class Listening(Message, frozen=True):
    ips: tuple[str, ...]
    ports: tuple[int, ...]


class Dial(Record, frozen=True):
    target: int
    ip: str
    ports: tuple[int, ...]
    known_ports: tuple[int, ...] = ()  # only knocked on, to tell a port filter from a dead path
    via: str = ""  # an outside address to dial in place of `ip`

    @property
    def dialled(self) -> str:
        return self.via or self.ip


class DialAll(Message, frozen=True):
    dials: tuple[Dial, ...]
    patient: bool


class TimeLink(Message, frozen=True):
    link: Link


class Measured(Message, frozen=True):
    links: tuple[Link, ...]


class ReadFirewall(Message, frozen=True):
    pass


class FirewallRead(Message, frozen=True):
    firewall: Firewall


class CheckUp(Message, frozen=True):
    peer_names: tuple[str, ...]


class CheckedUp(Message, frozen=True):
    checkup: Checkup


class FindPorts(Message, frozen=True):
    count: int
    within: PortRange


class FoundPorts(Message, frozen=True):
    ports: tuple[int, ...]


class StopListening(Message, frozen=True):
    pass


Request = Describe | Listen | DialAll | TimeLink | ReadFirewall | CheckUp | FindPorts | StopListening
Reply = Described | Listening | Measured | FirewallRead | CheckedUp | FoundPorts
