"""Replacing `ray` by `trainwire` is enough."""

import importlib
import re
import subprocess
import sys

import pytest

import trainwire
from tests.conformance.test_signatures import listed
from tests.support import write

WITHOUT_RAY = """
import sys
sys.modules["ray"] = None  # as if it were not installed
import trainwire
"""


def run(statement):
    names = {}
    exec(statement, names)
    return names


def python(program, **options):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("path", "home"),
    [
        ("train", ""),
        ("train.torch", ".torch"),
        ("train.torch.config", ".torch"),
        ("train.tensorflow", ".tensorflow"),
        ("train.collective", ".collective"),
        ("train.v2.jax", ".jax"),
        ("train.v2.api.config", ""),
        ("util.sgd", ".sgd"),
        ("util.sgd.torch", ".sgd.torch"),
        ("util.sgd.torch.training_operator", ".sgd.torch"),
        # Their libraries take long to import. Tests that train with them use these paths too.
        pytest.param("train.xgboost", ".xgboost", marks=pytest.mark.slow),
        pytest.param("train.lightgbm", ".lightgbm", marks=pytest.mark.slow),
        pytest.param("train.lightning", ".lightning", marks=pytest.mark.slow),
        pytest.param("train.huggingface.transformers", ".huggingface.transformers", marks=pytest.mark.slow),
        pytest.param("train.tensorflow.keras", ".tensorflow.keras", marks=pytest.mark.slow),
        pytest.param("air.integrations.keras", ".tensorflow.keras", marks=pytest.mark.slow),
    ],
)
def test_rays_path_leads_to_the_same_objects(path, home):
    found, own = run(f"from trainwire.{path} import *"), importlib.import_module(f"trainwire{home}")
    assert own.__all__
    assert [name for name in own.__all__ if found[name] is not getattr(own, name)] == []


def test_ray_core_and_rays_other_libraries_stay_rays_own():
    import ray.data.preprocessors

    found = run(
        "from trainwire import remote, data\n"
        "from trainwire.data.preprocessors import StandardScaler\n"
        "from trainwire.util import ActorPool\n"
        "from trainwire.util.queue import Queue\n"
        "import trainwire.exceptions"
    )
    assert (found["remote"], found["data"].range, found["ActorPool"]) == (
        ray.remote,
        ray.data.range,
        ray.util.ActorPool,
    )
    assert found["StandardScaler"] is ray.data.preprocessors.StandardScaler
    assert found["Queue"] is sys.modules["ray.util.queue"].Queue
    assert trainwire.exceptions.RayError is ray.exceptions.RayError


@pytest.mark.parametrize("name", [n for n in listed("absent") if re.fullmatch(r"(torch\.)?\w+", n)])
def test_each_name_of_ray_trains_that_is_lacking_has_advice_of_its_own(name):
    package, _, leaf = f"trainwire.train.{name}".rpartition(".")
    with pytest.raises(ImportError, match=rf"There is no {package}\.{leaf}\. (?!dir)[A-Z]") as imported:
        run(f"from {package} import {leaf}")
    with pytest.raises(AttributeError) as looked_up:
        run(f"import trainwire; {package}.{leaf}")
    assert str(imported.value).partition(". ")[2] in str(looked_up.value)


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("from trainwire.train.horovod import HorovodTrainer", "keep importing it"),
        ("from trainwire.air.integrations.mlflow import setup_mlflow", "trainwire.callbacks.MLflowCallback"),
        ("from trainwire.train.huggingface import TransformersTrainer", "TorchTrainer"),
        ("from trainwire.util.sgd import TFTrainer", "TensorflowTrainer"),
        ("import trainwire.train._internal.storage", r"ray\.train\._internal"),
        ("import trainwire.nonsense", "^No module named 'trainwire.nonsense'$"),
    ],
)
def test_a_module_that_is_lacking_says_what_to_use(statement, advice):
    with pytest.raises(ImportError, match=advice):
        run(statement)


def test_a_script_that_spells_out_every_path_trains_without_ray(tmp_path):
    script = """
        trainwire.init(num_cpus=2)

        def loop():
            trainwire.train.report({"ranks": trainwire.train.collective.broadcast_from_rank_zero(2)})

        import trainwire.train.torch
        trainer = trainwire.train.torch.TorchTrainer(loop, run_config=trainwire.train.RunConfig(storage_path="runs"))
        print(trainer.fit().metrics, trainwire.is_initialized(), hasattr(trainwire, "data"))
        trainwire.shutdown()
    """
    result = python(WITHOUT_RAY + write(tmp_path / "script", script).read_text(), cwd=tmp_path)
    assert result.stdout == "{'ranks': 2} False False\n", result.stderr
    assert "Ray is not installed, so init() does nothing" in result.stderr


@pytest.mark.parametrize(
    "statement", ["trainwire.init('auto')", "trainwire.data.range(3)", "from trainwire import tune", "trainwire.remote"]
)
def test_what_needs_ray_says_so(statement):
    assert "Ray is not installed. Install" in python(WITHOUT_RAY + statement).stderr.splitlines()[-1]


def test_ray_trains_paths_load_no_framework_and_no_ray():
    imports = "import sys, trainwire.train.torch, trainwire.train.tensorflow, trainwire.util.sgd; trainwire.shutdown()"
    assert python(f"{imports}; print({{'torch', 'tensorflow', 'ray'}} & set(sys.modules))").stdout == "set()\n"


def test_raysgds_example_fits_its_line():
    import torch
    from trainwire.util.sgd import TorchTrainer
    from trainwire.util.sgd.torch import TrainingOperator
    from trainwire.util.sgd.torch.examples import train_example as example

    points = example.LinearDataset(2, 5, size=4)
    assert [[x.tolist(), y.tolist()] for x, y in points] == [[[x], [2 * x + 5]] for x in (0, 2.5, 5, 7.5)]
    operator = TrainingOperator.from_creators(
        example.model_creator,
        example.optimizer_creator,
        example.data_creator,
        torch.nn.MSELoss,
        example.scheduler_creator,
    )
    trainer = TorchTrainer(
        training_operator_cls=operator, num_workers=2, config={"batch_size": 4}, scheduler_step_freq="epoch"
    )
    try:
        for _ in range(8):
            trainer.train()
        assert [weight.item() for weight in trainer.get_model().parameters()] == pytest.approx([2, 5], abs=0.2)
    finally:
        trainer.shutdown()
