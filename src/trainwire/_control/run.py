"""One run, from its checked arguments to its result."""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
from typing import Any

from trainwire._config import NetworkConfig, RunConfig, ScalingConfig
from trainwire._control.console import Console
from trainwire._control.crew import Crew
from trainwire._control.launch import Launch
from trainwire._control.recorder import Recorder
from trainwire._control.watch import Watch
from trainwire._engines.select import EngineChoice, open_engine, select_engine
from trainwire._errors import TrainingFailedError
from trainwire._net.explain.words import count
from trainwire._net.settings import forwarded_variables
from trainwire._storage.checkpoint import Checkpoint
from trainwire._storage.result import Result
from trainwire._storage.run_directory import RunDirectory
from trainwire._worker.process import Job


def run_job(job: Job, scaling: ScalingConfig, config: RunConfig) -> Result:
    engine = select_engine(config.engine, scaling)
    forwarded_variables(os.environ)  # refuses a malformed setting before anything starts
    with (
        contextlib.closing(RunDirectory(config.storage_path, config.name)) as run,
        contextlib.closing(Console()) as console,
    ):
        console.follow(run.log)
        recorder = Recorder(run, console, scaling.num_workers)
        try:
            run.log.append(
                "run_started", name=run.name, engine=engine.name, workers=scaling.num_workers, pid=os.getpid()
            )
            recorder.notify(f"{engine}, {count(scaling.num_workers, 'worker')}, run directory {run.path}")
            _train(job, scaling, config.network or NetworkConfig(), engine, run, recorder)
        except BaseException as error:
            _note_end(run, recorder, console, error)
            if isinstance(error, OSError):
                raise TrainingFailedError(f"Cannot write the run to {run.path}: {error}") from error
            if isinstance(error, TrainingFailedError):
                raise error.with_traceback(None) from None  # our frames would only bury the worker's
            raise
        run.log.append("run_ended", status="finished")
        return _result(run, recorder)


def _train(
    job: Job,
    scaling: ScalingConfig,
    network: NetworkConfig,
    choice: EngineChoice,
    run: RunDirectory,
    recorder: Recorder,
) -> None:
    with contextlib.closing(open_engine(choice, secrets.token_bytes(32), recorder.notify)) as engine:
        crew = Crew(engine, engine.place(scaling), recorder.notify)
        verdict = Launch(crew, run, job, recorder.notify).start(network)
        Watch(crew, recorder, scaling.num_workers, job.is_script).until_finished(verdict)


def _note_end(run: RunDirectory, recorder: Recorder, console: Console, error: BaseException) -> None:
    if recorder.ledger.pending:
        console.notify(f"not every rank reached the last checkpoint; what there is of it stays in {run.staging}")
    with contextlib.suppress(OSError):  # the disk may be the very thing that failed
        run.log.append(
            "run_ended", status="failed" if isinstance(error, Exception) else "interrupted", error=str(error)
        )


def _result(run: RunDirectory, recorder: Recorder) -> Result:
    checkpoints = [(Checkpoint(path), metrics) for path, metrics in run.checkpoints]
    checkpoint, metrics = checkpoints[-1] if checkpoints else (None, recorder.ledger.last_metrics)
    return Result(
        metrics=metrics,
        checkpoint=checkpoint,
        path=str(run.path),
        best_checkpoints=checkpoints,
        return_value=_load_return_value(recorder),
    )


def _load_return_value(recorder: Recorder) -> Any:
    try:
        return recorder.return_value and pickle.loads(recorder.return_value)
    except Exception as error:
        recorder.notify(f"rank 0's return value cannot be loaded here, so Result.return_value is None: {error}")
        return None
