"""The one interface of all engines."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from trainwire._config import ScalingConfig
from trainwire._net.survey import Contact
from trainwire._worker.agent import HostAgent

P = ParamSpec("P")
T = TypeVar("T")

Notify = Callable[[str], None]


@dataclass(frozen=True)
class PlacedHost:
    name: str
    gpus_by_worker: tuple[tuple[str, ...], ...]  # one entry for each worker; ids as in CUDA_VISIBLE_DEVICES
    threads: int = 1
    contact: Contact = field(default_factory=Contact)


class Engine(Protocol):
    @property
    def shares_interpreter(self) -> bool:
        """Whether workers import from the driver's own sys.path, so that no sources need to travel."""

    def place(self, scaling: ScalingConfig) -> list[PlacedHost]:
        """Reserves room for the workers, and starts an agent on each host that got any."""

    def submit(
        self, host: int, method: Callable[Concatenate[HostAgent, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """Calls to one host run in order."""

    def explain(self, error: BaseException) -> str:
        """Why a call failed, as the end of a sentence that begins with the host's name."""

    def close(self) -> None:
        """Stops every agent and gives back all that was reserved."""
