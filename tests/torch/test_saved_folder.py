from tests import loops
from trainwire import CheckpointConfig
from trainwire.torch._saved_folder import files_to_send, report_saved


def test_ranks_that_share_a_disk_send_each_file_once():
    first_host, second_host = {"model": 5, "rng0": 6, "rng1": 7}, {"rng2": 6}
    assert files_to_send([first_host, first_host, second_host]) == [["model", "rng0", "rng1"], [], ["rng2"]]


def test_a_file_that_an_earlier_run_left_on_another_host_is_not_sent():
    assert files_to_send([{"model": 50, "rng1": 1}, {"model": 2, "rng1": 51}]) == [["model"], ["rng1"]]


def test_a_folder_with_no_files_does_not_displace_a_real_checkpoint(plain_fit, tmp_path):
    def train():
        loops.save("real")
        report_saved({"step": 2}, tmp_path / "never written")

    result = plain_fit(train, workers=1, run={"checkpoint_config": CheckpointConfig(num_to_keep=1)})
    assert loops.read(result.checkpoint) == "real"
