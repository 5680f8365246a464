import shutil
from pathlib import Path

import pytest
import torch

from tests.torch.trainers.small import TRAIN

DATA = Path(__file__).parents[2] / "data"
pytestmark = pytest.mark.filterwarnings("ignore")


class Fault(Exception):
    pass


def test_lightning_goes_on_in_mid_epoch(tmp_path):
    import lightning

    from trainwire.lightning import ProgressCallback

    made = []

    class Model(lightning.LightningModule):
        def __init__(self, stop_at, rate):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout())
            self.stop_at, self.rate = stop_at, rate

        def training_step(self, batch, index):
            if self.global_step == self.stop_at:
                raise Fault
            made.append((self.global_step, index, batch.tolist()))
            self.log("step", float(self.global_step))
            return self.layers(batch).square().sum()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.rate)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def fit(directory, stop_at=None, epochs=3, rate=0.001, batch_size=2, patience=50):
        torch.manual_seed(0)
        made.clear()
        model, data = Model(stop_at, rate), torch.utils.data.DataLoader(torch.randn(10, 2), batch_size, shuffle=True)
        stopping = lightning.pytorch.callbacks.EarlyStopping("step", patience=patience)
        callbacks = [stopping, ProgressCallback(save_every=7, directory=directory)]
        quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
        lightning.Trainer(max_epochs=epochs, accelerator="cpu", callbacks=callbacks, **quiet).fit(model, data)
        assert stopping.patience == patience
        return list(made), model.layers[0].weight.tolist()

    seen, weights = fit(None)
    with pytest.raises(Fault):
        fit(tmp_path, stop_at=9)
    assert fit(tmp_path) == (seen[9:], weights)

    with pytest.raises(ValueError, match=r"optimizer\[0\].lr from 0.001 to 0.5"):
        fit(tmp_path, epochs=4, rate=0.5)
    with pytest.raises(ValueError, match="batch size, over all workers, from 2 to 5"):
        fit(tmp_path, epochs=4, batch_size=5)
    seen, weights = fit(None, epochs=4)
    assert fit(tmp_path, epochs=4, patience=60) == (seen[15:], weights)  # from the end of the shorter run


def test_transformers_goes_on_in_mid_epoch_with_the_same_log(tmp_path):
    import transformers

    from trainwire.huggingface.transformers import ProgressCallback

    def fit(directory, stop_at=None, save_every=1, **changed):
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
        options |= {"learning_rate": 0.01, "disable_tqdm": True} | changed
        arguments = transformers.TrainingArguments(tmp_path / "output", **options)
        rows = [{"input_ids": [number], "label": number % 2} for number in range(20)]
        model = transformers.BertForSequenceClassification(shape)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Watch()])
        trainer.add_callback(ProgressCallback(trainer, save_every=save_every, directory=directory))
        trainer.train()
        curve = [(entry["step"], entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
        return steps[0], curve, model.classifier.weight.tolist()

    _, *unbroken = fit(None)
    for stop_at in (4, 7):  # one is due to be logged, and one is not
        with pytest.raises(Fault):
            fit(tmp_path / "saved", stop_at)
    assert fit(tmp_path / "saved") == (7, *unbroken)

    with pytest.raises(ValueError, match=r"optimizer\[0\].lr from 0.01 to 0.5"):
        fit(tmp_path / "saved", learning_rate=0.5)
    with pytest.raises(ValueError, match="over all workers from 4 to 10"):
        fit(tmp_path / "saved", per_device_train_batch_size=10)

    short = {"save_every": "10min", "lr_scheduler_type": "constant"}
    with pytest.raises(Fault):
        fit(tmp_path / "short", 3, **short)
    assert fit(tmp_path / "short", max_steps=6, **short)[0] == 3
    first, curve, weights = fit(tmp_path / "short", logging_steps=7, **short)
    assert (first, [step for step, _ in curve], weights) == (6, [2, 4, 6, 7, 14], fit(None, **short)[2])


@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_a_checkpoint_of_format_1_goes_on_with_its_weights_and_counts(tmp_path, library):
    """The same job has written it at step 3."""
    shutil.copytree(DATA / "callback-format-1" / library, tmp_path / "saved")
    made, weights = TRAIN[library](tmp_path / "saved", tmp_path)
    assert made == [3, 4, 5]
    assert weights == TRAIN[library](None, tmp_path)[1]
