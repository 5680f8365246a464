def test_hosts_split_one_dataset_in_each_epoch_and_read_another_whole(cluster):
    seen = cluster.run("ray_data")
    first, second = seen["ranks"]
    assert (first["host"], second["host"]) == ("node1", "node2")
    for own, other in zip(first["split"], second["split"], strict=True):
        assert (len(own), sorted(own + other)) == (10, list(range(20)))
    assert first["whole"] == second["whole"] == [[0, 1, 2]] * 2
    assert seen["connected"] == [True, False]
