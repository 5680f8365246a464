"""Small socket helpers for asyncio's low-level calls."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import fcntl
import random
import resource
import socket
import struct
import sys
import termios
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any, TypeVar

from trainwire._net.inventory import read_kernel_file
from trainwire._net.report import PortRange, family_of

_MAX_STRANGERS = 256
_OPEN_FILES = 65536
_TCP_INFO_RTT = struct.Struct("68xI")
T = TypeVar("T")


def socket_family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if family_of(ip) == 6 else socket.AF_INET


def plain_ip(ip: str) -> str:
    """Without the scope, and without the wrapper that a dual-stack socket puts around IPv4."""
    ip = ip.partition("%")[0]
    return ip.removeprefix("::ffff:") if "." in ip else ip


@contextlib.contextmanager
def more_open_files() -> Iterator[None]:
    """A large cluster needs more sockets than the usual soft limit of 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS caps it below the hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def listen(ip: str, port: int) -> socket.socket:
    return socket.create_server((ip, port), family=socket_family(ip), backlog=2048)


def listen_within(ip: str, within: PortRange | None) -> socket.socket:
    """On any free port, where there is no range."""
    if within is None:
        return listen(ip, 0)
    (reserved,) = reserve_ports(1, within)
    with reserved:
        return listen(ip, reserved.getsockname()[1])


def listen_everywhere(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, backlog=2048, dualstack_ipv6=True)
    return listen("0.0.0.0", port)


def reserve_ports(count: int, within: PortRange | None = None) -> list[socket.socket]:
    """Bound but not listening: Linux then gives the ports to nobody by chance, yet lets a server ask for them."""
    if within is None:
        return [_reserve(0, may_reuse=True) for _ in range(count)]
    ports = list(range(within[0], within[1] + 1))
    random.SystemRandom().shuffle(ports)  # the user's seed is not ours to advance
    found: dict[int, socket.socket] = {}
    for may_reuse in (False, True):  # the last resort is a port on which an ended job's connections linger
        for port in ports:
            if len(found) < count and port not in found:
                with contextlib.suppress(OSError):
                    found[port] = _reserve(port, may_reuse)
    if len(found) == count:
        return list(found.values())
    for sock in found.values():
        sock.close()
    needed = f"the job needs {count} more of the ports {within[0]}-{within[1]}, and finds {len(found)} free"
    raise OSError(errno.EADDRINUSE, f"{needed}. Widen TRAINWIRE_PORTS")


def is_unclaimed(port: int) -> bool:
    """False too for a port that is only reserved, on which `listen` would succeed."""
    try:
        _reserve(port, may_reuse=False).close()
    except OSError:
        return False
    return True


def _reserve(port: int, may_reuse: bool) -> socket.socket:
    with contextlib.ExitStack() as opened:
        sock = opened.enter_context(socket.socket(socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, may_reuse)
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind(("", port))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        opened.pop_all()
    return sock


def can_bind(ip: str) -> bool:
    """False too for an IPv6 address that is listed but still checked for duplicates, or failed that check."""
    try:
        with socket.socket(socket_family(ip)) as sock:
            sock.bind((ip, 0))
    except OSError:
        return False
    return True


@contextlib.contextmanager
def new_socket(ip: str) -> Iterator[socket.socket]:
    with socket.socket(socket_family(ip)) as sock:
        prepare(sock)
        # Close with a reset: it leaves no TIME_WAIT behind, and discards what a stream has queued.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        yield sock


def prepare(sock: socket.socket) -> None:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


async def connect(sock: socket.socket, ip: str, port: int) -> None:
    await asyncio.get_running_loop().sock_connect(sock, (ip, port))


def unread_bytes(sock: socket.socket) -> int:
    return int(struct.unpack("i", fcntl.ioctl(sock, termios.FIONREAD, bytes(4)))[0])


async def send(sock: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(sock, data)


async def receive(sock: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        chunk = await asyncio.get_running_loop().sock_recv(sock, size - len(data))
        if not chunk:
            raise ConnectionResetError("the peer closed the connection")
        data += chunk
    return bytes(data)


def route_source(ip: str) -> str:
    """The source address that the kernel would use for `ip`; empty if there is no route. Sends nothing."""
    try:
        with socket.socket(socket_family(ip), socket.SOCK_DGRAM) as sock:
            sock.connect((ip, 9))
            return plain_ip(sock.getsockname()[0])
    except OSError:
        return ""


def answers_arp(ip: str) -> bool:
    rows = (line.split() for line in read_kernel_file("/proc/net/arp").splitlines())
    return any(row[0] == ip and row[2] != "0x0" for row in rows)


def kernel_rtt_s(sock: socket.socket) -> float | None:
    """The round trip as TCP timed it, which a busy process does not inflate."""
    if sys.platform != "linux":
        return None
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_RTT.size)
    return _TCP_INFO_RTT.unpack(info)[0] / 1e6 or None


class Acceptor:
    """Serves listeners so that no number of idle, slow or broken callers keeps a peer out.

    `serve` gets each connection, and a function to call once the caller has proved itself.
    """

    def __init__(self, serve: Callable[[socket.socket, Callable[[], None]], Awaitable[None]], seconds: float) -> None:
        self._serve = serve
        self._seconds = seconds
        self.tasks: set[asyncio.Task[None]] = set()
        self._strangers: dict[socket.socket, asyncio.Task[None]] = {}

    def add(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._start(self._accept(listener), listener)

    def _start(self, work: Awaitable[None], sock: socket.socket) -> asyncio.Task[None]:
        def finish(task: asyncio.Task[None]) -> None:
            self.tasks.discard(task)
            self._strangers.pop(sock, None)
            sock.close()

        task = asyncio.ensure_future(work)
        task.add_done_callback(finish)
        self.tasks.add(task)
        return task

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # out of descriptors, or the caller has gone already
                await asyncio.sleep(0.01)
                continue
            if len(self._strangers) >= _MAX_STRANGERS:
                self._strangers.pop(next(iter(self._strangers))).cancel()
            self._strangers[sock] = self._start(self._guard(sock), sock)
            await asyncio.sleep(0)

    async def _guard(self, sock: socket.socket) -> None:
        def trust() -> None:
            self._strangers.pop(sock, None)

        with contextlib.suppress(OSError, asyncio.TimeoutError):
            prepare(sock)
            await asyncio.wait_for(self._serve(sock, trust), self._seconds)


class BackgroundLoop:
    """An event loop on a thread of its own, so that it runs between calls, and beside a notebook's loop."""

    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(more_open_files())
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="trainwire-net", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """`work` must have a deadline of its own."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def close(self) -> None:
        """Cancels all that still runs, which closes its sockets."""

        async def cancel_others() -> None:
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                await cancel(others)

        self.run(cancel_others())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._cleanup.close()


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    pending = set(tasks)
    while pending:  # before Python 3.12, wait_for can swallow a cancellation
        for task in pending:
            task.cancel()
        _, pending = await asyncio.wait(pending, timeout=0.05)
