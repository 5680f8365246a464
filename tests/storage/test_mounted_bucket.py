"""Runs on a real FUSE mount, on a lab host."""

import os

import pytest

from tests.support import ROOT, eventually, json_in, require, write

JOB = f"""
import json, os, sys, tempfile, pathlib
sys.path.append("{ROOT}")
sys.modules["pyarrow"] = None  # a mount must not need it
import trainwire
from tests.loops import read, save, steps
from trainwire._supervisor.trainer import Trainer

def fit(function):
    config = trainwire.RunConfig("a", "/mnt/bucket/runs", checkpoint_config=trainwire.CheckpointConfig(2))
    return Trainer(function, scaling_config=trainwire.ScalingConfig(num_workers=2), run_config=config).fit()

def save_large():
    print("training")
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "model").mkdir()
        pathlib.Path(folder, "model", f"shard{{trainwire.get_context().get_world_rank()}}").write_bytes(bytes(3 << 20))
        pathlib.Path(folder, "state").write_text("1")
        trainwire.report({{}}, trainwire.Checkpoint(folder))

first = fit(save_large)
size = os.path.getsize(first.checkpoint.path + "/model/shard1")
os.environ["HOME"] = "/mnt/elsewhere"
second = fit(lambda: [list(steps(4)), *(save(text, checkpoint_dir_name="n") for text in "xy")])
opened = trainwire.Result.from_path("/mnt/bucket/runs/a")
print(json.dumps({{
    "size": size,
    "path": second.path,
    "steps": second.return_value[0],
    "kept": [read(best) for best, _ in opened.best_checkpoints],
    "rows": len(opened.metrics_dataframe),
    "folders": sum(entry.is_dir() for entry in os.scandir(second.path)),
    "restorable": Trainer.restore(second.path).run_config.name,
}}))
"""


def train_on(kind, lab):
    """The job's output, and the mounter's."""
    require(os.access("/dev/fuse", os.R_OK | os.W_OK), "needs /dev/fuse")
    host = lab.host("node")
    host.sh("mkdir /mnt/objects /mnt/bucket")
    mounter = host.start(["python", ROOT / "tests/storage/bucket_mount.py", kind, "/mnt/objects", "/mnt/bucket"])
    assert eventually(lambda: mounter.output).startswith("mounted")
    return host.run(["python", write(host.folder / "job.py", JOB)]).output, mounter.output


@pytest.mark.parametrize(
    ("kind", "is_copied"),
    [("gcsfuse", True), ("mountpoint-allow-overwrite-and-delete", True), ("gcsfuse-hierarchical", False)],
)
def test_a_run_trains_resumes_and_opens_in_a_mounted_bucket(lab, kind, is_copied):
    output, uploads = train_on(kind, lab)
    assert "Traceback" not in output, output
    assert json_in(output) == {
        "size": 3 << 20,
        "path": "/mnt/bucket/runs/a",
        "steps": [2, 3],
        "kept": ["3", "y"],
        "rows": 5,
        "folders": 2,
        "restorable": "a",
    }
    assert ("cannot rename a folder, like a mounted bucket" in output) == is_copied
    assert uploads.count("uploaded shard1") == 1  # a mounter sends the whole file each time that it is closed


@pytest.mark.parametrize(("kind", "lacking"), [("mountpoint", "overwrite"), ("mountpoint-allow-overwrite", "delete")])
def test_a_mount_that_cannot_overwrite_or_delete_is_refused_before_training(lab, kind, lacking):
    output, _ = train_on(kind, lab)
    assert f"/mnt/bucket/runs/a: its file system cannot rename a folder or {lacking} a file" in output
    assert "s3://BUCKET/PATH or gs://BUCKET/PATH" in output
    assert "training\n" not in output
