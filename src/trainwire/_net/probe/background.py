"""An event loop on a thread of its own, so that it runs between calls, and beside a notebook's loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from trainwire._net.probe.sockets import more_open_files

T = TypeVar("T")


class BackgroundLoop:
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
