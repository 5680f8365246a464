"""Prints runs' figures for Prometheus, or with --listen serves them. Without RUN, or given a folder of runs, it covers
every run there whose log has grown in the last hour. It needs trainwire's `prometheus` extra."""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from trainwire._cli.options import notify
from trainwire._cli.runs import add_run_options, log_of, storage_of

NAME = "prometheus"
HELP = "export runs' figures for Prometheus"
_RECENT_S = 3600.0


def add_to(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, optional=True)
    parser.add_argument(
        "--listen",
        type=_address,
        metavar="[ADDRESS:]PORT",
        help="serve the figures over HTTP, with no authentication; a port alone is on 127.0.0.1",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if not importlib.util.find_spec("prometheus_client"):
        raise ValueError("this needs prometheus-client. Install trainwire's `prometheus` extra.")
    from prometheus_client import CollectorRegistry, generate_latest, start_http_server

    from trainwire._net.report import endpoint
    from trainwire._run.view.prometheus import RunCollector

    registry = CollectorRegistry()
    registry.register(RunCollector(_finder(arguments)))
    if not arguments.listen:
        sys.stdout.buffer.write(generate_latest(registry))
        return 0
    address, port = arguments.listen
    try:
        server, _ = start_http_server(port, address, registry)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--listen: cannot listen on {endpoint(address, port)}: {error}") from None
    notify(f"serving http://{endpoint(address, server.server_port)}/metrics")
    while True:
        signal.pause()


def _finder(arguments: argparse.Namespace) -> Callable[[], Mapping[str, Path]]:
    from trainwire._run.view.find import name_of, recent_logs, storage_folder
    from trainwire._run.view.history import History

    if arguments.name is None:
        storage = storage_of(arguments)
    else:
        try:
            log = log_of(arguments)
        except ValueError:
            if not os.path.isdir(storage := storage_folder(arguments.name)):
                raise
        else:
            name = History(log).catch_up().latest.start.name
            return lambda: {name: log}
    return lambda: {name_of(log, storage): log for log in recent_logs(storage, since=time.time() - _RECENT_S)}


def _address(text: str) -> tuple[str, int]:
    address, colon, port = text.rpartition(":")
    address = address.strip("[]") if colon else "127.0.0.1"
    if not (address and port.isdecimal() and int(port) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not PORT or ADDRESS:PORT, as in 9400 or 0.0.0.0:9400")
    return address, int(port)
