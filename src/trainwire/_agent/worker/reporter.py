"""Sends a worker's metrics and checkpoints on their way."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainwire._agent.protocol.events import Reported
from trainwire._agent.worker.link import AgentPipe
from trainwire._agent.worker.preemption import PreemptionNotice
from trainwire._agent.worker.specs import Framework, WorkerSpec
from trainwire._agent.worker.uploader import Upload, Uploader, UploadFunction, default_name, upload_with
from trainwire._run.config import check_type
from trainwire._run.storage.checkpoint import local_folder
from trainwire._run.storage.metrics import to_plain
from trainwire._run.storage.run_directory import check_checkpoint_name

MAX_UPLOADS = 2


class _ChainedReport:
    """A link in the chain of this worker's reports."""

    __slots__ = ("following", "report", "upload")

    def __init__(self, report: Reported, upload: Upload | None) -> None:
        self.report = report
        self.upload = upload
        self.following: dict[None, _ChainedReport] = {}  # a dict, because `setdefault` fills it in one step


class Reporter:
    """A signal handler may interrupt any call here, report, and never return. So no call waits for another.

    A report gets its index by joining a chain. Its caller first sends any earlier one that may not have left yet.
    """

    def __init__(self, spec: WorkerSpec, framework: Framework, link: AgentPipe, preemption: PreemptionNotice) -> None:
        self.gave_checkpoint = False
        self.has_validations = False
        self.scratch: Path | None = None  # a folder that the agent removes
        self.uploader = Uploader(spec, link)
        self._spec = spec
        self._framework = framework
        self._link = link
        self._preemption = preemption
        self._sent = _ChainedReport(Reported(-1, 0.0, {}), None)  # it has left, and so have all before it
        self._background: dict[Upload, None] = {}

    def flush(self) -> int:
        """Sends what an interrupted call has yet to send. Returns how many reports there are."""
        last = self._sent
        while entry := last.following.get(None):
            self._send(last := entry)
        return last.report.index + 1

    def report(self, metrics: Mapping[str, Any], site: tuple[str, int], upload: Upload | None = None) -> None:
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            raise TypeError(f"report(metrics) must be a dict, not {type(metrics).__name__}.")
        if self._background:
            self._finish([earlier for earlier in list(self._background) if earlier.done.is_set])
        plain, collectives = to_plain(metrics), self._framework.count_collectives()
        name, task, automatic = (upload.name, upload.validation, upload.automatic_index) if upload else (None, "", None)
        last, own = self._sent, None
        while last is not own:
            index, was_seen = max(last.report.index + 1, automatic or 0), self._preemption.was_seen
            more = (site, was_seen, task, automatic is not None)
            report = Reported(index, time.time(), plain, bool(upload), name, collectives, *more)
            own = _ChainedReport(report, upload)
            self._send(last := last.following.setdefault(None, own))

    def report_checkpoint(
        self,
        metrics: Mapping[str, Any],
        site: tuple[str, int],
        upload: Upload,
        in_background: bool,
        upload_function: UploadFunction | None,
    ) -> None:
        check_type("report(checkpoint_dir_name)", upload.name, str)
        if upload.name is not None:
            check_checkpoint_name("report(checkpoint_dir_name={!r})", upload.name)
        self._link.check_process()
        self._preemption.put_off_sigterm()
        if not upload_function and (folder := local_folder(upload.checkpoint)):
            self._check_folder(folder.resolve(), upload.delete)
        self.await_uploads(leave=MAX_UPLOADS - 1 if in_background else 0)
        if upload_function:
            name = upload.name or default_name(self._spec, self.flush())
            upload.store_in_place = functools.partial(upload_with, upload_function, upload.checkpoint, name)
            if not in_background:  # in the caller's thread, since it may use the GPU or a collective
                stored = upload.store_in_place()
                upload.store_in_place = lambda: stored
        self.has_validations |= bool(upload.validation)
        self.gave_checkpoint |= upload.automatic_index is None
        try:
            self.report(metrics, site, upload)
            if in_background:
                self._background[upload] = None
            else:
                upload.wait()
        except BaseException:
            upload.is_abandoned = True
            raise

    def await_uploads(self, leave: int = 0) -> None:
        """Raises what an upload raised."""
        uploads = list(self._background)
        self._finish(uploads[: max(len(uploads) - leave, 0)])

    def _finish(self, uploads: list[Upload]) -> None:
        for upload in uploads:
            upload.done.wait()
            self._background.pop(upload, None)
            upload.wait()

    def _send(self, entry: _ChainedReport) -> None:
        self._link.send(entry.report)
        if entry.upload:
            self.uploader.submit(entry.upload, entry.report.index)
        self._sent = entry

    def _check_folder(self, folder: Path, delete: bool) -> None:
        staging = Path(self._spec.staging).resolve()
        if self._spec.staging and staging.is_relative_to(folder):
            raise ValueError(
                f"report(checkpoint): {folder} holds the run directory, so it would be copied into itself."
            )
        if delete and self._spec.staging and folder.is_relative_to(Path(self._spec.run_path).resolve()):
            raise ValueError(f"report(checkpoint): {folder} lies in the run directory, so it must not be deleted.")
