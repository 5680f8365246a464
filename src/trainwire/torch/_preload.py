"""What the fork server imports once for all of a host's workers."""

from __future__ import annotations

from trainwire._agent.worker.forking import import_torch_for_workers

_PROCESS_GROUP = "trainwire.torch._process_group"


def preload() -> bool:
    # The first optimizer or DDP model imports torch._dynamo, which takes as long as torch itself.
    return import_torch_for_workers(_PROCESS_GROUP, "torch._dynamo")


def preload_without_dynamo() -> bool:
    return import_torch_for_workers(_PROCESS_GROUP)


preload_for_check = preload_without_dynamo
