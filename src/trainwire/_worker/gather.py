"""Lets workers exchange their addresses, for a framework that has no store of its own."""

from __future__ import annotations

import pickle
from typing import Any

from trainwire._protocol.events import GATHER, Meet
from trainwire._worker.session import current_session


def gather_from_all(value: Any) -> list[Any]:
    """By rank. Each value must be plain data, since hosts without a secret exchange nothing else."""
    return list(pickle.loads(current_session(GATHER).link.ask(Meet(GATHER, pickle.dumps(value)), GATHER)))
