"""One run, from its checked arguments, through as many attempts as it takes, to its result."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import pickle
import queue
import secrets
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainwire._agent.worker.jobs import Job, WatchedJob
from trainwire._agent.worker.specs import Framework
from trainwire._background import T, in_background
from trainwire._boot._trainwire_ddp.settings import variables_for_workers
from trainwire._boot._trainwire_trainers import is_auto_resume_allowed
from trainwire._boot._trainwire_training.watch import on_wrong
from trainwire._debug import start_debug_log_if_asked
from trainwire._errors import ControllerError, PreemptionError, TrainingFailedError
from trainwire._hosts import slurm_allocation as slurm
from trainwire._hosts.provider import HostProvider, Needs, Software
from trainwire._hosts.select import make_provider, select_engine
from trainwire._net.explain.verdict import NetworkVerdict
from trainwire._net.explain.words import count, listing
from trainwire._net.saved import to_json
from trainwire._net.settings import forwarded_variables
from trainwire._net.timing import TimedLink
from trainwire._run.config import RunConfig, ScalingConfig
from trainwire._run.config.checks import spell
from trainwire._run.storage.index import ANY_TRAINER
from trainwire._run.storage.result import Result, result_of
from trainwire._run.storage.run_directory import NETWORK_FILE, STOP_REQUEST_FILE, RunDirectory
from trainwire._run.view.console import BystanderConsole, Console
from trainwire._supervisor.agents import PlacedHost
from trainwire._supervisor.callbacks import TrainRunContext, around_run
from trainwire._supervisor.checkpoints.jobs_own import JobCheckpoints
from trainwire._supervisor.checkpoints.validator import Validator
from trainwire._supervisor.context import Inputs, RunContext
from trainwire._supervisor.launch import may_restart
from trainwire._supervisor.loop import Supervisor
from trainwire._supervisor.project.pulling import limit_bytes, pull
from trainwire._supervisor.project.record import earlier_launch, recording_launch
from trainwire._supervisor.project.results_record import ResultsRecord, knowing_results
from trainwire._supervisor.project.sending import Project
from trainwire._supervisor.recorder import Recorder
from trainwire._supervisor.signals import SignalCatcher
from trainwire._supervisor.slurm import JobEndWatch, name_in_job

_MENTION_EVERY_S = 30
_LONGEST_TCP_RETRY_S = 120.0
_STUCK_AFTER_SIGNAL_S = 3.0


def run_job(
    job: Job,
    scaling: ScalingConfig,
    config: RunConfig,
    inputs: Inputs | None = None,
    signals: SignalCatcher | None = None,
) -> Result:
    try:
        with (
            signals or SignalCatcher() as signals,
            open_run(job, scaling, config, inputs or Inputs(), signals) as opened,
        ):
            context, supervisor = opened
            if context.inputs.validation:
                with contextlib.closing(Validator(context, context.inputs.validation, signals)) as validator:
                    supervisor.run_until()
                    supervisor.close()  # a validation may need what the workers have held
                    validator.finish()
            else:
                supervisor.run_until()
            return _result(context, signals)
    except TrainingFailedError as error:
        raise error.with_traceback(None) from error.__cause__  # our frames would only bury the worker's
    except KeyboardInterrupt as interrupt:
        raise interrupt.with_traceback(None) from None


@contextlib.contextmanager
def open_run(
    job: Job, scaling: ScalingConfig, config: RunConfig, inputs: Inputs, signals: SignalCatcher, is_kept: bool = True
) -> Iterator[tuple[RunContext, Supervisor]]:
    start_debug_log_if_asked()
    choice, provider = inputs.provided or (select_engine(config.engine, config.hosts), None)
    forwarded_variables(os.environ)  # refuses a malformed setting before anything starts
    variables_for_workers(os.environ)
    on_wrong(os.environ)
    limit_bytes(Path.cwd())
    with contextlib.ExitStack() as held:
        console = held.enter_context(contextlib.closing(Console(signals.caught)))
        provider = provider or make_provider(choice, needs_of(job, scaling, config), console.notify)
        provider.check(choice, scaling, config)
        job_end = held.enter_context(contextlib.closing(JobEndWatch(choice.allocation, signals, console.notify)))
        may_be_requeued = slurm.is_batch_script() and (choice.allocation or inputs.provided or slurm.is_task())
        if is_kept and not config.name and may_be_requeued and (job_id := slurm.surrounding_job()):
            config = replace(config, name=name_in_job(job_id, inputs.train_loop_config, console.notify))
        resumes = is_auto_resume_allowed(os.environ) and bool(config.name or may_restart(config, scaling))
        unspecified = ("workers", "gpus") if inputs.has_no_size and provider.decides_size else inputs.unspecified
        scaling = held.enter_context(contextlib.closing(provider)).open(scaling, unspecified)
        run = RunDirectory(config.storage_path, config.name, config.storage_filesystem, console.notify)
        signals.start(config.failure_config.signals_to_handle)
        console.follow(run.log)
        config = replace(config, name=run.name, storage_path=config.storage_path or run.storage.path)
        public = TrainRunContext(secrets.token_hex(16), config, scaling, inputs.train_loop_config, str(run.path))
        recorder = Recorder(run, console, config.checkpoint_config.checkpoint_score_attribute)
        is_resumed, earlier = earlier_launch(run)
        had_shared_copy, selection = is_resumed and not earlier, knowing_results(inputs.selection, run.path)
        project = Project(
            job.script_folder, str(run.place), recorder.notify, provider.is_shared, had_shared_copy, selection
        )
        project.take_snapshot()
        context = RunContext(
            job, inputs, public, run, recorder, provider, project, choice.name, JobCheckpoints(recorder.notify), resumes
        )
        last_lines: list[str] = []
        held.enter_context(_noting_end(context, signals, last_lines))
        size = count(scaling.max_workers, "worker")
        size = f"{scaling.min_workers} to {size}" if scaling.elasticity_enabled else size
        recorder.note("run_started", **context.identity, workers=scaling.max_workers)
        recorder.notify(f"{choice}, {size}, run directory {run.place}" if is_kept else f"{choice}, {size}")
        if inputs.datasets and not (provider.has_ray or provider.is_local):
            recorder.notify("the datasets are read on this machine, which sends each worker its batches")
        held.enter_context(around_run(public))
        with context.using_run_directory():
            for name, data in inputs.saved_files.items():
                run.checkpoints.store.write(name, data)
        held.enter_context(recording_launch(context, earlier))
        provider.notify, provider.words_in_code = recorder.notify, project.words
        supervisor = held.enter_context(contextlib.closing(Supervisor(context, signals.inbox)))
        supervisor.job_end = job_end
        supervisor.before_closing = lambda hosts: last_lines.extend(_bring_results(context, hosts, console, signals))
        yield context, supervisor


def watch_command(provider: HostProvider, measured: tuple[NetworkVerdict, TimedLink | None], config: RunConfig) -> None:
    """The run of a job that the user's own launcher has started. Its terminal gets nothing but the verdicts."""
    with contextlib.ExitStack() as held:
        console = held.enter_context(contextlib.closing(BystanderConsole()))
        try:
            run = RunDirectory(config.storage_path, config.name, notify=console.notify)
            console.notify(f"watching the job, run directory {run.place}")
        except ValueError as error:
            console.notify(f"the job goes on without a run directory. {error}")
            run = RunDirectory(held.enter_context(tempfile.TemporaryDirectory(prefix="trainwire-")), None)
        held.callback(run.close)
        console.repeat_findings(run.log)
        recorder = held.enter_context(contextlib.closing(Recorder(run, console, None)))
        recorder.save(NETWORK_FILE, to_json(measured[0]).encode())
        one_on_each_host = ScalingConfig(num_workers=len(provider.look().nodes))
        public = TrainRunContext(secrets.token_hex(16), config, one_on_each_host, None, str(run.path))
        job, inputs = WatchedJob(Framework()), Inputs(measured=measured)
        project = Project(None, str(run.place), recorder.notify, False, False)
        context = RunContext(
            job, inputs, public, run, recorder, provider, project, "exec", JobCheckpoints(recorder.notify)
        )
        held.enter_context(contextlib.closing(Supervisor(context, queue.SimpleQueue()))).run_until()


