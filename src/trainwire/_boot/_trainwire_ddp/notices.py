"""The one line that says why DDP is left as it is."""

from __future__ import annotations

import sys

import torch.distributed as dist

_said: set[str] = set()


def step_aside(reason: str, flag: str = "", keeps_shared_memory: bool = False) -> None:
    """`flag` is a setting that was asked for, and is not applied either."""
    if not flag:
        what = "gradients are not added in shared memory"
    elif keeps_shared_memory:
        what = f"{flag} is not applied"
    else:
        what = f"gradients are not added in shared memory, and {flag} is not applied"
    line = f"trainwire: {what}: {reason}."
    if line not in _said and dist.is_initialized() and dist.get_rank() == 0:
        _said.add(line)
        print(line, file=sys.stderr, flush=True)
