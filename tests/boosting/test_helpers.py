import lightgbm
import numpy as np
import pandas
import pyarrow
import pytest
import xgboost

from trainwire import RunConfig, ScalingConfig
from trainwire.lightgbm import LightGBMCheckpoint, LightGBMTrainer, normalize_pandas_for_lightgbm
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
