import contextlib
import errno
import itertools
import math
import multiprocessing
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import ROOT, write
from trainwire import Checkpoint, CheckpointConfig, Result
from trainwire._run.storage import files
from trainwire._run.storage.checkpoint import ReportedCheckpointStatus
from trainwire._run.storage.checkpoints import CheckpointDetails, share_folder
from trainwire._run.storage.event_log import read_events
from trainwire._run.storage.index import Entry, to_keep
from trainwire._run.storage.metrics import to_plain
from trainwire._run.storage.run_directory import RunDirectory
from trainwire._run.storage.stores import LocalStore

REPORTS = itertools.count()


def opened(storage):
    return contextlib.closing(RunDirectory(storage, "run"))


def commit(run, text, name=None, keep=None):
    writer = files.FolderWriter(share_folder(run.staging, next(REPORTS), 0))
    for piece in (files.Piece(b"."), files.Piece(b"weights", data=text.encode())):
        writer.write(piece)
    shares, details = {0: (writer.folder, writer.manifest)}, CheckpointDetails({"text": text})
    entry, _ = run.checkpoints.commit(shares, name, details, CheckpointConfig(keep))
    run.log.append("checkpoint", name=entry.name, metrics=entry.metrics)
    return run.path / entry.name


def latest(run):
    return (run.checkpoints.latest_intact(lambda *_: None) / "weights").read_text()


def test_a_run_stored_in_format_1_opens():
    result = Result.from_path(ROOT / "tests" / "data" / "run-format-1")
    assert [(Path(best.path).name, metrics["epoch"]) for best, metrics in result.best_checkpoints] == [
        ("checkpoint_000000", 0),
        ("best", 1),
    ]
    assert math.isnan(result.best_checkpoints[0][1]["loss"])


def test_a_line_torn_by_a_crash_loses_nothing_else(tmp_path):
    with opened(tmp_path) as run:
        commit(run, "first")
    with (run.path / "events.jsonl").open("a") as log:
        log.write('{"event": "repo')
    assert Result.from_path(run.path).metrics == {"text": "first"}
    with opened(tmp_path) as run:
        commit(run, "second")
    assert [event["event"] for event in read_events(run.path / "events.jsonl")] == ["log", "checkpoint", "checkpoint"]


@pytest.mark.parametrize("name", [None, "latest"])
@pytest.mark.parametrize("crash_at", range(7))
def test_a_crash_at_any_step_of_a_commit_leaves_a_whole_checkpoint(tmp_path, name, crash_at):
    def die_midway():
        steps = itertools.count()

        def dying(real):
            return lambda *args, **kwargs: os._exit(0) if next(steps) == crash_at else real(*args, **kwargs)

        run = RunDirectory(tmp_path, "run")
        commit(run, "old", name, keep=1)
        Path.rename, Path.replace, shutil.rmtree = map(dying, (Path.rename, Path.replace, shutil.rmtree))
        commit(run, "new", name, keep=1)

    (child := multiprocessing.get_context("fork").Process(target=die_midway)).start()
    child.join()
    result = Result.from_path(tmp_path / "run")
    assert Path(result.checkpoint.path, "weights").read_text() == result.metrics["text"] == ("old", "new")[crash_at > 1]
    with opened(tmp_path) as run:
        assert latest(run) == result.metrics["text"]
    assert not list(run.path.glob(".staging*"))


def test_a_damaged_index_is_rebuilt_from_the_log_and_a_newer_one_is_refused(tmp_path, capsys):
    with opened(tmp_path) as run:
        commit(run, "first")
    index = LocalStore(run.path).read("checkpoints.json")
    (run.path / "checkpoints.json").write_bytes(index[:30])
    with opened(tmp_path) as run:
        assert latest(run) == "first"
    assert "checkpoints.json is damaged" in capsys.readouterr().out
    (run.path / "checkpoints.json").write_bytes(index.replace(b'"format":1', b'"format":3'))
    with pytest.raises(ValueError, match="has format 3"):
        RunDirectory(tmp_path, "run")


