"""Tells from outside whether a run's driver is alive."""

from __future__ import annotations

import fcntl
import os
import socket
from pathlib import Path

import psutil

from trainwire._storage.run_directory import LOCK_FILE
from trainwire._view.events import RunStarted

# With these mount options, a lock taken on one host does not show on another.
_HOST_ONLY_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "nobrl"}
_CLOCK_SLACK_S = 2.0


def holds_lock(folder: Path) -> bool | None:
    """None where the file system has no locks. It takes the lock for an instant, and a starting run retries."""
    try:
        with (folder / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False


def is_alive(folder: Path, start: RunStarted) -> bool | None:
    """None where this host cannot tell."""
    held = holds_lock(folder)
    if held:
        return True
    if start.host == socket.gethostname():
        return held is None and _process_lives(start)
    return None if held is None or _locks_stay_on_host(folder) else False


def _process_lives(start: RunStarted) -> bool:
    try:
        process = psutil.Process(start.pid)
        return process.create_time() < start.time + _CLOCK_SLACK_S and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError):
        return False


def _locks_stay_on_host(folder: Path) -> bool:
    real = Path(os.path.realpath(folder))
    above = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    mount = max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)
    return bool(mount and (mount.fstype.startswith("fuse.") or _HOST_ONLY_LOCKS & set(mount.opts.split(","))))
