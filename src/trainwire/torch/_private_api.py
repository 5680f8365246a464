"""Everything that leans on PyTorch's private names or undocumented behaviour."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from trainwire._net.names import dns_switched_off
from trainwire._net.probe import sockets

# On loopback, and in no hosts file.
_NAMELESS_IP = "127.116.119.1"


def pin_gloo(ips: Sequence[str]) -> None:
    """Gives every Gloo group made from now on these exact addresses.

    GLOO_SOCKET_IFNAME can only name an interface's first address, and `init_process_group` and `new_group`
    drop Gloo's options. So the class that they call is replaced.
    """
    real: Any = getattr(torch._C._distributed_c10d, "ProcessGroupGloo", None)
    try:
        real._Options()._devices, real._Options()._threads, real.create_device, dist.distributed_c10d.ProcessGroupGloo
    except (AttributeError, TypeError):
        warnings.warn(
            f"trainwire cannot give Gloo an exact address in PyTorch {torch.__version__}, so it names the interface.",
            stacklevel=2,
        )
        return

    class Pinning(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip(("store", "rank", "size", "timeout"), args, strict=False)) | kwargs
            if "options" in given or isinstance(given.get("timeout"), real._Options):
                return real(*args, **kwargs)
            options = real._Options()
            options._devices = [real.create_device(hostname=ip) for ip in ips]
            options._threads = 2 * len(ips)  # PyTorch's own rule
            options._timeout = given.pop("timeout", dist.default_pg_timeout)
            return real(**given, options=options)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

    pinned = Pinning("ProcessGroupGloo", (real,), {"__module__": real.__module__})
    for module in (dist, dist.distributed_c10d):
        setattr(module, "ProcessGroupGloo", pinned)  # noqa: B010


def stop_reverse_lookups() -> None:
    """Keeps a silent DNS server from stalling the store for 10 s or more.

    PyTorch looks up a name for each store connection, only to print it, and stops for good after the first
    failure. So this makes one fail at once, on a throwaway store.
    """
    with dns_switched_off() as is_off, _stderr_muted(), contextlib.suppress(OSError, RuntimeError):
        if is_off:
            listener = sockets.listen(_NAMELESS_IP, 0)
            port = listener.getsockname()[1]
            # The first client only queues; with no server thread yet, this thread makes the first look-up.
            dist.TCPStore(
                _NAMELESS_IP,
                port,
                is_master=True,
                timeout=timedelta(seconds=5),
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
                use_libuv=False,
            )


@contextlib.contextmanager
def _stderr_muted() -> Iterator[None]:
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
