"""What users configure about the network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

MEETING_TIMEOUT_S = 900.0


@dataclass(kw_only=True)
class NetworkConfig:
    """Confines traffic between hosts. Entries are interface names, patterns (`ib*`), addresses or subnets."""

    use: Sequence[str] = ()
    avoid: Sequence[str] = ()

    def __post_init__(self) -> None:
        from trainwire._net.settings import parse_rules

        self.use = parse_rules(self.use, "NetworkConfig(use)")
        self.avoid = parse_rules(self.avoid, "NetworkConfig(avoid)")
