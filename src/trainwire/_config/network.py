"""What users configure about the network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainwire._config.flags import spell

if TYPE_CHECKING:
    from trainwire._net.report import Settings

RENDEZVOUS_TIMEOUT_S = 900.0


@dataclass(kw_only=True)
class NetworkConfig:
    """Limits on how the hosts reach each other. Without any, trainwire takes the fastest network that works.

    Attributes:
        use: Use only these interfaces, patterns such as `ib*`, addresses or subnets.
        avoid: Never use these.
        ports: A range in which all of the job's listeners lie, as `"20000-20999"`, a pair or a `range`. It lets the
            job through a firewall that opens those ports, or NAT that forwards them.
        outside_address: The addresses that lead to the hosts through NAT, where their peers cannot see them.
        tunnel: Lets hosts that are reached over SSH, and cannot connect directly, train through logins to each other.
    """

    use: Sequence[str] = ()
    avoid: Sequence[str] = ()
    ports: str | tuple[int, int] | range | None = None
    outside_address: Sequence[str] = ()
    tunnel: bool = False

    def __post_init__(self) -> None:
        from trainwire._net.settings import parse_outside, parse_ports, parse_rules

        if not isinstance(self.tunnel, bool):
            raise TypeError(f"NetworkConfig(tunnel) must be True or False, not {self.tunnel!r}.")
        self.use = parse_rules(self.use, "NetworkConfig(use)")
        self.avoid = parse_rules(self.avoid, "NetworkConfig(avoid)")
        self.ports = parse_ports(self.ports, "NetworkConfig(ports)")
        self.outside_address = parse_outside(self.outside_address, "NetworkConfig(outside_address)")

    def _check_tunnel(self, is_over_ssh: bool, instead: str = "another launcher") -> None:
        if self.tunnel and not is_over_ssh:
            raise ValueError(
                f"{spell('tunnel', True, 'NetworkConfig')} needs hosts that are reached over SSH, given with "
                f"{spell('hosts', owner='RunConfig')}. It cannot go with {instead}."
            )

    def _settings(self, is_over_ssh: bool = False) -> Settings:
        from trainwire._net.report import Settings
        from trainwire._net.settings import parse_ports

        self._check_tunnel(is_over_ssh)
        ports = parse_ports(self.ports, "NetworkConfig(ports)")
        return Settings(tuple(self.use), tuple(self.avoid), ports=ports, outside=tuple(self.outside_address))