def needs_of(job: Job, scaling: ScalingConfig, config: RunConfig) -> Needs:
    return Needs(
        secrets.token_bytes(32),
        config.worker_runtime_env,
        scaling.use_gpu,
        Software(job.framework.needed_module()),
        python_version=job.python_version,
        silence_limit_s=config.failure_config.outage_timeout_s + _LONGEST_TCP_RETRY_S,
    )


def _bring_results(
    context: RunContext, hosts: Sequence[PlacedHost], console: Console, signals: SignalCatcher
) -> list[str]:
    """Returns what is to be said last. Nothing here changes how the run has ended, but for a signal."""
    project, caught = context.project, set(signals.caught)
    try:
        if not (project.sent_to and (record := ResultsRecord.load(context.run.path))):
            return []
        hosts = [host for host in hosts if host.node.id in project.sent_to]
        away = [host.name for host in record.hosts if host.node in project.sent_to - {one.node.id for one in hosts}]
        lines = [f"`{record.pull_command}` fetches what the job wrote on {listing(away)}"] if away else []
        if not hosts:
            return lines
        sent, limit = project.snapshots[0].names_by_digest(), limit_bytes(project.root)
        pulled = pull(record.home, hosts, console, (), limit, sent, lambda: signals.caught != caught)
        return [*lines, *pulled.lines()]
    except (ControllerError, OSError, ValueError) as error:
        return [f"warning: {error}"]


