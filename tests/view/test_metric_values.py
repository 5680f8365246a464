import math
from decimal import Decimal

from tests.view.runs import document
from trainwire import report
from trainwire._run.storage.event_log import read_events


def test_tensors_numpy_scalars_and_nan_survive_the_log(fit, capsys, tmp_path):
    def train():
        import numpy as np
        import torch

        report(
            {
                "loss": torch.tensor(0.25, requires_grad=True) * 2,
                "half": torch.tensor([1.5], dtype=torch.bfloat16),
                "numpy": [np.float32(0.5), np.int64(3), np.bool_(True), np.longdouble(2), np.arange(2)],
                "odd": {1: Decimal("0.5"), "file": "caf\udce9", "huge": 2**70},
                "diverged": [torch.tensor(math.nan), -np.inf],
            }
        )

    result = fit(train, workers=1)
    (logged,) = [event["metrics"] for event in read_events(tmp_path / "run" / "events.jsonl") if "metrics" in event]
    expected = {
        "loss": 0.5,
        "half": [1.5],
        "numpy": [0.5, 3, True, 2.0, [0, 1]],
        "odd": {"1": 0.5, "file": "caf\\udce9", "huge": str(2**70)},
        "diverged": [math.nan, -math.inf],
    }
    assert repr(logged) == repr(result.metrics) == repr(expected)
    assert "trainwire: finished in" in capsys.readouterr().err
    assert list(document(capsys, "show", result.path)["metric_ranges"]) == ["loss", "half", "odd/1"]
