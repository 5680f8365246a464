import lightgbm
import numpy as np
import pandas
import pyarrow
import pytest
import xgboost

from trainwire import RunConfig, ScalingConfig
from trainwire.lightgbm import LightGBMCheckpoint, LightGBMTrainer, get_network_params, normalize_pandas_for_lightgbm
from trainwire.lightgbm import RayTrainReportCallback as LightGBMCallback
from trainwire.xgboost import XGBoostCheckpoint

X = np.arange(80.0).reshape(40, 2)
Y = X[:, 0] > 40


def test_a_model_comes_back_from_its_checkpoint(tmp_path):
    rows = xgboost.DMatrix(X, Y)
    model = xgboost.train({"nthread": 1}, rows, 2)
    loaded = XGBoostCheckpoint.from_model(model, path=str(tmp_path)).get_model()
    assert loaded.save_raw() == model.save_raw()
    model = lightgbm.train({"num_threads": 1, "verbose": -1, "min_data": 2}, lightgbm.Dataset(X, Y), 2)
    assert LightGBMCheckpoint.from_model(model).get_model().dump_model() == model.dump_model()


def test_arrows_numbers_become_types_that_lightgbm_takes():
    table = pyarrow.table({"a": pyarrow.array([1, None], "uint8"), "b": [0.5, 1], "c": [True, False], "d": ["x", "y"]})
    frame = normalize_pandas_for_lightgbm(table.to_pandas(types_mapper=pandas.ArrowDtype))
    assert list(map(str, frame.dtypes)) == ["UInt8", "Float64", "boolean", "string[pyarrow]"]


def test_after_lightgbm_stops_early_the_checkpoint_is_the_model_that_it_returns(tmp_path):
    def train():
        params = {"verbose": -1, "min_data": 2, "num_threads": 1, "tree_learner": "data", **get_network_params()}
        rows = lightgbm.Dataset(X, Y)
        held_out = lightgbm.Dataset(X, 0.3 + 0.35 * Y, reference=rows)  # the model overshoots these after a few rounds
        callbacks = [LightGBMCallback(), lightgbm.early_stopping(3, verbose=False)]
        model = lightgbm.train(params, rows, 100, [held_out], ["held"], callbacks=callbacks)
        return model.best_iteration, model.best_score["held"]["l2"], model.predict(X).tolist()

    run = RunConfig(storage_path=tmp_path)
    result = LightGBMTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=run).fit()
    rounds, score, predictions = result.return_value
    stored = LightGBMCallback.get_model(result.checkpoint)
    assert 1 < stored.current_iteration() == rounds < 90
    assert stored.predict(X).tolist() == predictions
    assert result.metrics == {"held-l2": score}


@pytest.mark.slow
def test_lightgbm_workers_that_train_apart_are_warned_and_report_the_chosen_metrics(tmp_path, capfd):
    def train():
        rows = lightgbm.Dataset(X, Y)
        callback = LightGBMCallback({"loss": "own-l2"}, results_postprocessing_fn=lambda found: found | {"more": 1})
        lightgbm.train({"verbose": -1}, rows, 2, [rows], ["own"], callbacks=[callback])

    run = RunConfig(storage_path=tmp_path)
    result = LightGBMTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=run).fit()
    assert list(result.metrics) == ["loss", "more"]
    assert "".join(capfd.readouterr()).count("Each worker trains a model of its own") == 1
