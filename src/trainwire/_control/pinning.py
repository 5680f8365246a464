"""Applies a meeting's outcome: to a command that is about to run, or to this very process."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from trainwire._boot import _trainwire_torch
from trainwire._config import NetworkConfig
from trainwire._control.meet import Outcome, meet
from trainwire._launchers.discover import discover
from trainwire._launchers.job import LaunchedJob
from trainwire._launchers.schedulers import Flags
from trainwire._net.meeting.terms import Notify
from trainwire._net.report import Backend
from trainwire._net.settings import forwarded_variables
from trainwire._worker.inheritance import DONE_VARIABLE, inherited_variables


def exec_command(
    command: Sequence[str],
    flags: Flags,
    backend: Backend | None,
    network: NetworkConfig,
    timeout_s: float,
    notify: Notify,
) -> NoReturn:
    """Becomes the command. Raises FileNotFoundError before any host is kept waiting for one that is not there."""
    if not shutil.which(command[0]):
        raise FileNotFoundError(f"{command[0]}: command not found, or not executable")
    job = discover(flags, command, os.environ)
    if job is None:
        raise ValueError(
            "nothing describes the job: no torchrun or accelerate command, TF_CONFIG, RANK, Slurm or mpirun. "
            "Pass --nnodes, --node-rank and --master-addr."
        )
    outcome = _meet(job, backend, network, timeout_s, notify)
    assert outcome.placing
    words = job.command(outcome.placing) if job.command else list(command)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(words[0], words, {**os.environ, **_variables(job, outcome)})


def connect_process(
    flags: Flags, backend: Backend | None, network: NetworkConfig, timeout_s: float, notify: Notify
) -> None:
    if os.environ.get(DONE_VARIABLE) == os.environ.get("TF_CONFIG", ""):
        return
    job = discover(flags, (), os.environ)
    if job is None:
        notify("no launcher and no TF_CONFIG name other hosts, so there is nothing to connect")
        return
    if "tensorflow" in sys.modules and "torch" not in sys.modules:
        job = replace(job, is_tensorflow=True)
    os.environ.update(_variables(job, _meet(job, backend, network, timeout_s, notify)))
    _trainwire_torch.pin_on_import()


def _meet(
    job: LaunchedJob, backend: Backend | None, network: NetworkConfig, timeout_s: float, notify: Notify
) -> Outcome:
    forwarded_variables(os.environ)  # refuses a malformed setting before any host is kept waiting
    return meet(replace(job, terms=replace(job.terms, timeout_s=timeout_s)), backend, network, notify)


def _variables(job: LaunchedJob, outcome: Outcome) -> dict[str, str]:
    assert outcome.placing
    # The framework was only guessed, so TensorFlow's variable is set for all that get TF_CONFIG.
    variables = job.variables(outcome.placing)
    if "TF_CONFIG" in variables:
        variables["grpc_proxy"] = ""
    if outcome.error:
        variables[_trainwire_torch.DOUBT_VARIABLE] = outcome.error
    return variables | inherited_variables(
        outcome.placing.pin, variables.get("TF_CONFIG", os.environ.get("TF_CONFIG", ""))
    )
