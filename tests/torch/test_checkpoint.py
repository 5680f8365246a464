import pytest
import torch

from trainwire.torch import TorchCheckpoint


def test_weights_from_ddp_load_into_the_bare_model_with_their_preprocessor():
    model = torch.nn.Linear(2, 1)
    wrapped = torch.nn.ModuleDict({"module": model}).state_dict()
    checkpoint = TorchCheckpoint(TorchCheckpoint.from_state_dict(wrapped, preprocessor=lambda x: x + 1).path)
    assert torch.equal(checkpoint.get_model(torch.nn.Linear(2, 1)).weight, model.weight)
    assert (checkpoint.get_preprocessor()(1), list(wrapped)) == (2, ["module.weight", "module.bias"])
    with pytest.raises(ValueError, match="holds only weights"):
        checkpoint.get_model()


def test_a_whole_model_needs_no_definition():
    model = torch.nn.Linear(2, 1)
    checkpoint = TorchCheckpoint.from_model(model)
    assert torch.equal(checkpoint.get_model().weight, model.weight)
    assert checkpoint.get_preprocessor() is None
