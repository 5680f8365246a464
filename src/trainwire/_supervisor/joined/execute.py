"""`exec` and `connect()`: applies what the hosts have chosen to a command, or to this very process."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from msgspec.structs import replace

from trainwire._agent.worker.specs import DONE_VARIABLE, inherited_variables
from trainwire._background import Notify
from trainwire._boot._trainwire_ddp.settings import variables_for_workers
from trainwire._boot._trainwire_hooks import pin_frameworks
from trainwire._boot._trainwire_watch import WATCHER_VARIABLE
from trainwire._errors import NetworkError
from trainwire._hosts.launchers.deepspeed import through_exec
from trainwire._hosts.launchers.discover import discover
from trainwire._hosts.launchers.job import SECRET_VARIABLE, LaunchedJob, Placing, UnmeasurableError
from trainwire._hosts.launchers.schedulers import Flags
from trainwire._hosts.launchers.torchrun import NO_SHARED_STORE
from trainwire._net.pin import OFF_PROXY
from trainwire._net.ports import obey_rules
from trainwire._net.settings import forwarded_variables
from trainwire._run.config import RunConfig
from trainwire._supervisor.joined.meeting import TRAIN, Meeting, MeetingOptions, launch_environ
from trainwire._supervisor.joined.placing import admit
from trainwire._supervisor.joined.watcher import meet_in_watcher


def exec_command(
    command: Sequence[str],
    flags: Flags,
    options: MeetingOptions,
    notify: Notify,
    watching: RunConfig | None,
    watch_options: Sequence[str],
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
    placing, variables = _meet(job, options, notify, watching)
    _become(job.command(placing) if job.command else command, variables)


def _become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    if sys.stdout:
        sys.stdout.flush()
    os.execvpe(command[0], list(command), {**os.environ, **variables})


def _for_each_worker(
    command: Sequence[str], flags: Flags, options: MeetingOptions, notify: Notify, more: Sequence[str]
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


def connect_process(flags: Flags, options: MeetingOptions, notify: Notify) -> None:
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
    os.environ.update(_meet(job, options, notify)[1])
    obey_rules()
    pin_frameworks()


def _meet(
    job: LaunchedJob, options: MeetingOptions, notify: Notify, watching: RunConfig | None = None
) -> tuple[Placing, dict[str, str]]:
    """With the variables for this process. Raises NetworkError, with the same text on every host."""
    if job.notice:
        notify(job.notice)
    with contextlib.closing(Meeting(job, options, TRAIN, notify)) as meeting:
        admission = (watching and meet_in_watcher(meeting, watching, notify)) or admit(meeting)
    if not (placing := admission.placing):
        raise NetworkError(admission.error, admission.code)
    for line in admission.lines:
        notify(line)
    # The framework was only guessed, so TensorFlow's variable is set for all that get TF_CONFIG.
    variables = job.variables(placing)
    if "TF_CONFIG" in variables:
        variables |= OFF_PROXY
    if watching and admission.watcher:
        variables[WATCHER_VARIABLE] = admission.watcher
    tf_config = variables.get("TF_CONFIG", os.environ.get("TF_CONFIG", ""))
    pin = placing.pin
    starts_torchrun = job.command or "PET_LOCAL_ADDR" in variables
    if pin.confinement and starts_torchrun and {**os.environ, **variables}.get(NO_SHARED_STORE) == "1":
        # torchrun then finds the store's port by binding localhost.
        pin = replace(pin, confinement=replace(pin.confinement, ips=(*pin.confinement.ips, "127.0.0.1", "::1")))
    return placing, variables | inherited_variables(pin, tf_config, admission.error)
