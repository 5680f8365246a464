import json
import os
import subprocess

import pytest
import torch

from tests.support import JOBS, events_of
from tests.torch.progress.jobs import result_in

pytestmark = pytest.mark.filterwarnings("ignore")


class Fault(Exception):
    pass


def test_lightning_goes_on_in_mid_epoch(tmp_path):
    import lightning

    from trainwire.lightning import ProgressCallback

    class Model(lightning.LightningModule):
        def __init__(self, stop_at):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout())
            self.stop_at, self.seen = stop_at, []

        def training_step(self, batch, index):
            if self.global_step == self.stop_at:
                raise Fault
            self.seen.append((self.global_step, index, batch.tolist()))
            return self.layers(batch).square().sum()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def fit(directory, stop_at=None):
        torch.manual_seed(0)
        model, data = Model(stop_at), torch.utils.data.DataLoader(torch.randn(10, 2), 2, shuffle=True)
        callbacks = [ProgressCallback(save_every=7, directory=directory)]
        quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
        lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=callbacks, **quiet).fit(model, data)
        return model.seen, model.layers[0].weight.tolist()

    seen, weights = fit(None)
    with pytest.raises(Fault):
        fit(tmp_path, stop_at=9)
    assert fit(tmp_path) == (seen[7:], weights)


def test_transformers_goes_on_in_mid_epoch_with_the_same_log(tmp_path):
    import transformers

    from trainwire.huggingface.transformers import ProgressCallback

    def fit(directory, stop_at=None):
        steps = []

        class Watch(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step == stop_at:
                    raise Fault
                steps.append(state.global_step)

        transformers.set_seed(0)
        shape = transformers.BertConfig(
            vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
        )
        options = {"logging_steps": 2, "per_device_train_batch_size": 4, "save_strategy": "no", "use_cpu": True}
        arguments = transformers.TrainingArguments(
            tmp_path / "output", learning_rate=0.01, disable_tqdm=True, **options
        )
        rows = [{"input_ids": [number], "label": number % 2} for number in range(20)]
        model = transformers.BertForSequenceClassification(shape)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Watch()])
        trainer.add_callback(ProgressCallback(trainer, save_every=1, directory=directory))
        trainer.train()
        curve = [(entry["step"], entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
        return steps[0], curve, model.classifier.weight.tolist()

    _, *unbroken = fit(None)
    for stop_at in (4, 7):  # one is due to be logged, and one is not
        with pytest.raises(Fault):
            fit(tmp_path / "saved", stop_at)
    assert fit(tmp_path / "saved") == (7, *unbroken)


def run(storage, **settings):
    command = ["trainwire", "run", "--workers=2", "--name=run", f"--storage-path={storage}", "--max-restarts=9"]
    command += [JOBS / "progress_frameworks.py", json.dumps(settings)]
    ended = subprocess.run(command, capture_output=True, text=True, env=os.environ, timeout=280)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return result_in(ended.stdout), [one["source"] for one in events_of(storage / "run", "resumed")[1:]]


@pytest.mark.slow
def test_lightning_survives_kills_with_the_same_weights(tmp_path):
    faults = [
        {"ranks": [0], "at": "forward", "after": 3},
        {"ranks": [1], "at": "validation"},
        {"ranks": [0], "at": "updated", "after": 5},
        {"ranks": [1], "at": "forward", "after": 4},
    ]
    unbroken, _ = run(tmp_path / "a", library="lightning", faults=[])
    assert run(tmp_path / "b", library="lightning", faults=faults) == (unbroken, ["memory"] * 4)


@pytest.mark.slow
def test_a_transformers_fine_tune_survives_three_kills_with_the_same_loss_curve(tmp_path):
    faults = [
        {"ranks": [0], "at": "forward", "after": 3},
        {"ranks": [1], "at": "updated", "after": 6},
        {"ranks": [0], "at": "logged", "after": 4},
    ]
    settings = {"library": "transformers", "model": "sentence-transformers/all-MiniLM-L6-v2", "output": str(tmp_path)}
    unbroken, _ = run(tmp_path / "a", faults=[], **settings)
    print(unbroken)
    assert run(tmp_path / "b", faults=faults, **settings) == (unbroken, ["memory"] * 3)
