from trainwire.torch._saved_folder import files_to_send


def test_ranks_that_share_a_disk_send_each_file_once():
    first_host, second_host = {"model": 5, "rng0": 6, "rng1": 7}, {"rng2": 6}
    assert files_to_send([first_host, first_host, second_host]) == [["model", "rng0", "rng1"], [], ["rng2"]]


def test_a_file_that_an_earlier_run_left_on_another_host_is_not_sent():
    assert files_to_send([{"model": 50, "rng1": 1}, {"model": 2, "rng1": 51}]) == [["model"], ["rng1"]]
