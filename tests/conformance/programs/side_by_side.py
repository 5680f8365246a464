"""As many trainers as the argument says, from threads of one driver. None ends until all have begun to train."""

import json
import os
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trainwire
from trainwire.torch import TorchTrainer

COUNT = int(sys.argv[1])
BEGUN = Path(tempfile.mkdtemp(dir=os.environ["HOME"]))


def loop(config):
    import torch

    (BEGUN / str(config["number"])).touch()
    deadline = time.monotonic() + 90
    while len(list(BEGUN.iterdir())) < COUNT:
        assert time.monotonic() < deadline, "the other trainers did not start"
        time.sleep(0.1)
    ranks = [None] * 2
    torch.distributed.all_gather_object(ranks, [config["number"], socket.gethostname(), os.environ.get("FLAVOUR")])
    return sorted(ranks)


def fit(number):
    scaling = trainwire.ScalingConfig(
        num_workers=2, resources_per_worker={"CPU": 0.25}, placement_strategy="STRICT_SPREAD"
    )
    storage = trainwire.RunConfig(storage_path="runs")
    return TorchTrainer(loop, train_loop_config={"number": number}, scaling_config=scaling, run_config=storage).fit()


with ThreadPoolExecutor(COUNT) as threads:
    results = list(threads.map(fit, range(COUNT)))
outcome = {"values": [result.return_value for result in results], "runs": len({result.path for result in results})}
Path("result.json").write_text(json.dumps(outcome))
print("RESULT", json.dumps(outcome))
