import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from trainwire.sgd import TorchTrainer, TrainingOperator


def test_an_operator_made_of_creators_learns_to_classify_on_the_local_engine(tmp_path):
    def data(config):
        with config["downloads"].open("a") as file:
            file.write(f"{torch.distributed.get_rank()}")
        x = torch.linspace(-1, 1, 40).unsqueeze(1)
        return [DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), batch_size=5)] * 2

    operator = TrainingOperator.from_creators(
        lambda config: torch.nn.Linear(1, 2),
        lambda model, config: torch.optim.SGD(model.parameters(), lr=2),
        data,
        torch.nn.CrossEntropyLoss,
        lambda optimizer, config: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
    )
    config = {"downloads": tmp_path / "downloads"}
    trainer = TorchTrainer(
        training_operator_cls=operator, num_workers=2, config=config, scheduler_step_freq="manual", use_tqdm=True
    )
    try:
        trainer.train(num_steps=80)
        assert trainer.validate()["val_accuracy"] >= 0.95
        saved = torch.load(trainer.save(tmp_path / "saved.pt"))
        assert saved["models"][0]["weight"].equal(trainer.get_model(to_cpu=True).weight)
        for loss in (1, 2):
            trainer.update_scheduler(loss)
        assert trainer.apply_all_operators(lambda op: op.optimizer.param_groups[0]["lr"]) == [pytest.approx(0.2)] * 2
    finally:
        trainer.shutdown()
    assert config["downloads"].read_text() == "01"
    with pytest.raises(RuntimeError, match="shut down"):
        trainer.train()
