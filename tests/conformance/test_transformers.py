from importlib.util import find_spec

import pytest

from tests.support import require

pytestmark = pytest.mark.slow
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def seen(cluster):
    require(find_spec("transformers"), "needs: pip install -c constraints.txt transformers")
    from huggingface_hub import snapshot_download

    try:
        files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.txt"]
        folder = snapshot_download(MODEL, allow_patterns=files)
    except OSError as error:
        require(False, f"cannot download {MODEL}: {error}")
    return cluster.run("transformers_fit", folder)


def test_two_hosts_fine_tune_one_model_on_ray_data(seen):
    first, second = seen["ranks"]
    assert {first["host"], second["host"]} == {"node1", "node2"}
    assert first["weights"] == second["weights"]
    assert first["sizes"] == second["sizes"] == [4]
    assert seen["checkpoints"][-1][0]["eval_unseen_accuracy"] == 1


def test_a_checkpoint_holds_the_files_of_both_hosts(seen):
    for _, files in seen["checkpoints"]:
        assert {"model.safetensors", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"} <= set(files)


def test_training_resumes_from_a_reported_checkpoint(seen):
    (first, _), (resumed, _) = seen["checkpoints"]
    assert (first["step"], resumed["step"]) == (8, 12)
    assert resumed["loss"] < first["loss"]
    assert [rank["logged"] for rank in seen["ranks"]] == [[4, 8, 12]] * 2