@contextlib.contextmanager
def _noting_end(context: RunContext, signals: SignalCatcher, last_lines: Sequence[str]) -> Iterator[None]:
    run, recorder = context.run, context.recorder
    try:
        yield
        recorder.note("run_ended", status="finished")
    except BaseException as error:
        status = "failed" if isinstance(error, Exception) else "interrupted"
        status = "preempted" if isinstance(error, PreemptionError) else status
        status = "stopped" if signals.terminated_by and _was_asked_to_stop(context, signals) else status
        recorder.note("run_ended", status=status, error=None if status == "stopped" else str(error))
        kept, name = run.checkpoints.entries, spell("name", run.name, "RunConfig")
        name = f"`trainwire resume {shlex.quote(context.typed_name)}`" if context.inputs.start else name
        resuming = f"; {name} resumes from {kept[-1].name}" if kept else ""
        if status == "preempted":
            recorder.notify(f"pre-empted before it had finished{resuming}")
        elif status == "stopped" or (status == "interrupted" and kept):
            recorder.notify(f"{status}{resuming}")
        raise
    finally:
        for line in last_lines:
            recorder.notify(line)
        recorder.close()
        try:
            _await_storage(context, signals, run.close)
        except ControllerError as error:
            recorder.notify(f"warning: the end of the run's log is not stored. {error}")


def _was_asked_to_stop(context: RunContext, signals: SignalCatcher) -> bool:
    """`trainwire stop` leaves our process id in a file, and then sends the signal that a pre-emption does."""

    def read() -> bool:
        asked = (request := context.run.path / STOP_REQUEST_FILE).read_text(encoding="utf-8")
        request.unlink()
        return asked == str(os.getpid())

    with contextlib.suppress(OSError, ControllerError):
        return _await_storage(context, signals, read)
    return False


def _await_storage(context: RunContext, signals: SignalCatcher, work: Callable[[], T]) -> T:
    """The run directory's mount may hang."""
    task, limits = in_background(work), context.config.failure_config
    for seconds in itertools.count(1):
        if futures.wait([task], 1).done:
            break
        stuck_limit = _STUCK_AFTER_SIGNAL_S if signals.caught else limits.hang_timeout_s or limits.outage_timeout_s
        if context.recorder.stuck_s >= stuck_limit or seconds >= limits.outage_timeout_s:
            raise ControllerError(f"The run directory {context.run.place} does not answer.")
        if seconds % _MENTION_EVERY_S == 0:
            context.recorder.notify(f"waiting for the run directory {context.run.place}")
    return task.result()


def _result(context: RunContext, signals: SignalCatcher) -> Result:
    checkpoints, recorder = context.run.checkpoints, context.recorder
    # The job has finished, so the same name trains afresh, as the plain launcher would.
    done = [
        one for one in checkpoints.entries if one.series in context.series_in_use and one.series.startswith(ANY_TRAINER)
    ]
    if done:
        _await_storage(context, signals, lambda: checkpoints.remove(done))
        for entry in done:
            recorder.note("checkpoint_removed", name=entry.name, reason="finished")
    keep, value = context.config.checkpoint_config, _load_return_value(recorder)
    build = functools.partial(result_of, checkpoints.store, checkpoints.entries, keep, recorder.last_metrics)
    return _await_storage(context, signals, lambda: build(return_value=value))


def _load_return_value(recorder: Recorder) -> Any:
    try:
        return recorder.return_value and pickle.loads(recorder.return_value)
    except (Exception, SystemExit) as error:  # a module may parse arguments as it is imported
        recorder.notify(f"rank 0's return value cannot be loaded here, so Result.return_value is None: {error}")
        return None
