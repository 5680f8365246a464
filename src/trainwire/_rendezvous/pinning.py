"""Applies a rendezvous's outcome: to a command that is about to run, or to this very process."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from msgspec.structs import replace

from trainwire._agent.worker.specs import DONE_VARIABLE, inherited_variables
from trainwire._boot._trainwire_ddp.settings import variables_for_workers
from trainwire._boot._trainwire_hooks import pin_frameworks
from trainwire._boot._trainwire_watch import WATCHER_VARIABLE
from trainwire._hosts.launchers.deepspeed import through_exec
from trainwire._hosts.launchers.discover import discover
from trainwire._hosts.launchers.job import SECRET_VARIABLE, LaunchedJob, Notify, UnmeasurableError
from trainwire._hosts.launchers.schedulers import Flags
from trainwire._hosts.launchers.torchrun import NO_SHARED_STORE
from trainwire._net.pin import OFF_PROXY
from trainwire._net.ports import obey_rules
from trainwire._net.settings import forwarded_variables
from trainwire._rendezvous.hold import RendezvousOptions, launch_environ
from trainwire._rendezvous.kept import KeptOpen
from trainwire._rendezvous.outcome import Outcome, meet


def exec_command(
    command: Sequence[str],
    flags: Flags,
    options: RendezvousOptions,
    notify: Notify,
    start_watcher: Callable[[KeptOpen], None] | None = None,
    watch_options: Sequence[str] = (),
) -> NoReturn:
    """Becomes the command. Raises FileNotFoundError before any host is kept waiting for one that is not there."""
    if not shutil.which(command[0]):
        raise FileNotFoundError(f"{command[0]}: command not found, or not executable")
    try:
        if flags.nnodes is None and (words := _for_each_worker(command, flags, options, notify, watch_options)):
            _become(words, {})
        job = discover(flags, command, launch_environ(options.network))
    except UnmeasurableError as error:
        notify(f"running the command as it is, unmeasured: {error}")
        _become(command, {})
    if job is None:
        raise ValueError(
            "nothing describes the job: no torchrun, accelerate or deepspeed command, TF_CONFIG, RANK, Slurm or "
            "mpirun. Pass --nnodes, --node-rank and --master-addr. If the script sets TF_CONFIG or RANK itself, "
            "call trainwire.connect() in it after that, and leave trainwire exec out."
        )
    kept = KeptOpen()
    outcome = meet(job, options, notify, kept if start_watcher else None)
    assert outcome.placing
    variables = _variables(job, outcome)
    if start_watcher and outcome.watcher:
        variables[WATCHER_VARIABLE] = kept.watcher = outcome.watcher
        kept.place = (outcome.placing.rank, outcome.placing.size)
        if outcome.starts_watcher:
            start_watcher(kept)
    _become(job.command(outcome.placing) if job.command else command, variables)


def _become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    if sys.stdout:
        sys.stdout.flush()
    os.execvpe(command[0], list(command), {**os.environ, **variables})


def _for_each_worker(
    command: Sequence[str], flags: Flags, options: RendezvousOptions, notify: Notify, more: Sequence[str]
) -> list[str] | None:
    """deepspeed may start the other hosts itself, so its workers meet in place of this process."""
    given = options.network._settings()
    values = {
        "timeout": options.timeout_s,
        "backend": options.backend,
        "master-addr": flags.master_addr,
        "master-port": flags.master_port,
        "use": ",".join(given.use),
        "avoid": ",".join(given.avoid),
        "ports": given.ports and "-".join(map(str, given.ports)),
        "outside-address": ",".join(given.outside),
    }
    passed_on = [f"--{name}={value}" for name, value in values.items() if value]
    # Not Gloo's and NCCL's variables: deepspeed decides which of those reach the other hosts.
    ours = {name: value for name, value in forwarded_variables(os.environ).items() if name.startswith("TRAINWIRE")}
    words = through_exec(command, [*passed_on, *more], ours | variables_for_workers(os.environ))
    if words and os.environ.get(SECRET_VARIABLE) and "--no_ssh" not in words:
        notify(f"deepspeed does not pass {SECRET_VARIABLE} on to other hosts; set it in each host's own login")
    return words


def connect_process(flags: Flags, options: RendezvousOptions, notify: Notify) -> None:
    if os.environ.get(DONE_VARIABLE) == os.environ.get("TF_CONFIG", ""):
        return
    try:
        job = discover(flags, (), launch_environ(options.network), sys.modules.keys() & {"torch", "tensorflow"})
    except UnmeasurableError as error:
        notify(f"nothing is measured: {error}")
        return
    if job is None:
        notify("no launcher and no TF_CONFIG name other hosts, so there is nothing to connect")
        return
    os.environ.update(_variables(job, meet(job, options, notify)))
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
    starts_torchrun = job.command or "PET_LOCAL_ADDR" in variables
    if pin.confinement and starts_torchrun and {**os.environ, **variables}.get(NO_SHARED_STORE) == "1":
        # torchrun then finds the store's port by binding localhost.
        pin = replace(pin, confinement=replace(pin.confinement, ips=(*pin.confinement.ips, "127.0.0.1", "::1")))
    return variables | inherited_variables(pin, tf_config, outcome.error)
