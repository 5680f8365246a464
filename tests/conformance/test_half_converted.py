"""Ray Train's own functions inside our trainer, and ours outside it."""

import pytest

import trainwire


def prepare_model():
    import torch
    from ray.train.torch import prepare_model

    prepare_model(torch.nn.Linear(1, 1))


def report():
    import ray.train

    ray.train.report({"loss": 1})


def report_through_air():
    from ray.air import session

    session.report({"loss": 1})


def lightning_callback():
    from ray.train.lightning import RayTrainReportCallback

    RayTrainReportCallback()


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (prepare_model, r"prepare_model does not work .* from trainwire\.train\.torch, not from ray\.train\.torch"),
        (report_through_air, r"report does not work .* or trainwire\.air, not from"),
        pytest.param(report, r"report does not work .* from trainwire\.train ", marks=pytest.mark.slow),
        pytest.param(lightning_callback, r"Callback does not .* trainwire\.train\.lightning,", marks=pytest.mark.slow),
    ],
    ids=["prepare_model", "air", "report", "lightning"],
)
def test_a_call_into_ray_train_names_the_import_to_change(plain_fit, call, advice):
    with pytest.raises(trainwire.WorkerGroupError, match=advice):
        plain_fit(lambda: call(), workers=1)


def test_our_report_beside_ray_train_names_the_trainer_to_change():
    import ray.train  # noqa: F401

    with pytest.raises(RuntimeError, match=r"import the trainer from trainwire\.train"):
        trainwire.report({})
