"""Six steps with a `ProgressCallback` and no random numbers. Each returns the steps that it made, and its weights."""

import torch

ROWS = torch.arange(8.0).view(8, 1)


def line():
    torch.manual_seed(0)
    return torch.nn.Linear(1, 1)


def with_lightning(directory, folder):
    import lightning

    from trainwire.lightning import ProgressCallback

    made = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = line()

        def training_step(self, batch):
            made.append(self.global_step)
            return self.line(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}]

    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    callbacks, model = [ProgressCallback(directory=directory, save_every=3)], Model()
    trainer = lightning.Trainer(max_steps=6, accelerator="cpu", callbacks=callbacks, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(ROWS, 2))
    return made, model.line.weight.item()


def with_transformers(directory, folder):
    import transformers

    from trainwire.huggingface.transformers import ProgressCallback

    made = []

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.line = line()

        def forward(self, x):
            made.append(trainer.state.global_step)
            return {"loss": self.line(x).square().mean()}

    options = {"max_steps": 6, "per_device_train_batch_size": 2, "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments(folder / "out", learning_rate=0.1, **options)
    trainer = transformers.Trainer(Model(), arguments, train_dataset=[{"x": row} for row in ROWS])
    trainer.add_callback(ProgressCallback(trainer, directory=directory, save_every=3))
    trainer.train()
    return made, trainer.model.line.weight.item()


TRAIN = {"lightning": with_lightning, "transformers": with_transformers}
