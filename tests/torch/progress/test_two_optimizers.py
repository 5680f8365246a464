import os
import signal

import torch
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

import trainwire
from tests.support import events_of
from trainwire import FailureConfig, RunConfig, ScalingConfig
from trainwire.torch import TorchTrainer


def adversarial(config):
    class Stream(IterableDataset):
        place = 0

        def __iter__(self):
            while self.place < 20:
                self.place += 1
                yield torch.randn(3) + self.place
            self.place = 0

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    def fault(place):
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if config["faults"][attempt : attempt + 1] == [(progress.step, place, rank)]:
            os.kill(os.getpid(), signal.SIGKILL)

    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)
    maker, judge = (trainwire.torch.prepare_model(torch.nn.Linear(3, width)) for width in (3, 1))
    making, judging = torch.optim.Adam(maker.parameters()), torch.optim.RMSprop(judge.parameters())
    rate = torch.optim.lr_scheduler.OneCycleLR(making, 0.01, total_steps=15)
    loader = StatefulDataLoader(Stream(), 4)
    objects = {"maker": maker.module, "judge": judge.module, "making": making, "judging": judging, "rate": rate}
    progress = trainwire.torch.Progress(**objects)
    for _ in progress.epochs(3):
        bar = tqdm(progress.batches(loader), disable=True)
        for real in bar:
            fake = maker(torch.randn(4, 3))
            judging.zero_grad()
            (judge(torch.cat([real, -fake.detach()])).square().mean()).backward()
            judging.step()
            fault("between the updates")
            making.zero_grad()
            (loss := -judge(fake).mean()).backward()
            making.step()
            rate.step()
        fault("after the epoch")
        torch.distributed.all_reduce(loss.detach())
    return [weight.tolist() for model in (maker, judge) for weight in model.parameters()]


def test_a_fault_between_two_optimizers_or_after_the_last_step_changes_no_weight(tmp_path):
    def fit(name, faults):
        return TorchTrainer(
            adversarial,
            train_loop_config={"faults": faults},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(name, tmp_path, failure_config=FailureConfig(len(faults))),
        ).fit()

    faults = [(2, "between the updates", 1), (7, "between the updates", 0), (15, "after the epoch", 0)]
    assert fit("broken", faults).return_value == fit("unbroken", []).return_value
    resumed = events_of(tmp_path / "broken", "resumed")[1:]
    assert [(one["step"], one["source"]) for one in resumed] == [(2, "memory"), (7, "memory"), (14, "memory")]
