"""`trainwire.connect()`."""

from __future__ import annotations

import sys
from typing import Literal

from trainwire._run.config import RENDEZVOUS_TIMEOUT_S, NetworkConfig, check_choice, check_seconds, check_type


def connect(
    *,
    nnodes: int | None = None,
    node_rank: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    backend: Literal["gloo", "nccl", "grpc"] | None = None,
    network: NetworkConfig | None = None,
    timeout_s: float = RENDEZVOUS_TIMEOUT_S,
) -> None:
    """Meets the job's other processes, measures the network, and pins this process to the choice.

    Call it in every process, before `init_process_group` or the strategy, and after any assignment to TF_CONFIG.
    Without arguments it learns the job as `trainwire exec` does. Raises NetworkError if the job cannot start.
    """
    from trainwire._hosts.launchers.schedulers import Flags
    from trainwire._supervisor.joined.execute import connect_process
    from trainwire._supervisor.joined.meeting import MeetingOptions

    if backend is not None:
        check_choice("connect(backend={!r})", backend, ("gloo", "nccl", "grpc"))
    check_type("connect(network)", network, NetworkConfig)
    check_type("connect(master_addr)", master_addr, str)
    check_seconds("connect(timeout_s={!r})", timeout_s)
    flags = Flags(nnodes, node_rank, master_addr, master_port)
    connect_process(flags, MeetingOptions(backend, network or NetworkConfig(), timeout_s), _notify)


def _notify(text: str) -> None:
    sys.stderr.write(f"trainwire: {text}\n")
