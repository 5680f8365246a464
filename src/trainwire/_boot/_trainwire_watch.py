"""In a worker of the user's own launcher: tells this host's watcher what the sampler sees, as lines of JSON.

Whatever goes wrong here ends the watching, and never the worker.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import json
import os
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._trainwire_hooks import when_imported
from ._trainwire_memory import holdings_after
from ._trainwire_metrics import follow_loggers

if TYPE_CHECKING:
    from ._trainwire_records import CollectiveSender

WATCHER_VARIABLE = "TRAINWIRE_WATCHER"  # the name of its socket
# Set by a worker, so that the processes which it starts do not pass for workers too.
CLAIM_VARIABLE = "TRAINWIRE_WATCHED"
_BY_VARIABLES, _BY_GROUP = "variables", "group"
_SEND_S = 2.0
_MAX_TRACEBACK = 20_000

_worker: WatchedWorker | None = None


def watch_workers() -> None:
    """A process is a worker once it has imported a framework and has a rank, or once it makes a process group."""
    if os.environ.get(CLAIM_VARIABLE) != _BY_GROUP:
        # Not before all of PyTorch is imported, since the watching hooks into many of its parts.
        when_imported("torch", lambda _: when_imported("torch.distributed", _watch_torch))
        for name in ("tensorflow", "jax"):
            when_imported(name, _watch_other)


def _watch_other(_module: Any) -> None:
    if CLAIM_VARIABLE not in os.environ and "torch" not in sys.modules:
        _claim(None, None, _BY_VARIABLES)


def on_default_group(dist: Any, then: Callable[[Any], None]) -> None:
    def update(group: Any) -> None:
        real(group)
        if group is not None:
            then(group)

    with contextlib.suppress(AttributeError):
        real = dist.distributed_c10d._update_default_pg
        dist.distributed_c10d._update_default_pg = update


def call_watcher() -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(_SEND_S)
    try:
        sock.connect(f"\0{os.environ.get(WATCHER_VARIABLE, '')}")
    except OSError:
        sock.close()
        raise
    return sock


def encode(kind: str, fields: dict[str, Any]) -> bytes:
    return json.dumps([kind, fields]).encode() + b"\n"


def _watch_torch(dist: Any) -> None:
    on_default_group(dist, lambda group: _claim(group.rank(), group.size(), _BY_GROUP))
    if CLAIM_VARIABLE not in os.environ and "LOCAL_RANK" in os.environ:
        with contextlib.suppress(KeyError, ValueError):
            _claim(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), _BY_VARIABLES)


def _claim(rank: int | None, size: int | None, how: str) -> None:
    global _worker
    is_in_child = os.environ.get(CLAIM_VARIABLE) == _BY_GROUP and not _worker
    if WATCHER_VARIABLE not in os.environ or is_in_child or threading.current_thread() is not threading.main_thread():
        return
    os.environ[CLAIM_VARIABLE] = how
    with contextlib.suppress(OSError):
        _worker = _worker or WatchedWorker(size != 1)
        _worker.introduce(rank, size, has_group=how == _BY_GROUP)


class WatchedWorker:
    def __init__(self, has_peers: bool) -> None:
        from ._trainwire_sampler import Sampler
        from ._trainwire_stacks import allow_dumps
        from ._trainwire_training.watch import TrainingWatch

        self._socket = call_watcher()
        # Python closes its sockets on the way out. This copy tells the watcher when the process is really gone.
        self._lasting_fd = os.dup(self._socket.fileno())
        with tempfile.TemporaryFile() as file:
            self._dump_fd = os.dup(file.fileno())
        allow_dumps(self._dump_fd)
        self._is_open = True
        self._place: object = ()
        self._sending = threading.RLock()
        self._sampling = threading.Lock()
        self._training = TrainingWatch(lambda fields: self._send("observed", fields), has_peers)
        self._sampler = Sampler(has_peers, more_use=self._training.take_time_use)
        atexit.register(self._say_goodbye)
        self._recorder: CollectiveSender | None = None
        if has_peers:  # after the goodbye is registered, so that its last records go out before that
            when_imported("torch.distributed", self._start_recording)
        follow_loggers(lambda metrics: self._send("logged", metrics))
        os.register_at_fork(after_in_child=self._let_go)
        _thread.start_new_thread(self._keep_sampling, ())

    def introduce(self, rank: int | None, size: int | None, has_group: bool) -> None:
        if (rank, size) != self._place:
            self._place = (rank, size)
            self._send("hello", {"rank": rank, "size": size, "has_group": has_group, "dump_fd": self._dump_fd})

    def _start_recording(self, _module: Any) -> None:
        from ._trainwire_records import CollectiveSender

        self._recorder = CollectiveSender(lambda fields: self._send("records", fields), self._training.batches_in_epoch)

    def _keep_sampling(self) -> None:
        self._send("thread", {"id": threading.get_native_id()})
        while self._is_open:
            time.sleep(max(self._sampler.due - time.monotonic(), 0.01))
            with self._sampling:
                if self._is_open and (fields := self._sampler.sample(time.monotonic())):
                    self._send("heartbeat", fields)
                if self._is_open and self._recorder:
                    self._recorder.poll(time.monotonic())

    def _say_goodbye(self) -> None:
        error = getattr(sys, "last_value", None)  # set for an exception that nothing caught
        self._training.finish()
        if isinstance(error, BaseException):
            lines = traceback.format_exception(type(error), error, error.__traceback__)
            in_loader, text = self._sampler.loader_dumps.explain(lines[-1].strip(), "".join(lines))
            fields = {"summary": lines[-1].strip()[:1000], "traceback": text[-_MAX_TRACEBACK:], "in_loader": in_loader}
            self._send("raised", {**fields, "holdings": holdings_after(lines[-1], self._sampler.steps_made)})
        else:
            self._send("returned", {})
        if self._is_open:
            # A sample holds the worker's frames, whose tensors must not be freed while Python shuts down.
            self._is_open = False
            self._sampling.acquire(timeout=_SEND_S)

    def _send(self, kind: str, fields: dict[str, Any]) -> None:
        if not self._is_open:
            return
        line = encode(kind, fields)
        with self._sending:
            try:
                self._socket.sendall(line, socket.MSG_NOSIGNAL)
            except OSError:
                self._is_open = False
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def _let_go(self) -> None:
        global _worker
        if self._socket.fileno() >= 0:
            _worker, self._is_open = None, False
            self._socket.close()
            os.close(self._lasting_fd)
