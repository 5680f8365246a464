"""Takes calls, so that no number of idle, slow or wrong callers keeps a peer out or fills the memory."""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable

from trainwire._background import in_background
from trainwire._link.connection import ADMISSION_S, Connection, HandshakeError
from trainwire._net.probe.sockets import plain_ip

MAX_STRANGERS = 256


class Listener:
    """`serve` gets each caller that has proved the secret, in a thread of its own, and admits it or returns.

    A connection is closed once `serve` ends. An OSError goes no further, since the caller has its own to report.
    """

    def __init__(
        self,
        sock: socket.socket,
        secret: bytes,
        serve: Callable[[Connection], None],
        *,
        warn: Callable[[str], None] = lambda text: None,
        start_thread: Callable[[Callable[[], None]], object] = in_background,
        admission_s: float = ADMISSION_S,
    ) -> None:
        self.port: int = sock.getsockname()[1]
        self._sock = sock
        self._secret = secret
        self._serve = serve
        self._warn = warn
        self._start_thread = start_thread
        self._admission_s = admission_s
        self._lock = threading.Lock()
        self._open: dict[Connection, None] = {}  # oldest first
        self._is_closed = False
        sock.setblocking(True)
        start_thread(self._accept)

    def close(self) -> None:
        """Callers that have been admitted stay."""
        self._is_closed = True
        with self._sock, contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        self._cut_strangers(keep=0)

    def _accept(self) -> None:
        while not self._is_closed:
            try:
                with contextlib.ExitStack() as opened:
                    sock, (caller, *_) = self._sock.accept()
                    connection = Connection(opened.enter_context(sock), self._admission_s)
                    self._cut_strangers(keep=MAX_STRANGERS - 1)
                    with self._lock:
                        self._open[connection] = None
                    self._start_thread(functools.partial(self._answer, connection, plain_ip(caller)))
                    opened.pop_all()
            except (OSError, RuntimeError):  # out of descriptors or threads, or the caller has gone already
                time.sleep(0.01)

    def _cut_strangers(self, keep: int) -> None:
        with self._lock:
            strangers = [connection for connection in self._open if not connection.is_admitted]
            for oldest in strangers[: max(0, len(strangers) - keep)]:
                del self._open[oldest]
                oldest.cut()

    def _answer(self, connection: Connection, caller: str) -> None:
        try:
            connection.greet(self._secret, is_listener=True)
            self._serve(connection)
        except HandshakeError as error:
            self._warn(f"{caller} {error}")
        except OSError:
            pass
        finally:
            with self._lock:
                self._open.pop(connection, None)
            connection.close()
