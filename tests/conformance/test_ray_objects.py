import pytest
import ray.air.config
import ray.train

import trainwire
from tests.loops import read
from tests.support import write
from trainwire.torch import TorchTrainer


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("api", [ray.train, ray.air.config], ids=["today's", "AIR"])
def test_rays_own_objects_are_accepted(api, tmp_path):
    trainer = TorchTrainer(
        lambda: None,
        scaling_config=api.ScalingConfig(num_workers=3, placement_strategy="SPREAD"),
        run_config=api.RunConfig("run", str(tmp_path), None, api.FailureConfig(2), api.CheckpointConfig(4)),
        resume_from_checkpoint=ray.train.Checkpoint(str(write(tmp_path / "start" / "state", "7").parent)),
    )
    assert trainer.scaling_config == trainwire.ScalingConfig(num_workers=3, placement_strategy="SPREAD")
    assert trainer.run_config == trainwire.RunConfig(
        "run", str(tmp_path), None, trainwire.FailureConfig(2), trainwire.CheckpointConfig(4)
    )
    assert read(trainer.resume_from_checkpoint) == "7"


def test_a_field_of_rays_that_is_not_honoured_is_refused_by_name():
    with pytest.raises(ValueError, match=r"FailureConfig\(controller_failure_limit\) is not supported"):
        trainwire.RunConfig(failure_config=ray.train.FailureConfig(controller_failure_limit=1))
