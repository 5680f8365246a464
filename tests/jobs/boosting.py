"""boosting.py LIBRARY...: tells odd digits from even, through a kill, and prints its score beside one process's.

TRAINWIRE_HOSTS and the like say where. With DATA=fashion it trains on Fashion-MNIST.
"""

import gzip
import json
import os
import signal
import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, log_loss

from trainwire import train

ROUNDS, KILLED_AFTER, EVERY = 12, 6, 4
DATA = os.environ.get("DATA", "digits")
COMMON = {"num_class": 10 if DATA == "fashion" else 2, "learning_rate": 0.3, "nthread": 1}
XGBOOST = {"objective": "multi:softprob", "max_depth": 4, **COMMON}
LIGHTGBM = {"objective": "multiclass", "num_leaves": 8, "verbose": -1, **COMMON}


def load():
    """The features and labels to train on, and those to test on."""
    if DATA == "fashion":

        def read(part, kind, header):
            with gzip.open(f"/usr/share/datasets/fashion-mnist/{part}-{kind}-ubyte.gz") as file:
                return np.frombuffer(file.read(), np.uint8, offset=header)

        def pooled(part):
            return read(part, "images-idx3", 16).reshape(-1, 7, 4, 7, 4).max(axis=(2, 4)).reshape(-1, 49)

        return [array for part in ("train", "t10k") for array in (pooled(part), read(part, "labels-idx1", 8))]
    x, y = load_digits(return_X_y=True)
    return x[:1400], y[:1400] % 2, x[1400:], y[1400:] % 2


def own_rows():
    x, y, _, _ = load()
    share = slice(train.get_context().get_world_rank(), None, train.get_context().get_world_size())
    return x[share], y[share]


def die_once(rounds):
    if (rounds, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (KILLED_AFTER, "1", "0"):
        os.kill(os.getpid(), signal.SIGKILL)


def peers():
    import psutil

    return sorted({connection.raddr.ip for connection in psutil.Process().net_connections() if connection.raddr})


def with_xgboost():
    import xgboost

    from trainwire.train.xgboost import RayTrainReportCallback, XGBoostTrainer

    class Killer(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            die_once(model.num_boosted_rounds())

    def loop():
        checkpoint, rows = train.get_checkpoint(), xgboost.DMatrix(*own_rows())
        model = checkpoint and RayTrainReportCallback.get_model(checkpoint)
        done = model.num_boosted_rounds() if model else 0
        callbacks = [RayTrainReportCallback(frequency=EVERY), Killer()]
        options = {"evals": [(rows, "train")], "verbose_eval": False, "xgb_model": model, "callbacks": callbacks}
        xgboost.train(XGBOOST, rows, ROUNDS - done, **options)
        return {"resumed_at": done, "peers": peers()}

    if (result := fit(XGBoostTrainer, loop)).checkpoint:  # on joined hosts, only the first has it
        x, y, test, _ = load()
        alone = xgboost.train(XGBOOST, xgboost.DMatrix(x, y), ROUNDS)
        models = RayTrainReportCallback.get_model(result.checkpoint), alone
        show(result, models[0].num_boosted_rounds(), [model.predict(xgboost.DMatrix(test)) for model in models])


def with_lightgbm():
    import lightgbm

    from trainwire.train.lightgbm import LightGBMTrainer, RayTrainReportCallback, get_network_params

    def loop():
        checkpoint, rows, seen = train.get_checkpoint(), lightgbm.Dataset(*own_rows()), []
        model = checkpoint and RayTrainReportCallback.get_model(checkpoint)
        done = model.current_iteration() if model else 0

        def killer(env):
            seen[:] = peers()
            die_once(env.iteration + 1)

        params = LIGHTGBM | {"tree_learner": "data", "pre_partition": True, **get_network_params()}
        callbacks = [RayTrainReportCallback(frequency=EVERY), killer]
        lightgbm.train(params, rows, ROUNDS - done, [rows], ["train"], init_model=model, callbacks=callbacks)
        return {"resumed_at": done, "peers": seen}

    if (result := fit(LightGBMTrainer, loop)).checkpoint:
        x, y, test, _ = load()
        alone = lightgbm.train(LIGHTGBM, lightgbm.Dataset(x, y), ROUNDS)
        models = RayTrainReportCallback.get_model(result.checkpoint), alone
        show(result, models[0].current_iteration(), [model.predict(test, num_threads=1) for model in models])


def fit(trainer, loop):
    return trainer(
        loop,
        scaling_config=train.ScalingConfig(num_workers=2, placement_strategy="SPREAD"),
        run_config=train.RunConfig(storage_path="/mnt/runs", failure_config=train.FailureConfig(1)),
    ).fit()


def show(result, rounds, predictions):
    labels = load()[3]
    scores = {
        "accuracy": [accuracy_score(labels, one.argmax(axis=1)) for one in predictions],
        "loss": [log_loss(labels, one) for one in predictions],
    }
    print(json.dumps({"rounds": rounds, "metrics": result.metrics, **result.return_value, **scores}))


for library in sys.argv[1:]:
    {"xgboost": with_xgboost, "lightgbm": with_lightgbm}[library]()
