"""Applies a meeting's outcome: to a command that is about to run, or to this very process."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from msgspec.structs import replace

from trainwire._boot._trainwire_hooks import pin_frameworks
from trainwire._control.gathering import Wishes, launch_environ
from trainwire._control.meet import Outcome, meet
from trainwire._launchers.discover import discover
from trainwire._launchers.job import LaunchedJob
from trainwire._launchers.schedulers import Flags
from trainwire._launchers.torchrun import NO_SHARED_STORE
from trainwire._net.meeting.terms import Notify
from trainwire._net.pin import OFF_PROXY
from trainwire._ports import obey_rules
from trainwire._worker.inheritance import DONE_VARIABLE, inherited_variables


def exec_command(
    command: Sequence[str],
    flags: Flags,
    wishes: Wishes,
    notify: Notify,
) -> NoReturn:
    """Becomes the command. Raises FileNotFoundError before any host is kept waiting for one that is not there."""
    if not shutil.which(command[0]):
        raise FileNotFoundError(f"{command[0]}: command not found, or not executable")
    job = discover(flags, command, launch_environ(wishes.network))
    if job is None:
        raise ValueError(
            "nothing describes the job: no torchrun or accelerate command, TF_CONFIG, RANK, Slurm or mpirun. "
            "Pass --nnodes, --node-rank and --master-addr."
        )
    outcome = meet(job, wishes, notify)
    assert outcome.placing
    words = job.command(outcome.placing) if job.command else list(command)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    if sys.stdout:
        sys.stdout.flush()
    os.execvpe(words[0], words, {**os.environ, **_variables(job, outcome)})


def connect_process(flags: Flags, wishes: Wishes, notify: Notify) -> None:
    if os.environ.get(DONE_VARIABLE) == os.environ.get("TF_CONFIG", ""):
        return
    job = discover(flags, (), launch_environ(wishes.network), sys.modules.keys() & {"torch", "tensorflow"})
    if job is None:
        notify("no launcher and no TF_CONFIG name other hosts, so there is nothing to connect")
        return
    os.environ.update(_variables(job, meet(job, wishes, notify)))
    obey_rules()
    pin_frameworks()


def _variables(job: LaunchedJob, outcome: Outcome) -> dict[str, str]:
    assert outcome.placing
    # The framework was only guessed, so TensorFlow's variable is set for all that get TF_CONFIG.
    variables = job.variables(outcome.placing)
    if "TF_CONFIG" in variables:
        variables |= OFF_PROXY
    tf_config = variables.get("TF_CONFIG", os.environ.get("TF_CONFIG", ""))
    pin = outcome.placing.pin
    if pin.confinement and job.command and {**os.environ, **variables}.get(NO_SHARED_STORE) == "1":
        # torchrun then finds the store's port by binding localhost.
        pin = replace(pin, confinement=replace(pin.confinement, ips=(*pin.confinement.ips, "127.0.0.1", "::1")))
    return variables | inherited_variables(pin, tf_config, outcome.error)
