from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SubsetRandomSampler

from trainwire.sgd import TorchTrainer, TrainingOperator
from trainwire.sgd.torch._runner import Passes


def test_an_operator_trains_and_validates_on_the_samples_that_its_samplers_name():
    class Split(TrainingOperator):
        def setup(self, config):
            self.register_data(
                train_loader=DataLoader(range(12), 2, sampler=SubsetRandomSampler(range(8))),
                validation_loader=DataLoader(range(12), batch_sampler=[[8, 9], [10, 11]]),
            )

        def train_epoch(self, iterator, info):
            return {"seen": [int(item) for batch in iterator for item in batch]}

        validate = train_epoch

    trainer = TorchTrainer(training_operator_cls=Split, num_workers=2)
    try:
        first, second, held_out = (
            [item for stats in call(reduce_results=False) for item in stats["seen"]]
            for call in (trainer.train, trainer.train, trainer.validate)
        )
    finally:
        trainer.shutdown()
    assert first != second
    assert (sorted(first), sorted(second), held_out) == (list(range(8)), list(range(8)), [8, 9, 10, 11])


def test_a_distributed_sampler_inside_a_batch_sampler_is_told_the_epoch():
    sampler = DistributedSampler(range(8), 2, 0)
    passes = Passes("train_loader", lambda: DataLoader(range(8), batch_sampler=BatchSampler(sampler, 2, False)))
    passes.restart(5)
    list(passes.take(None))
    assert sampler.epoch == 5
