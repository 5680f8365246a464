"""Everything that leans on PyTorch's private names or undocumented behaviour."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import glob
import os
import re
import socket
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.distributed import Store

# "INTERFACES=IPS": the addresses hold while GLOO_SOCKET_IFNAME is still what trainwire set.
GLOO_VARIABLE = "TRAINWIRE_GLOO_PIN"
# What to say if the first group has not formed in time, on a network that works one way only.
CONNECT_ERROR_VARIABLE = "TRAINWIRE_CONNECT_ERROR"
ONE_WAY_DEADLINE_S = 10.0
# What a worker sees when another has died.
PEER_ERRORS = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Read error|Connection was likely closed"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|Timed out waiting \d+ms for (send|recv)|Connection timed out|No route to host"
)

_NAMELESS_IP = "127.116.119.1"  # on loopback, and in no hosts file
_OWN_NAME_S = 0.1
_GLOO_THREAD = b"pt_gloo_runloop"
_GLOO_REST_S = 1.0


def pin(dist: Any) -> None:
    if dist.is_available() and not getattr(dist, "_trainwire_pinned", False):
        dist._trainwire_pinned = True
        _pin_gloo(dist)
        _stop_reverse_lookups(dist)
        _bound_getfqdn()
        _free_groups_after_reducers(dist)
        atexit.register(_let_gloo_come_to_rest)


def _pin_gloo(dist: Any) -> None:
    """Gives every Gloo group made from now on the exact addresses.

    GLOO_SOCKET_IFNAME can only name an interface's first address, and `init_process_group` and `new_group`
    drop Gloo's options. So the class that they call is replaced.
    """
    try:
        real = dist.distributed_c10d.ProcessGroupGloo
        _ = (real._Options()._devices, real._Options()._threads, real.create_device)
    except (AttributeError, TypeError):
        warnings.warn("trainwire cannot give Gloo an exact address in this PyTorch, only an interface.", stacklevel=1)
        return

    class Pinning(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            timeout = args[3] if len(args) > 3 else kwargs.get("timeout", dist.default_pg_timeout)
            ips = _pinned_ips()
            if not ips or "options" in kwargs or isinstance(timeout, real._Options):
                return real(*args, **kwargs)
            options = real._Options()
            options._devices = [real.create_device(hostname=ip) for ip in ips]
            options._threads = 2 * len(ips)  # PyTorch's own rule
            options._timeout = timeout
            kwargs.pop("timeout", None)
            # Older releases take options only if every argument is given by position.
            first = [*args[:3], *(kwargs.pop(name) for name in ("store", "rank", "size") if name in kwargs)]
            with _deadline_if_in_doubt():
                return real(*first, options, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

    pinned = Pinning("ProcessGroupGloo", (real,), {"__module__": real.__module__})
    dist.ProcessGroupGloo = dist.distributed_c10d.ProcessGroupGloo = pinned


def before_first_group(dist: Any, then: Callable[[], None]) -> None:
    """By then a script has set its own variables, and NCCL has yet to read them."""
    c10d = getattr(dist, "distributed_c10d", None)
    if (real := getattr(c10d, "_new_process_group_helper", None)) and not hasattr(dist, "_trainwire_awaits_group"):
        dist._trainwire_awaits_group = True
        once = functools.lru_cache(maxsize=1)(then)

        @functools.wraps(real)
        def make_group(*args: Any, **kwargs: Any) -> Any:
            once()
            return real(*args, **kwargs)

        dist.distributed_c10d._new_process_group_helper = make_group


def _pinned_ips() -> list[str]:
    interfaces, _, listed = os.environ.get(GLOO_VARIABLE, "").rpartition("=")
    if not listed or interfaces != os.environ.get("GLOO_SOCKET_IFNAME"):
        return []  # the script has since made a choice of its own
    try:
        for ip in listed.split(","):
            socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET).close()
    except OSError:
        return []  # the variables have been carried to another host
    return listed.split(",")


@contextlib.contextmanager
def _deadline_if_in_doubt() -> Iterator[None]:
    def give_up() -> None:
        os.write(2, os.environ[CONNECT_ERROR_VARIABLE].encode() + b"\n")
        os._exit(1)

    if CONNECT_ERROR_VARIABLE not in os.environ:
        yield
        return
    # Ranks reach this point seconds apart, when one imports or loads data more slowly.
    timer = threading.Timer(3 * ONE_WAY_DEADLINE_S, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
    del os.environ[CONNECT_ERROR_VARIABLE]


def _stop_reverse_lookups(dist: Any) -> None:
    """Keeps a silent DNS server from stalling the store for 10 s or more.

    PyTorch looks up a name for each store connection, only to print it, and stops for good after the first
    failure. So this makes one fail at once, on a throwaway store.
    """
    with _dns_switched_off() as is_off, _stderr_muted(), contextlib.suppress(OSError, RuntimeError, TypeError):
        if is_off:
            listener = socket.create_server((_NAMELESS_IP, 0))
            dist.TCPStore(
                _NAMELESS_IP,
                listener.getsockname()[1],
                is_master=True,
                timeout=timedelta(seconds=5),
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
                use_libuv=False,  # libuv's server thread would make a look-up of its own
            )


class _ResolverState(ctypes.Structure):
    """The start of glibc's public `struct __res_state`."""

    _fields_ = (("retrans", ctypes.c_int), ("retry", ctypes.c_int))


