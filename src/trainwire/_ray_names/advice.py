"""What to use in place of each name of Ray Train's that trainwire lacks."""

from __future__ import annotations

_INSTEAD = {
    "BackendConfig backend": "Use TorchConfig or TensorflowConfig, and do further set-up in the training function.",
    "BaseTrainer DataParallelTrainer data_parallel_trainer trainer": (
        "Use TorchTrainer, or trainwire.WorkerGroup for workers with no framework."
    ),
    "AccelerateTrainer HuggingFaceTrainer LightningConfigBuilder LightningTrainer TransformersTrainer": (
        "Use trainwire.train.torch.TorchTrainer, and make the library's own trainer in the training function."
    ),
    "LightningCheckpoint TransformersCheckpoint": (
        "Save the model into a folder, and use Checkpoint.from_directory(folder)."
    ),
    "DatasetCheckpointConfig": "Keep your place in the data in your own checkpoint.",
    "JaxConfig": "Leave it out: JaxTrainer connects the workers by itself.",
    "LoggingConfig": "Set up Python's logging in the training function.",
    "NCCLHangError health": "Set FailureConfig(hang_timeout_s=...), and catch TrainingFailedError.",
    "RayReportCallback": "Use trainwire.train.tensorflow.keras.ReportCheckpointCallback.",
    "SyncConfig": "Leave it out: checkpoints go to RunConfig(storage_path=...), which only the driver must reach.",
    "TFTrainer tf": "Use trainwire.train.tensorflow.TensorflowTrainer.",
    "accelerate": "Use torch.autocast and torch.amp.GradScaler.",
    "backward": "Call loss.backward().",
    "prepare_optimizer": "Use the optimizer as it is.",
    "session": "Use trainwire.train.report and trainwire.train.get_context, or trainwire.air.session.",
    "mlflow": "Use trainwire.callbacks.MLflowCallback, or call MLflow in the training function.",
    "wandb": "Use trainwire.callbacks.WandbCallback, or call wandb.init in the training function on rank 0.",
    "comet": "Call the tracker in the training function on rank 0, or from a UserCallback.",
    "xla": "TPUs are not supported.",
    "examples": "Copy what you need from Ray's example into your script.",
    "horovod": "That trainer is Ray's alone: keep importing it, and its configs, from ray.train.",
}
_BY_NAME = {name: advice for names, advice in _INSTEAD.items() for name in names.split()}
_RAYS_PACKAGES = ("trainwire.train.", "trainwire.air.", "trainwire.util.")


def advice_on(path: str) -> str:
    """Empty where `path` does not look like one of Ray's."""
    package, _, name = path.rpartition(".")
    if name in _BY_NAME:
        return _BY_NAME[name]
    if path.startswith(_RAYS_PACKAGES) and not name.startswith("__"):
        return (
            f"dir({package}) lists what there is. If you need Ray's ray{path.removeprefix('trainwire')}, import it "
            "from there; what reports to Ray Train works only under Ray's own trainer."
        )
    return ""
