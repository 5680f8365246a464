"""Trains with Lightning or Transformers and a ProgressCallback, under the faults of `progress.py`."""

import json
import sys

import torch
import torch.distributed as dist
from progress import Fashion, Killer, digest
from torch import nn
from torch.utils.data import DataLoader


def with_lightning(settings):
    import lightning

    from trainwire.lightning import ProgressCallback

    dist.init_process_group("gloo")
    killer = Killer(settings["faults"])

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(784, 32), nn.BatchNorm1d(32), nn.Dropout(0.2), nn.Linear(32, 10))

        def training_step(self, batch):
            killer.at("forward")
            return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            killer.at("updated")
            killer.steps += 1

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                killer.at("validation")
            self.log("error", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "error"}}

    lightning.seed_everything(0)
    model, data = Model(), Fashion(256, killer.at)
    quiet = {
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
        "logger": False,
    }
    trainer = lightning.Trainer(
        devices=dist.get_world_size(),
        accelerator="cpu",
        strategy="ddp",
        max_epochs=4,
        accumulate_grad_batches=2,
        callbacks=[ProgressCallback(save_every=5)],
        **quiet,
    )
    held_out = [(data.images[index] / 255, data.labels[index]) for index in range(64)]
    trainer.fit(model, DataLoader(data, 16, shuffle=True), DataLoader(held_out, 16))
    return [digest(model.state_dict()), trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]]


def with_transformers(settings):
    import transformers

    from trainwire.huggingface.transformers import ProgressCallback

    options = {"use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True, "save_strategy": "no", "report_to": []}
    arguments = transformers.TrainingArguments(
        settings["output"], num_train_epochs=3, per_device_train_batch_size=2, logging_steps=2, **options
    )
    killer = Killer(settings["faults"])

    class Faults(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            killer.at("forward")

        def on_optimizer_step(self, *_, **__):
            killer.at("updated")
            killer.steps += 1

        def on_log(self, *_, **__):
            killer.at("logged")

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(settings["model"], num_labels=2)
    words = [("awful", "boring", "terrible", "bad"), ("wonderful", "great", "superb", "lovely")]
    rows = [
        {**tokenizer(f"The {thing} was {word}.", padding="max_length", max_length=8), "labels": label}
        for thing in ("film", "book", "meal", "trip")
        for label in (0, 1)
        for word in words[label]
    ]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Faults()])
    trainer.add_callback(ProgressCallback(trainer, save_every=None))
    trainer.train()
    curve = [[entry["step"], entry["loss"]] for entry in trainer.state.log_history if "loss" in entry]
    return [digest(model.state_dict()), curve]


given = json.loads(sys.argv[1])
result = with_lightning(given) if given["library"] == "lightning" else with_transformers(given)
if dist.get_rank() == 0:
    print("RESULT", json.dumps(result), flush=True)
dist.destroy_process_group()
