import pytest


@pytest.mark.slow
def test_a_validation_runs_beside_the_driver_or_as_a_task_that_is_sent_the_files(cluster):
    seen = cluster.run("validation")
    assert (seen["process"], seen["task"]) == ({"score": 15, "on": "node1"}, {"score": 15, "on": "node2"})
    assert "this host does not share the run directory" in seen["in_place"]
