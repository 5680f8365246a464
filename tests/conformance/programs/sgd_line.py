"""A RaySGD 1.4 script, with its imports changed, that fits y = 2x + 5."""

import json
import os
import socket
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from trainwire import WorkerGroupError
from trainwire.sgd import TorchTrainer
from trainwire.sgd.torch import TrainingOperator
from trainwire.sgd.utils import BATCH_SIZE


class Line(torch.nn.Linear):
    """A class of the script's own, which get_model must bring back."""


class Operator(TrainingOperator):
    def setup(self, config):
        x = torch.linspace(-1, 1, 120).unsqueeze(1)
        loader = DataLoader(TensorDataset(x, 2 * x + 5), batch_size=config[BATCH_SIZE])
        model = Line(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.5)
        self.model, self.optimizer, self.criterion, self.scheduler = self.register(
            models=model,
            optimizers=optimizer,
            criterion=torch.nn.MSELoss(),
            schedulers=torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.9),
        )
        self.register_data(train_loader=loader, validation_loader=loader)
        self.batches = 0

    def train_batch(self, batch, batch_info):
        if batch_info.get("doomed") == [socket.gethostname(), os.getpid()] and batch_info["batch_idx"] == 2:
            os._exit(9)
        self.batches += 1
        return super().train_batch(batch, batch_info)

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state_dict):
        self.batches = state_dict["batches"]


def line_of(model):
    return [weights.item() for weights in model.parameters()]


def processes():
    return trainer.apply_all_workers(lambda: [socket.gethostname(), os.getpid()])


trainer = TorchTrainer(
    training_operator_cls=Operator,
    num_workers=3,
    use_gpu=False,
    config={"lr": 0.1, BATCH_SIZE: 24},
    scheduler_step_freq="epoch",
    initialization_hook=lambda: os.environ.update(HAD_GROUP=str(torch.distributed.is_initialized())),
)
seen = {"processes": processes(), "hook": trainer.apply_all_workers(lambda: os.environ["HAD_GROUP"])}
seen["train"] = [trainer.train() for _ in range(2)]
trainer.save("saved.pt")
seen["saved"] = line_of(trainer.get_model())
seen["train"] += [trainer.train() for _ in range(4)]
seen["validate"] = trainer.validate(profile=True)
seen["fitted"] = trainer.apply_all_operators(lambda operator: line_of(operator.model))
seen["model"] = [isinstance(trainer.get_model(), Line), line_of(trainer.get_model())]
seen["steps"] = trainer.train(num_steps=7, reduce_results=False)

try:
    trainer.load_state_dict({**trainer.state_dict(), "models": []})
except WorkerGroupError as error:
    seen["refusal"] = str(error)
trainer.load("saved.pt")
state = trainer.state_dict()
seen["loaded"] = [sorted(state), state["epoch"], state["operator"], line_of(trainer.get_model())]
seen["later_processes"] = processes()
seen["after_a_death"] = trainer.train(info={"doomed": seen["processes"][-1]})
seen["new_processes"] = processes()
trainer.shutdown()
Path("result.json").write_text(json.dumps(seen))
