"""Runs your command on the hosts that you name, or on the Ray cluster, Slurm allocation or Kubernetes job that it finds
itself in, or else on this machine, and supervises it. A Python script starts once for each worker, as under torchrun.
Any other command starts once on each host. Put trainwire's options first, since all that follows is the command's. For
example: `trainwire run --hosts gpu1,gpu2 -- accelerate launch --config_file fsdp.yaml train.py`."""

from __future__ import annotations

import argparse
import contextlib
import math
import os

from trainwire._boot._trainwire_trainers import RESUME_VARIABLE
from trainwire._cli.detach import detach, take_back
from trainwire._cli.options import (
    add_gradient_options,
    add_include_option,
    add_network_options,
    add_on_wrong_option,
    add_scaling_options,
    add_ssh_options,
    add_torchrun_options,
    add_tunnel_option,
    apply_gradient_options,
    apply_on_wrong_option,
    command_words,
    host_settings,
    network_config,
    notify,
    scaling_config,
    seconds,
    selection_of,
    typed_options,
    unspecified,
    whole_number,
    without_options,
)
from trainwire._errors import PreemptionError
from trainwire._run.config import CheckpointConfig, FailureConfig, RunConfig

NAME = "run"
HELP = "run a training script or command on one machine or many, and restart it after faults"
_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"  # as in torchrun


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE | -- COMMAND) [ARGUMENT ...]"
    parser.add_argument("--name", help="a name for the run; use it again to resume (default: made from the time)")
    parser.add_argument(
        "--storage-path",
        metavar="DIR",
        help="the folder or s3:// URI in which runs are kept (default: ~/trainwire_results)",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "--detach", action="store_true", help="return once the workers have started, and leave them running"
    )
    volume = parser.add_mutually_exclusive_group()
    for level, meaning in (("quiet", "say only what goes wrong"), ("verbose", "also print each phase and report")):
        volume.add_argument(
            f"-{level[0]}", f"--{level}", dest="verbosity", action="store_const", const=level, help=meaning
        )
    parser.add_argument(
        "--max-restarts",
        "--max_restarts",
        type=_restarts,
        metavar="N",
        help="how often to restart the workers after a failure; -1 means no limit (default: 0)",
    )
    parser.add_argument(
        "--no-auto-resume",
        action="store_true",
        help="do not resume a job of Transformers or Lightning where it stopped, as is done with restarts or a name",
    )
    parser.add_argument(
        "--hang-timeout",
        type=seconds,
        metavar="SECONDS",
        help="count the job as failed after this long without progress (default: only warn)",
    )
    parser.add_argument(
        "--outage-timeout",
        type=seconds,
        default=FailureConfig.outage_timeout_s,
        metavar="SECONDS",
        help="how long to wait for a silent host or network that nothing can replace (default: %(default)g)",
    )
    parser.add_argument(
        "--shutdown-timeout",
        "--shutdown_timeout",
        metavar="SECONDS",
        help="how long workers may take to save and end (default: an hour after a signal, and 30 s after a failure)",
    )
    parser.add_argument(
        "--signals-to-handle",
        "--signals_to_handle",
        metavar="NAMES",
        help=f"the signals that are passed to the script, and end the run (default: {_SIGNALS})",
    )
    parser.add_argument(
        "--keep",
        type=whole_number(1, 10**9),
        metavar="N",
        help="keep only the newest N of the checkpoints that the job reports (default: all)",
    )
    add_on_wrong_option(parser)
    add_include_option(parser)
    parser.add_argument("--code-from", help=argparse.SUPPRESS)  # for `resume`
    parser.add_argument(
        "--check",
        action="store_true",
        help="first test every device and the all-reduce between the hosts, and set aside a host that fails or is slow",
    )
    add_scaling_options(parser, can_wait=True)
    add_ssh_options(parser)
    add_torchrun_options(parser)
    add_network_options(parser)
    add_tunnel_option(parser)
    add_gradient_options(parser, is_on_by_default=True)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def _restarts(text: str) -> int:
    if text != "-1" and not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, or -1 for no limit")
    return int(text)


def _shutdown_timeout(typed: str | None) -> float | None:
    """torchrun reads these three, in this order."""
    variables = {
        name: os.environ.get(name) or None for name in ("PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    }
    for source, text in {"--shutdown-timeout": typed, **variables}.items():
        if text is not None:
            with contextlib.suppress(ValueError):
                if 0 <= float(text) < math.inf:
                    return float(text)
            raise ValueError(f"{source} is {text!r}, and must be a number of seconds from 0 up.")
    return None


def run(arguments: argparse.Namespace) -> int:
    from trainwire._cli.command_job import as_script, take_hosts_from_command
    from trainwire._cli.joined import run_script
    from trainwire._run.view.console import VERBOSITY_VARIABLE
    from trainwire._supervisor.context import Inputs
    from trainwire._supervisor.project.start import TypedStart

    if not (words := command_words(arguments.command)):
        raise ValueError("give a script or a command, as in: trainwire run --workers 2 train.py")
    if not as_script(words, arguments.is_module):
        take_hosts_from_command(words, arguments)
    if arguments.verbosity:
        os.environ[VERBOSITY_VARIABLE] = arguments.verbosity
    if arguments.no_auto_resume:
        os.environ[RESUME_VARIABLE] = "0"
    apply_gradient_options(arguments)
    apply_on_wrong_option(arguments)
    scaling = scaling_config(arguments)
    timeout_s = _shutdown_timeout(arguments.shutdown_timeout)
    signals = arguments.signals_to_handle or os.environ.get("PET_SIGNALS_TO_HANDLE") or _SIGNALS
    config = RunConfig(
        arguments.name,
        arguments.storage_path,
        failure_config=FailureConfig(
            arguments.max_restarts or 0,
            hang_timeout_s=arguments.hang_timeout,
            outage_timeout_s=arguments.outage_timeout,
            shutdown_timeout_s=timeout_s,
            signals_to_handle=signals,
        ),
        checkpoint_config=CheckpointConfig(arguments.keep),
        network=network_config(arguments),
        check_hosts=arguments.check,
        **host_settings(arguments),
    )
    given = config.worker_runtime_env.get("env_vars", {})
    typed = {name: given[name] for name in (item.partition("=")[0] for item in arguments.env)}
    start = TypedStart(without_options(typed_options(arguments), ["--env", "--code-from"]), words, typed)
    inputs = Inputs(unspecified=unspecified(arguments), selection=selection_of(arguments), start=start)
    if arguments.detach:
        # As flags, since they may have come from variables that the first host lacks.
        flags = [f"--signals-to-handle={signals}"] + [f"--shutdown-timeout={timeout_s}"] * (timeout_s is not None)
        return detach(arguments, [*flags, *typed_options(arguments)], scaling, config, inputs)
    take_back(arguments)
    try:
        run_script(arguments, words, scaling, config, inputs)
    except PreemptionError as error:
        notify(str(error))
        return os.EX_TEMPFAIL  # by which a batch script knows to requeue its job
    return 0