def test_a_newer_format_is_refused_and_left_untouched(tmp_path):
    log = write(tmp_path / "run" / "events.jsonl", '{"event": "log", "format": 2}\n')
    with pytest.raises(ValueError, match="has format 2"):
        RunDirectory(tmp_path, "run")
    assert log.read_text() == '{"event": "log", "format": 2}\n'


def test_two_live_runs_cannot_take_one_directory(tmp_path):
    with opened(tmp_path), pytest.raises(ValueError, match="another live run"):
        RunDirectory(tmp_path, "run")


def test_nor_can_they_on_a_file_system_without_locks(tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr("trainwire._run.storage.remote._RENEW_S", 0.7)
    with opened(tmp_path), pytest.raises(ValueError, match="another live run"):
        RunDirectory(tmp_path, "run")
    with opened(tmp_path) as run:
        assert commit(run, "first").is_dir()
    assert capsys.readouterr().out.count("waiting up to") == 1


def test_a_name_used_again_is_replaced(tmp_path):
    with opened(tmp_path) as run:
        commit(run, "old", "latest")
        assert (commit(run, "new", "latest") / "weights").read_text() == "new"
        assert [(entry.name, entry.metrics) for entry in run.checkpoints.entries] == [("latest", {"text": "new"})]


@pytest.mark.parametrize("size", [0, 5, files.CHUNK_BYTES, 2 * files.CHUNK_BYTES + 1])
def test_a_folder_survives_being_sent_in_pieces(tmp_path, size):
    (tmp_path / "a" / "empty").mkdir(parents=True)
    (tmp_path / "a" / "weights").write_bytes(data := np.random.default_rng(0).bytes(size))
    writer = files.FolderWriter(tmp_path / "b")
    for piece in files.read_pieces(tmp_path / "a"):
        writer.write(piece)
    assert writer.manifest == {"weights": (size, zlib.crc32(data))}
    assert (tmp_path / "b" / "weights").read_bytes() == data
    assert (tmp_path / "b" / "empty").is_dir()


def test_metadata_travels_with_a_checkpoint(tmp_path):
    checkpoint = Checkpoint.from_directory(write(tmp_path / "a" / "weights", "1").parent)
    checkpoint.set_metadata({"a": 1})
    checkpoint.update_metadata({"b": 2})
    assert Checkpoint(checkpoint.to_directory(tmp_path / "b")).get_metadata() == {"a": 1, "b": 2}


def test_metric_values_become_plain():
    metrics = {"loss": torch.tensor(0.5, requires_grad=True), "n": np.int64(3), "by": {1: (np.float32(2), ROOT)}}
    assert repr(to_plain(metrics)) == repr({"loss": 0.5, "n": 3, "by": {"1": [2.0, str(ROOT)]}})


def test_a_checkpoint_whose_validation_failed_is_kept_since_it_may_be_the_best():
    unscored = Entry("b", {}, status=ReportedCheckpointStatus.VALIDATION_FAILED)
    entries = [Entry("a", {"error": 0.5}), unscored, Entry("c", {"error": 0.9}), Entry("d", {"error": 0.7})]
    assert [entry.name for entry in to_keep(entries, CheckpointConfig(1, "error", "min"))] == ["a", "b", "d"]


def test_a_run_in_the_default_folder_is_private_and_one_elsewhere_follows_the_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "plain").mkdir()
    with opened(None) as default, opened(tmp_path / "team") as shared:
        assert default.path.stat().st_mode & 0o777 == 0o700
        assert shared.path.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_private_metadata_stays_private_when_it_is_changed(tmp_path):
    (file := write(tmp_path / ".metadata.json", "{}")).chmod(0o600)
    Checkpoint(tmp_path).update_metadata({"token": "secret"})
    assert file.stat().st_mode & 0o777 == 0o600
