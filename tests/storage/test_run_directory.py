import contextlib
import math
import shutil

import numpy as np
import pytest
import torch

from tests.support import ROOT, write
from trainwire import Checkpoint
from trainwire._storage import files
from trainwire._storage.event_log import read_events
from trainwire._storage.metrics import to_plain
from trainwire._storage.run_directory import RunDirectory, share_folder


def opened(storage):
    return contextlib.closing(RunDirectory(storage, "run"))


def commit(run, text, name=None):
    write(share_folder(run.staging, 0, 0) / "weights", text)
    return run.commit(0, [0], name, {"text": text})


def test_a_run_stored_in_format_1_opens(tmp_path):
    shutil.copytree(ROOT / "tests" / "data" / "run-format-1", tmp_path / "run")
    with opened(tmp_path) as run:
        assert [(path.name, metrics["epoch"]) for path, metrics in run.checkpoints] == [
            ("checkpoint_000000", 0),
            ("best", 1),
        ]
        assert math.isnan(run.checkpoints[0][1]["loss"])


def test_a_line_torn_by_a_crash_loses_nothing_else(tmp_path):
    with opened(tmp_path) as run:
        commit(run, "first")
    with (run.path / "events.jsonl").open("a") as log:
        log.write('{"event": "repo')
    with opened(tmp_path) as run:
        commit(run, "second")
    assert [event["event"] for event in read_events(run.path / "events.jsonl")] == ["log", "checkpoint", "checkpoint"]


def test_a_newer_format_is_refused_and_left_untouched(tmp_path):
    log = write(tmp_path / "run" / "events.jsonl", '{"event": "log", "format": 2}\n')
    with pytest.raises(ValueError, match="has format 2"):
        RunDirectory(tmp_path, "run")
    assert log.read_text() == '{"event": "log", "format": 2}\n'


def test_two_live_runs_cannot_take_one_directory(tmp_path):
    with opened(tmp_path), pytest.raises(ValueError, match="another live run"):
        RunDirectory(tmp_path, "run")


def test_a_name_used_again_is_replaced(tmp_path):
    with opened(tmp_path) as run:
        commit(run, "old", "latest")
        assert (commit(run, "new", "latest") / "weights").read_text() == "new"
        assert run.checkpoints == [(run.path / "latest", {"text": "new"})]


@pytest.mark.parametrize("size", [0, 5, files.CHUNK_BYTES, 2 * files.CHUNK_BYTES + 1])
def test_a_folder_survives_being_sent_in_pieces(tmp_path, size):
    (tmp_path / "a" / "empty").mkdir(parents=True)
    (tmp_path / "a" / "weights").write_bytes(data := np.random.default_rng(0).bytes(size))
    for piece in files.read_pieces(tmp_path / "a"):
        files.write_piece(tmp_path / "b", piece)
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
