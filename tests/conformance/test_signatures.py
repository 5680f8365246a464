"""Ray Train's public names, members and arguments are ours too, except for those listed here and in the docs."""

import json
import re
import subprocess
import sys

from tests.conformance.conftest import PROGRAMS
from tests.support import ROOT

DIFFERENCES = {
    "absent": """
        BackendConfig DatasetCheckpointConfig LoggingConfig NCCLHangError SyncConfig TRAIN_DATASET_KEY
        ValidationConfig ValidationFn ValidationTaskConfig
        CheckpointConfig(checkpoint_at_end) CheckpointConfig(checkpoint_frequency)
        CheckpointUploadMode.default_delete_local_checkpoint_after_upload
        DataConfig(dataset_checkpoint_configs)
        FailureConfig(controller_failure_limit) FailureConfig(fail_fast) FailureConfig(relax_collectives_on_preemption)
        PreemptionError(drain_timed_out)
        ReportedCheckpointStatus.PENDING_VALIDATION ReportedCheckpointStatus.VALIDATED
        ReportedCheckpointStatus.VALIDATION_FAILED ReportedCheckpointStatus.VALIDATION_TIMEOUT
        Result(metrics_dataframe) Result.config
        RunConfig(health_config) RunConfig(log_to_file) RunConfig(logging_config) RunConfig(progress_reporter)
        RunConfig(stop) RunConfig(sync_config) RunConfig(verbose) RunConfig.storage_context
        ScalingConfig.as_placement_group_factory ScalingConfig.from_placement_group_factory
        ScalingConfig.num_tpus_per_worker
        TrainContext.get_trial_resources UserCallback.after_health_decision WorkerGroupError(error_message)
        tensorflow.TensorflowCheckpoint tensorflow.TensorflowConfig.backend_cls tensorflow.TensorflowConfig.framework
        tensorflow.TensorflowConfig.to_dict tensorflow.TensorflowConfig.train_func_context
        torch.TorchCheckpoint torch.TorchConfig.backend_cls torch.TorchConfig.framework
        torch.TorchConfig.to_dict torch.TorchConfig.train_func_context
        torch.accelerate torch.backward torch.prepare_optimizer
    """,
    "default": "Result(best_checkpoints) ScalingConfig(elastic_resize_monitor_interval_s)",
    # The first argument that cannot be given at Ray's position
    "position": """
        ControllerError(controller_failure) FailureConfig(max_preemption_failures) PreemptionError(preemption_info)
        Result(metrics) ScalingConfig(trainer_resources)
    """,
    # Needed by ours, and not named by Ray's
    "required": """
        ControllerError(message) PreemptionError(message) TrainingFailedError(message) WorkerGroupError(message)
        tensorflow.TensorflowTrainer.can_restore(path) tensorflow.TensorflowTrainer.restore(path)
        torch.TorchTrainer.can_restore(path) torch.TorchTrainer.restore(path)
    """,
}


def test_the_signatures_differ_only_as_listed():
    finished = subprocess.run([sys.executable, PROGRAMS / "signatures.py"], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    listed = {f"{name}: {kind}" for kind, names in DIFFERENCES.items() for name in names.split()}
    assert set(json.loads(finished.stdout.splitlines()[-1])) == listed


def test_the_docs_name_every_difference():
    documented = set(re.findall(r"\w+", (ROOT / "docs" / "ray-differences.md").read_text()))
    assert set(re.findall(r"\w+", " ".join(DIFFERENCES.values()))) - documented == set()
