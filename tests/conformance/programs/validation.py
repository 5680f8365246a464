"""Validations on a Ray cluster whose second host does not see the run directory, with Ray's own config objects."""

import json
import socket
import tempfile
from pathlib import Path

import ray
from ray.train import ValidationConfig, ValidationTaskConfig

from trainwire import train
from trainwire._supervisor.trainer import Trainer


def loop():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "weight").write_text("7")
        train.report({}, train.Checkpoint(folder), validation=ValidationTaskConfig({"factor": 2}))


def validate(checkpoint, factor, bonus):
    with checkpoint.as_directory() as folder:
        return {"score": int(Path(folder, "weight").read_text()) * factor + ray.get(bonus), "on": socket.gethostname()}


def store_in_place():
    folder = Path(train.get_context().get_storage().experiment_fs_path, "own")
    folder.mkdir(parents=True, exist_ok=True)
    train.report({}, train.Checkpoint(folder), checkpoint_upload_mode=train.CheckpointUploadMode.NO_UPLOAD)


def fit(function, **arguments):
    """Its worker takes the second host's only seat."""
    scaling = train.ScalingConfig(resources_per_worker={"seat": 1, "node:10.77.0.2": 0.01})
    return Trainer(function, scaling_config=scaling, run_config=train.RunConfig(storage_path="runs"), **arguments).fit()


ray.init()
defaults, seen = ValidationTaskConfig({"bonus": ray.put(1)}), {}
for name, options in {"process": None, "task": {"resources": {"seat": 1, "node:10.77.0.2": 0.01}}}.items():
    seen[name] = fit(loop, validation_config=ValidationConfig(validate, defaults, options)).metrics
try:
    fit(store_in_place)
except train.WorkerGroupError as error:
    seen["in_place"] = str(error)
Path("result.json").write_text(json.dumps(seen))
