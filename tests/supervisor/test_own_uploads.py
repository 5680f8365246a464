"""Checkpoints that the training function stores itself."""

import os
import tempfile
from pathlib import Path

import pyarrow.fs
import pytest

import trainwire
from tests.loops import attempt, rank, read
from trainwire import Checkpoint, CheckpointConfig, CheckpointUploadMode, FailureConfig, RunConfig, ScalingConfig
from trainwire._supervisor.trainer import Trainer

NO_UPLOAD = CheckpointUploadMode.NO_UPLOAD


def upload(checkpoint, name):
    storage = trainwire.get_context().get_storage()
    target = f"{storage.experiment_fs_path}/{name}"
    storage.storage_filesystem.create_dir(target)
    pyarrow.fs.copy_files(checkpoint.path, target, destination_filesystem=storage.storage_filesystem)
    return Checkpoint(target, storage.storage_filesystem)


@pytest.mark.parametrize("is_remote", [False, True], ids=["folder", "bucket"])
def test_they_are_listed_resumed_from_and_deleted_like_any_other(tmp_path, monkeypatch, is_remote):
    def train():
        checkpoint, folders = trainwire.get_checkpoint(), []
        first = int(read(checkpoint, f"rank{rank()}")) + 1 if checkpoint else 0
        for step, mode in list(enumerate(["NO_UPLOAD", "SYNC", "NO_UPLOAD", "ASYNC"]))[first:]:
            folders.append(tempfile.mkdtemp(dir=tmp_path))
            Path(folders[-1], f"rank{rank()}").write_text(str(step))
            local, mode = Checkpoint(folders[-1]), CheckpointUploadMode(mode)
            if mode is NO_UPLOAD:
                trainwire.report({"step": step}, upload(local, f"own/{step}"), None, mode, True)
            else:
                trainwire.report({"step": step}, local, checkpoint_upload_mode=mode, checkpoint_upload_fn=upload)
            trainwire.get_all_reported_checkpoints()
            if (step, attempt()) == (1, 0):
                os._exit(1)
        return first, folders

    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    bucket = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem()) if is_remote else None
    run = RunConfig("run", "all" if is_remote else tmp_path / "all", bucket, FailureConfig(1), CheckpointConfig(2))
    result = Trainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=run, metadata={"by": "me"}).fit()

    first, folders = result.return_value
    assert (first, [os.path.exists(folder) for folder in folders]) == (2, [True, False])
    kept = [(read(one, "rank1"), metrics, one.get_metadata()) for one, metrics in result.best_checkpoints]
    assert kept == [("2", {"step": 2}, {"by": "me"}), ("3", {"step": 3}, {"by": "me"})]
    assert sorted(file.read_text() for file in tmp_path.glob("all/run/**/rank0")) == ["2", "3"]


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        ("elsewhere", "must be a folder in the run directory"),
        ("run/rank{}", "ranks have stored it in two folders, 'rank0' and 'rank1'"),
    ],
)
def test_a_folder_that_cannot_be_the_checkpoint_is_refused_and_left_alone(plain_fit, tmp_path, folder, cause):
    def train():
        (own := tmp_path / folder.format(rank())).mkdir(exist_ok=True)
        (own / "weights").touch()
        trainwire.report({}, Checkpoint(own), checkpoint_upload_mode=NO_UPLOAD)

    with pytest.raises(trainwire.TrainingFailedError, match=cause):
        plain_fit(train)
    assert (tmp_path / folder.format(0) / "weights").exists()
