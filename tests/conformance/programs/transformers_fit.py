"""Fine-tunes the model in the folder that the argument names, on Ray Data, across two hosts that share no disk."""

import json
import socket
import sys
from pathlib import Path

import ray.data

import trainwire
from trainwire.torch import TorchTrainer

MODEL = sys.argv[1]
WORDS = [("awful", "boring", "terrible", "bad"), ("wonderful", "great", "superb", "lovely")]


def reviews(*things):
    rows = [
        {"text": f"The {thing} was {words[index]}.", "label": label}
        for thing in things
        for index in range(4)
        for label, words in enumerate(WORDS)
    ]
    return ray.data.from_items(rows, override_num_blocks=2)


def loop():
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

    from trainwire.huggingface.transformers import RayTrainReportCallback, prepare_trainer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = set()

    def collate(batch):
        sizes.add(len(batch["text"]))
        tokens = tokenizer(list(batch["text"]), padding="max_length", max_length=8, return_tensors="pt")
        return {**tokens, "labels": torch.tensor(batch["label"])}

    def batches(name):
        return trainwire.get_dataset_shard(name).iter_torch_batches(batch_size=4, collate_fn=collate)

    def make(steps):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)
        model.base_model.embeddings.requires_grad_(False)
        arguments = TrainingArguments(
            "/mnt/output",
            max_steps=steps,
            learning_rate=2e-4,
            lr_scheduler_type="constant",
            eval_strategy="steps",
            logging_steps=4,
            save_steps=8,
            disable_tqdm=True,
        )
        trainer = Trainer(
            model,
            arguments,
            train_dataset=batches("train"),
            eval_dataset={"unseen": batches("unseen")},
            compute_metrics=lambda guess: {"accuracy": (guess.predictions.argmax(1) == guess.label_ids).mean()},
            callbacks=[RayTrainReportCallback()],
        )
        return prepare_trainer(trainer)

    Path("/mnt/output/checkpoint-500").mkdir(parents=True)  # an earlier run's
    make(8).train()
    resumed = make(12)
    with trainwire.get_checkpoint().as_directory() as folder:
        resumed.train(resume_from_checkpoint=f"{folder}/checkpoint")
    seen = {
        "host": socket.gethostname(),
        "sizes": sorted(sizes),
        "weights": resumed.model.classifier.weight.flatten().tolist(),
        "logged": [entry["step"] for entry in resumed.state.log_history if "loss" in entry],
    }
    ranks = [None] * 2
    torch.distributed.all_gather_object(ranks, seen)
    return ranks


ray.init()
result = TorchTrainer(
    loop,
    scaling_config=trainwire.ScalingConfig(
        num_workers=2, resources_per_worker={"CPU": 0.25}, placement_strategy="STRICT_SPREAD"
    ),
    run_config=trainwire.RunConfig(storage_path="runs"),
    datasets={"train": reviews("film", "book", "meal", "trip"), "unseen": reviews("concert", "hotel")},
).fit()
checkpoints = [
    [metrics, sorted(path.name for path in Path(saved.path, "checkpoint").iterdir())]
    for saved, metrics in result.best_checkpoints
]
Path("result.json").write_text(json.dumps({"ranks": result.return_value, "checkpoints": checkpoints}))
