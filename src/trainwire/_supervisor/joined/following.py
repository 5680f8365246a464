"""Any other host: it serves host 0, and ends as the run does."""

from __future__ import annotations

import contextlib
import dataclasses
import queue
import signal
import socket

from trainwire._agent.protocol.events import Output
from trainwire._background import in_background
from trainwire._errors import ControllerError, PreemptionError, TrainingFailedError
from trainwire._hosts.joined.member import Member
from trainwire._hosts.joined.messages import Goodbye
from trainwire._net.explain.words import printable
from trainwire._run.storage.paths import locate
from trainwire._run.storage.result import Result
from trainwire._run.storage.run_directory import DEFAULT_STORAGE
from trainwire._run.view.console import Console
from trainwire._supervisor.joined.command import TO_RUN_ALONE, HostCommand
from trainwire._supervisor.signals import SignalCatcher


def follow(command: HostCommand, console: Console) -> Result:
    def show(rank: int | None, output: Output) -> None:
        if not (output.transient or command.group.merges_output):
            console.show(socket.gethostname() if rank is None else f"rank {rank}", output)

    # As on Ray, a training function and its config are the driver's, wherever they may travel.
    is_own = command.job and (command.job.prefers_own_copy or not command.group.secret)
    own = dataclasses.replace(command.own_setup(command.job if is_own else None), show=show)
    member = Member(command.group, command.hello(), own, console.notify, command.name_of)
    with SignalCatcher() as signals, contextlib.closing(member):
        signals.start(command.config.failure_config.signals_to_handle)
        following = in_background(member.follow, command.timeout_s, command.config.failure_config.outage_timeout_s)
        following.add_done_callback(signals.inbox.put)
        while not (following.done() or signals.caught):
            with contextlib.suppress(queue.Empty):
                signals.inbox.get(timeout=0.1)
        if signals.caught:
            number = signals.terminated_by or signal.SIGINT
            console.notify(f"got {signal.Signals(number).name}, and passes it on to the workers here")
            member.hand_over(command.config.failure_config._save_limit_s, number)
    if signals.caught:  # process 1 of a container outlives its own SIGTERM
        raise PreemptionError("This host has left the run: it got a signal.")
    if isinstance(error := following.exception(), ControllerError) and not member.has_joined:
        raise ControllerError(f"{error}\n{TO_RUN_ALONE}" if command.group.source else str(error))
    goodbye = following.result()
    if command.group.merges_output:  # host 0 has printed all of it
        goodbye = Goodbye(goodbye.outcome, goodbye.text.partition("\n")[0])
    _raise_unless_finished(goodbye)
    console.notify("finished")
    return _result_seen_here(command, own.run_name)


def _result_seen_here(command: HostCommand, name: str) -> Result:
    place = (
        locate(command.config.storage_path or DEFAULT_STORAGE, command.config.storage_filesystem, "storage_path") / name
    )
    if command.job and command.job.has_result:
        with contextlib.suppress(RuntimeError, OSError):
            return Result.from_path(place.path, place.filesystem)
    return Result(metrics=None, checkpoint=None, path=place.path)


def _raise_unless_finished(goodbye: Goodbye) -> None:
    text = printable(goodbye.text)
    match goodbye.outcome:
        case "interrupted":
            raise KeyboardInterrupt
        case "invalid":
            raise ValueError(f"on host 0: {text}")
        case "refused" | "taken":
            raise ValueError(f"host 0 turns this host away: {text}")
        case "preempted":
            raise PreemptionError(text)
        case "failed":
            raise TrainingFailedError(text)
