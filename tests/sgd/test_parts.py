"""What needs no workers. tests/conformance runs a whole script."""

import math
import pickle

import pytest

from trainwire._agent.protocol.events import Exited, Raised
from trainwire._supervisor.lifecycle.failures import Failure, to_fault
from trainwire.sgd import TorchTrainer, TrainingOperator
from trainwire.sgd.torch._runner import Passes
from trainwire.sgd.torch._trainer import _check_batch_size, _reduced, lost_a_worker
from trainwire.sgd.utils import BATCH_SIZE, AverageMeterCollection


def test_each_call_goes_on_where_the_last_one_stopped():
    passes = Passes("train_loader", lambda: (letter for letter in "abc"))
    taken = [("".join(passes.take(steps)), passes.begun) for steps in (None, 2, None, 3, None, 7, 0, None)]
    assert taken == [("abc", 1), ("ab", 2), ("c", 2), ("abc", 3), ("abc", 4), ("abcabca", 7), ("", 7), ("bc", 7)]


@pytest.mark.parametrize("steps", [None, 5])
def test_an_empty_loader_ends_the_call(steps):
    assert list(Passes("train_loader", list).take(steps)) == []


def test_a_missing_loader_is_named():
    with pytest.raises(RuntimeError, match="no validation_loader: pass one to register_data"):
        list(Passes("validation_loader", lambda: None).take(None))


def test_batches_are_weighted_by_their_samples():
    meters = AverageMeterCollection()
    meters.update({"loss": 1.0}, n=3)
    meters.update({"loss": 5.0}, n=1)
    assert meters.summary() == {"batch_count": 2, "num_samples": 4, "loss": 2.0, "last_loss": 5.0}


def test_samples_are_summed_over_workers_and_other_numbers_averaged():
    by_rank = [{"num_samples": 3, "a": 1, "b": math.nan, "c": "first"}, {"num_samples": 4, "a": 2, "b": 7, "c": "next"}]
    assert _reduced(by_rank) == {"num_samples": 7, "a": 1.5, "b": 7, "c": "first"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"training_operator_cls": dict}, "must be a subclass"),
        ({"use_fp16": True}, "use_fp16"),
        ({"use_local": True}, "use_local"),
        ({"scheduler_step_freq": "daily"}, "scheduler_step_freq"),
        ({"num_workers": 0}, "num_workers"),
        ({"num_workers": 3, "config": {BATCH_SIZE: 2}}, "BATCH_SIZE"),
        ({"backend": "mpi"}, "backend"),
        ({"backend": "nccl"}, "use_gpu"),
        ({"initialization_hook": 3}, "initialization_hook"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TorchTrainer(**{"training_operator_cls": TrainingOperator, "use_gpu": False, **arguments})


def test_a_batch_size_that_the_workers_cannot_share_evenly_is_not_changed_silently():
    with pytest.warns(UserWarning, match="does not divide among 3 workers, so a batch has 30"):
        _check_batch_size(32, 3)


def test_broken_connections_alone_count_as_a_lost_worker_and_an_error_in_the_operator_does_not():
    def raised(error, is_echo):
        return Raised(repr(error), "", pickle.dumps(error), is_echo)

    def is_lost(*events):
        return lost_a_worker(to_fault([Failure(rank, "a", one) for rank, one in enumerate(events)]))

    echo = raised(RuntimeError("Connection closed by peer [10.77.0.2]:41233"), True)
    assert is_lost(echo, echo)
    assert is_lost(echo, Exited(-9, False))
    assert not is_lost(echo, raised(ValueError("bad batch"), False))
