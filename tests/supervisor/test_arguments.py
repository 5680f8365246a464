import threading

import pytest

import trainwire
from trainwire import CheckpointConfig, FailureConfig, NetworkConfig, RunConfig, ScalingConfig
from trainwire.torch import TorchConfig, TorchTrainer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ScalingConfig(num_workers=0), r"num_workers=0\): it must be at least 1"),
        (lambda: ScalingConfig(num_workers="2"), "num_workers='2'"),
        (lambda: ScalingConfig(placement_strategy="spred"), "placement_strategy='spred'.*Did you mean 'SPREAD'"),
        (lambda: ScalingConfig(resources_per_worker={"GPU": 1}), "contradicts use_gpu=False"),
        (lambda: ScalingConfig(resources_per_worker={"cpu": 1}), "write 'CPU'"),
        (lambda: ScalingConfig(resources_per_worker={"CPU": -1}), "not negative"),
        (lambda: RunConfig(name="../elsewhere"), "name='../elsewhere'"),
        (lambda: RunConfig(engine="pbs"), "engine='pbs'"),
        (lambda: NetworkConfig(use="10.0.0.0/33"), "'10.0.0.0/33' is not an address or a subnet"),
        (lambda: TorchConfig(backend="glo"), "Did you mean 'gloo'"),
        (lambda: TorchTrainer(None), "train_loop_per_worker must be a function"),
        (lambda: TorchTrainer(lambda data, model: None), "it needs data, model"),
        (
            lambda: TorchTrainer(lambda: None, scaling_config={"num_workers": 2}),
            "scaling_config must be a ScalingConfig",
        ),
        (lambda: TorchTrainer(lambda: None, torch_config=TorchConfig("nccl")), "use_gpu=True"),
        (lambda: TorchTrainer(lambda: 0, run_config=RunConfig(storage_path="s4://a/b")).fit(), "storage_path.*s4://"),
        (lambda: ScalingConfig(num_workers=(3, 2)), r"N or \(least, most\)"),
        (lambda: ScalingConfig(num_workers=10**9), "at most 100,000"),
        (lambda: ScalingConfig(num_workers=3, workers_per_host=2), "does not divide"),
        (lambda: ScalingConfig(num_workers=2, label_selector=[{}]), "a list needs 2 entries"),
        (lambda: ScalingConfig(label_selector={"zone": "in(a"}), "label_selector.*write 'a'"),
        (lambda: ScalingConfig(use_tpu=True), "use_tpu.*not supported"),
        (lambda: FailureConfig(-2), "max_failures=-2"),
        (lambda: CheckpointConfig(0), "num_to_keep=0"),
        (lambda: RunConfig(callbacks=[print]), "not an instance of a UserCallback"),
        (lambda: TorchTrainer(lambda: 0, datasets={"train": [1]}), r"datasets\['train'\] must be a ray.data.Dataset"),
        (lambda: TorchTrainer(lambda: 0, validation_config=object()), "validation_config must be a ValidationConfig"),
        (
            lambda: TorchTrainer(lambda: 0, run_config=RunConfig(worker_runtime_env={"pip": []})).fit(),
            "only Ray.*'pip'",
        ),
    ],
)
def test_a_bad_argument_is_refused_by_name(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_what_cannot_be_pickled_is_named_before_anything_starts(fit, tmp_path):
    guard = threading.Lock()
    with pytest.raises(TypeError, match="'guard', which train_loop_per_worker uses, cannot be pickled"):
        fit(lambda: guard.acquire())
    with pytest.raises(TypeError, match=r"train_loop_config\['lock'\] cannot be pickled"):
        fit(lambda config: None, config={"rate": 1, "lock": guard})
    assert not list(tmp_path.iterdir())


def test_storage_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"storage_path.*cannot write the run.*Not a directory"):
        TorchTrainer(lambda: None, run_config=RunConfig(storage_path=tmp_path / "file")).fit()


def test_what_one_machine_cannot_give_is_refused(fit, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(ValueError, match=r"need 2 GPU; the cluster has 1 GPU\. num_workers=1 fits"):
        fit(lambda: None, use_gpu=True)
    with pytest.raises(ValueError, match="STRICT_SPREAD"):
        fit(lambda: None, placement_strategy="STRICT_SPREAD")
    assert not list(tmp_path.iterdir())


def test_worker_functions_say_so_outside_a_worker():
    with pytest.raises(RuntimeError, match=r"report\(\) works only inside a training function"):
        trainwire.report({})
