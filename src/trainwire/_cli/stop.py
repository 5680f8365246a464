"""Ends a run gently. Its workers get the time to save a checkpoint, and a run of the same name resumes from there."""

from __future__ import annotations

import argparse
import os
import signal
import socket
import time

from trainwire._cli.detach import record_of
from trainwire._cli.options import notify
from trainwire._cli.runs import add_run_options, log_of

NAME = "stop"
HELP = "end a run, such as a detached one"
_MENTION_EVERY_S = 30.0


def add_to(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._run.view.history import POLL_S, History

    if record := record_of(arguments):
        return record.run_trainwire(NAME)
    history = History(log_of(arguments)).catch_up()
    run = history.latest
    if not run.may_be_live:
        notify(f"the run is not going on: it is {run.state}")
        return 0
    if run.start.host != socket.gethostname():
        raise ValueError(f"the run's driver is process {run.start.pid} on {run.start.host}, so stop it there")
    try:
        os.kill(run.start.pid, signal.SIGTERM)
    except OSError as error:
        raise ValueError(f"cannot signal the run's driver, process {run.start.pid}: {error.strerror}") from None
    mention_at = time.monotonic()
    while history.catch_up() and run.is_live:  # the run's own --shutdown-timeout limits this
        if time.monotonic() >= mention_at:
            mention_at += _MENTION_EVERY_S
            notify("waiting for the run to save and end; `trainwire stop` again ends it at once")
        time.sleep(POLL_S)
    notify(f"stopped; its latest checkpoint is {run.last_checkpoint.name}" if run.last_checkpoint else "stopped")
    return 0
