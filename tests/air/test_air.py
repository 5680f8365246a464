import trainwire as train
from trainwire.air import FailureConfig, RunConfig, ScalingConfig, session
from trainwire.air.config import CheckpointConfig


def test_a_script_written_for_air_runs_and_resumes(tmp_path):
    def loop():
        rank = session.get_world_rank()
        if session.get_checkpoint() is None:
            folder = tmp_path / f"rank{rank}"
            folder.mkdir()
            (folder / "weights").write_text("1")
            session.report({"epoch": 0}, checkpoint=train.air.Checkpoint.from_directory(folder))
            train.get_all_reported_checkpoints()
            raise RuntimeError("once")
        ranks = [rank, session.get_local_rank(), session.get_node_rank()]
        sizes = [session.get_world_size(), session.get_local_world_size()]
        return [*ranks, *sizes, session.get_trial_name(), session.get_trial_dir(), session.get_metadata()]

    result = train.torch.TorchTrainer(
        loop,
        scaling_config=ScalingConfig(num_workers=2, trainer_resources={"CPU": 0}),
        run_config=RunConfig("air", tmp_path, None, FailureConfig(max_failures=1), CheckpointConfig(num_to_keep=1)),
        metadata={"a": 1},
    ).fit()
    assert result.return_value == [0, 0, 0, 2, 2, "air", str(tmp_path / "air"), {"a": 1}]
    assert result.metrics == {"epoch": 0}
