from pathlib import Path

import pytest

from tests.support import require

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def test_two_workers_train_one_model_and_report_the_files_of_both(fit, tmp_path):
    def train():
        import torch
        import transformers

        from trainwire.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer

        torch.manual_seed(0)
        shape = transformers.BertConfig(
            vocab_size=2, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
        )
        arguments = transformers.TrainingArguments(
            tmp_path / "output", max_steps=30, learning_rate=0.03, logging_steps=10, save_steps=30, disable_tqdm=True
        )
        rows = [{"input_ids": [number % 2], "label": number % 2} for number in range(64)]
        model = transformers.BertForSequenceClassification(shape)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[RayTrainReportCallback()])
        prepare_trainer(trainer).train()
        weights = [None, None]
        torch.distributed.all_gather_object(weights, model.classifier.weight.tolist())
        return weights

    result = fit(train)
    assert result.return_value[0] == result.return_value[1]
    assert (result.metrics["step"], result.metrics["epoch"]) == (30, 7.5)  # 64 rows, in two batches of 8 a step
    assert result.metrics["loss"] < 0.3
    files = {path.name for path in Path(result.checkpoint.path, "checkpoint").iterdir()}
    assert {"model.safetensors", "rng_state_0.pth", "rng_state_1.pth"} <= files


@pytest.fixture(scope="module")
def seen(cluster):
    from huggingface_hub import snapshot_download

    try:
        files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.txt"]
        folder = snapshot_download(MODEL, allow_patterns=files)
    except OSError as error:
        require(False, f"cannot download {MODEL}: {error}")
    return cluster.run("transformers_fit", folder)


@pytest.mark.slow
def test_two_hosts_fine_tune_one_model_on_ray_data(seen):
    first, second = seen["ranks"]
    assert {first["host"], second["host"]} == {"node1", "node2"}
    assert first["weights"] == second["weights"]
    assert first["sizes"] == second["sizes"] == [4]
    assert seen["checkpoints"][-1][0]["eval_unseen_accuracy"] == 1


@pytest.mark.slow
def test_a_checkpoint_holds_the_files_of_both_hosts(seen):
    for _, files in seen["checkpoints"]:
        assert {"model.safetensors", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"} <= set(files)


@pytest.mark.slow
def test_training_resumes_from_a_reported_checkpoint(seen):
    (first, _), (resumed, _) = seen["checkpoints"]
    assert (first["step"], resumed["step"]) == (8, 12)
    assert resumed["loss"] < first["loss"]
    assert [rank["logged"] for rank in seen["ranks"]] == [[4, 8, 12]] * 2
