"""One run, from its checked arguments, through as many attempts as it takes, to its result."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import secrets
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainwire._config import RunConfig, ScalingConfig
from trainwire._control.attempt import Attempt
from trainwire._control.callbacks import TrainRunContext, around_run, call_hook
from trainwire._control.console import Console
from trainwire._control.placer import Placer
from trainwire._control.policy import Fault, Tally
from trainwire._control.recorder import Recorder
from trainwire._control.setting import Inputs, Setting
from trainwire._debug import start_debug_log_if_asked
from trainwire._engines.base import Engine
from trainwire._engines.select import check_engine, open_engine, select_engine
from trainwire._errors import ControllerError, TrainingFailedError
from trainwire._net.explain.words import count, listing
from trainwire._net.settings import forwarded_variables
from trainwire._storage.blame import came_from_run_directory
from trainwire._storage.result import Result, result_of
from trainwire._storage.run_directory import RunDirectory
from trainwire._worker.process import Job


def run_job(job: Job, scaling: ScalingConfig, config: RunConfig, inputs: Inputs | None = None) -> Result:
    supervisor = None
    try:
        with open_run(job, scaling, config, inputs or Inputs()) as (setting, engine):
            supervisor = _Supervisor(setting, engine)
            supervisor.train()
            return _result(setting)
    except TrainingFailedError as error:
        raise error.with_traceback(None) from error.__cause__  # our frames would only bury the worker's
    except KeyboardInterrupt as interrupt:
        raise interrupt.with_traceback(None) from None
    finally:
        if supervisor and supervisor.got_sigterm:
            signal.raise_signal(signal.SIGTERM)  # it was only put off


@contextlib.contextmanager
def open_run(
    job: Job, scaling: ScalingConfig, config: RunConfig, inputs: Inputs, is_kept: bool = True
) -> Iterator[tuple[Setting, Engine]]:
    start_debug_log_if_asked()
    choice = select_engine(config.engine)
    check_engine(choice, scaling, config)
    if inputs.datasets and choice.name != "ray":
        raise ValueError("datasets: Ray Data needs the Ray engine. Call ray.init(), or set RunConfig(engine='ray').")
    forwarded_variables(os.environ)  # refuses a malformed setting before anything starts
    with contextlib.ExitStack() as held:
        console = held.enter_context(contextlib.closing(Console()))
        run = RunDirectory(config.storage_path, config.name, config.storage_filesystem, console.notify)
        console.follow(held.enter_context(contextlib.closing(run)).log)
        config = replace(config, name=run.name, storage_path=config.storage_path or run.storage.path)
        context = TrainRunContext(secrets.token_hex(16), config, scaling, inputs.train_loop_config, str(run.path))
        recorder = Recorder(run, console, config.checkpoint_config.checkpoint_score_attribute)
        held.enter_context(_noting_end(run, recorder))
        size = count(scaling.max_workers, "worker")
        size = f"{scaling.min_workers} to {size}" if scaling.elasticity_enabled else size
        who = {"pid": os.getpid(), "host": socket.gethostname()}
        recorder.note("run_started", name=run.name, engine=choice.name, workers=scaling.max_workers, **who)
        recorder.notify(f"{choice}, {size}" + f", run directory {run.place}" * is_kept)
        held.enter_context(around_run(context))
        for name, data in inputs.saved_files.items():
            run.checkpoints.store.write(name, data)
        engine = open_engine(choice, secrets.token_bytes(32), config.worker_runtime_env, scaling.use_gpu)
        yield Setting(job, inputs, context, run, recorder), held.enter_context(contextlib.closing(engine))


@contextlib.contextmanager
def _noting_end(run: RunDirectory, recorder: Recorder) -> Iterator[None]:
    try:
        yield
        recorder.note("run_ended", status="finished")
    except BaseException as error:
        with contextlib.suppress(OSError):  # the disk may be the very thing that failed
            status = "failed" if isinstance(error, Exception) else "interrupted"
            recorder.note("run_ended", status=status, error=str(error))
            if status == "interrupted" and (kept := run.checkpoints.entries):
                recorder.notify(f"interrupted; RunConfig(name={run.name!r}) resumes from {kept[-1].name}")
        if isinstance(error, OSError) and came_from_run_directory(error, run.path):
            cause = error.strerror or error
            raise ControllerError(f"Cannot use the run directory {run.place}: {cause}.", error) from None
        raise


class _Supervisor:
    def __init__(self, setting: Setting, engine: Engine) -> None:
        self.got_sigterm = False
        self._setting = setting
        self._engine = engine
        self._recorder = setting.recorder
        self._limits = setting.config.failure_config
        self._is_elastic = setting.context.scaling_config.elasticity_enabled
        self._placer = Placer(engine, setting.context.scaling_config, setting.recorder.notify)
        self._tally = Tally()
        self._failed_at: float | None = None

    def train(self) -> None:
        workers, is_growing = 0, False
        for number in itertools.count():
            attempt = Attempt(self._setting, self._engine, self._placer, number)
            before, workers = workers, len(attempt.crew.host_of_rank)
            if before not in (0, workers):
                self._recorder.announce("resized", f"going on with {count(workers, 'worker')}", workers=workers)
            if not (fault := self._try(attempt)):
                return
            # An elastic run that was doing well must not end for having tried new hosts.
            cannot_grow = is_growing and not attempt.has_connected and bool(self._placer.newcomers)
            is_growing = fault.kind == "resize"
            self._tally = self._tally.after(
                "resize" if cannot_grow else fault.kind, attempt.bore_fruit, self._is_elastic
            )
            self._note(fault)
            if self.got_sigterm or not self._tally.is_within(self._limits):
                for host in attempt.crew.hosts:
                    if host.node.id == fault.node:
                        self._placer.drop(host.node)  # or closing would wait for it
                raise fault.error
            self._announce_restart(fault)
            attempt.clear_hosts(fault.node)
            if cannot_grow:
                self._recorder.notify(f"leaving {listing([node.name for node in self._placer.newcomers])} out for now")
                self._placer.shun_newcomers()
            time.sleep(self._tally.delay_s)

    def _try(self, attempt: Attempt) -> Fault | None:
        try:
            watch = attempt.start(self._tally.after("network", False, self._is_elastic).is_within(self._limits))
            if self._failed_at is not None:
                self._recorder.note("recovered", seconds=round(time.monotonic() - self._failed_at, 3))
                self._failed_at = None
            watch.until_finished(attempt.grow_if_possible)
            return None
        except Fault as fault:
            if fault.kind != "resize":
                self._failed_at = self._failed_at or time.monotonic()
            return fault
        finally:
            self.got_sigterm = attempt.watch is not None and attempt.watch.preemption.ends_driver
            attempt.close()

    def _note(self, fault: Fault) -> None:
        if fault.kind != "resize":
            summary, _, detail = str(fault).partition("\n")
            where = {"rank": fault.rank, "host": fault.host}
            self._recorder.note("failure", kind=fault.kind, **where, summary=summary, detail=detail.strip())
        if fault.error.worker_failures:
            call_hook(self._setting.context, "after_exception", worker_exceptions=fault.error.worker_failures)

    def _announce_restart(self, fault: Fault) -> None:
        tally, limit = self._tally, self._limits.max_failures
        when = f" in {tally.delay_s:g} s" if tally.delay_s else ""
        spent = f" (failures: {tally.failures}{f' of {limit} allowed' * (limit >= 0)})" * bool(tally.failures)
        self._recorder.notify(str(fault))
        self._recorder.notify(f"restarting{when}{spent}")


def _result(setting: Setting) -> Result:
    checkpoints, recorder = setting.run.checkpoints, setting.recorder
    keep, value = setting.config.checkpoint_config, _load_return_value(recorder)
    return result_of(checkpoints.store, checkpoints.entries, keep, recorder.last_metrics, return_value=value)


def _load_return_value(recorder: Recorder) -> Any:
    try:
        return recorder.return_value and pickle.loads(recorder.return_value)
    except Exception as error:
        recorder.notify(f"rank 0's return value cannot be loaded here, so Result.return_value is None: {error}")
        return None
