"""What users configure about the network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainwire._net.report import Settings

RENDEZVOUS_TIMEOUT_S = 900.0


@dataclass(kw_only=True)
class NetworkConfig:
    """Confines traffic between hosts. `use` and `avoid` list interfaces, patterns (`ib*`), addresses or subnets.

    `ports`, such as "20000-20999", holds all of the job's listeners, and lets it cross NAT that forwards them.
    `outside_address` lists addresses that lead to the hosts through NAT, where their peers cannot see them.
    """

    use: Sequence[str] = ()
    avoid: Sequence[str] = ()
    ports: str | tuple[int, int] | range | None = None
    outside_address: Sequence[str] = ()

    def __post_init__(self) -> None:
        from trainwire._net.settings import parse_outside, parse_ports, parse_rules

        self.use = parse_rules(self.use, "NetworkConfig(use)")
        self.avoid = parse_rules(self.avoid, "NetworkConfig(avoid)")
        self.ports = parse_ports(self.ports, "NetworkConfig(ports)")
        self.outside_address = parse_outside(self.outside_address, "NetworkConfig(outside_address)")

    def _settings(self) -> Settings:
        from trainwire._net.report import Settings
        from trainwire._net.settings import parse_ports

        ports = parse_ports(self.ports, "NetworkConfig(ports)")
        return Settings(tuple(self.use), tuple(self.avoid), ports=ports, outside=tuple(self.outside_address))