@contextlib.contextmanager
def _dns_switched_off() -> Iterator[bool]:
    """Makes this thread's DNS queries fail at once. Yields False where the C library is not glibc."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version") or libc["__res_init"]() != 0:
        yield False
        return
    get_state = libc["__res_state"]
    get_state.restype = ctypes.POINTER(_ResolverState)
    state = get_state().contents
    attempts, state.retry = state.retry, 0
    try:
        yield True
    finally:
        state.retry = attempts


@contextlib.contextmanager
def _stderr_muted() -> Iterator[None]:
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _bound_getfqdn() -> None:
    """torchrun asks again and again for this host's full name, for its logs. Past a moment, the short one will do."""
    real = socket.getfqdn

    @functools.lru_cache(maxsize=None)  # noqa: UP033 - Python 3.8 has no functools.cache
    def own_name(name: str) -> str:
        answer = [socket.gethostname()]
        thread = threading.Thread(target=lambda: answer.append(real(name)), daemon=True)
        thread.start()
        thread.join(_OWN_NAME_S)
        return answer[-1]

    def getfqdn(name: str = "") -> str:
        asked_by_torch = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.")
        return own_name(name) if asked_by_torch and name in ("", socket.gethostname()) else real(name)

    socket.getfqdn = getfqdn


def _free_groups_after_reducers(dist: Any) -> None:
    """Prevents a deadlock at the end of a function that holds a DDP model and calls `destroy_process_group`.

    DDP's reducer then owns the group, and joins Gloo's threads while it holds the GIL, which they may need to free
    the last collective's tensors. The group's Python object lets go of the GIL first, so it must be the last owner.
    """

    def init(reducer: Any, *args: Any, **kwargs: Any) -> None:
        real(reducer, *args, **kwargs)
        dist._trainwire_has_ddp = True
        groups = [given for given in (*args, *kwargs.values()) if isinstance(given, dist.ProcessGroup)]
        weakref.finalize(reducer, groups.clear).atexit = False

    with contextlib.suppress(AttributeError):
        real, dist.Reducer.__init__ = dist.Reducer.__init__, init


def _let_gloo_come_to_rest() -> None:
    """Prevents an abort at the end of a script that leaves a group alive.

    Gloo's threads take the GIL to free a finished collective's tensors. Python ends a thread that still waits for it
    at exit, and ending this one aborts the process. Destroying the group instead could wait for a lost peer.
    """
    deadline, quiet_looks = time.monotonic() + _GLOO_REST_S, 0
    # A thread that waits for the GIL looks asleep too, so one look does not tell.
    while quiet_looks < 3 and time.monotonic() < deadline and (states := _gloo_thread_states()):
        quiet_looks = 0 if b"R" in states else quiet_looks + 1
        time.sleep(0.002)


def _gloo_thread_states() -> set[bytes]:
    """As Linux's letters. Empty elsewhere."""
    others: dict[bytes, set[bytes]] = {}
    for path in set(glob.glob("/proc/self/task/*/stat")) - {f"/proc/self/task/{threading.get_native_id()}/stat"}:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            name, _, rest = file.read().partition(b"(")[2].rpartition(b") ")
            others.setdefault(name, set()).add(rest[:1])
    if _GLOO_THREAD in others:
        return others[_GLOO_THREAD]
    return set().union(*others.values()) if count_groups() else set()  # older releases do not name them


def count_collectives() -> Any:
    """How many the default group has begun, or None."""
    try:
        return sys.modules["torch.distributed.distributed_c10d"]._world.default_pg._get_sequence_number_for_group()
    except (KeyError, AttributeError, RuntimeError):
        return None


def count_all_collectives() -> int | None:
    """The same over all groups, with the sums of our DDP hook."""
    if count_collectives() is None:
        return None
    total: int = getattr(sys.modules.get("_trainwire_ddp"), "begun", 0)
    for group in list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map):
        with contextlib.suppress(RuntimeError):  # some back ends do not count
            total += group._get_sequence_number_for_group()
    return total


def nccl_backends() -> list[Any]:
    """Of all this rank's groups."""
    world = sys.modules["torch.distributed.distributed_c10d"]._world
    groups = [group for group, config in list(world.pg_backend_config.items()) if "cuda:nccl" in config]
    backends = [group._get_backend(sys.modules["torch"].device("cuda")) for group in groups]
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]  # TORCH_DISTRIBUTED_DEBUG wraps them


def connect_store(ip: str, port: int, store_fd: int | None, timeout_s: float) -> Store:
    """With a listening socket, this process serves it too."""
    torch = sys.modules["torch"]
    # Before 2.8, the libuv server cannot take over a socket.
    serving: dict[str, Any] = {"master_listen_fd": store_fd, "use_libuv": torch.__version__ >= "2.8.0"}
    store: Store = torch.distributed.TCPStore(
        ip,
        port,
        is_master=store_fd is not None,
        timeout=timedelta(seconds=timeout_s),
        wait_for_workers=False,
        multi_tenant=True,  # so that env:// on rank 0 shares this server instead of binding its port
        **(serving if store_fd is not None else {}),
    )
    return store


def default_store() -> Any:
    """The default group's."""
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


def expect_gradients(model: Any) -> bool:
    """Readies a DDP model for a backward pass that follows no forward pass. False if this PyTorch has no way."""
    try:
        model.reducer.prepare_for_forward()
        model.reducer.prepare_for_backward([])
    except AttributeError:
        return False
    return True


def count_groups() -> int:
    try:
        return len(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
    except (KeyError, AttributeError):
        return 0


def ddp_setting() -> str | None:
    """The flag with which DDP sends fewer bytes, or nothing. None where there is no DDP model."""
    if not getattr(sys.modules.get("torch.distributed"), "_trainwire_has_ddp", False):
        return None
    return getattr(sys.modules.get("_trainwire_ddp"), "flag", "")


def uses_gpu() -> bool:
    """It never starts CUDA, and is safe while PyTorch is half imported."""
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))
