"""Scripts that make one `Progress` after another, and scripts that are run again after they have ended."""

import os
import signal
import sys

import pytest
import torch

from trainwire import FailureConfig
from trainwire.torch import Progress
from trainwire.torch._progress import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore:.*single process")


class Fault(Exception):
    pass


def train(directory=None, rate=1, last_epoch=None, at_step=lambda step: None):
    """Four epochs of two steps, in each of which the weight grows by the rate. Returns it, and the steps made."""
    model = torch.nn.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False)
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=rate), []
    progress = Progress(model=model, optimizer=optimizer, directory=directory, snapshot_every=1)
    for epoch in progress.epochs(4):
        for _ in progress.steps(2):
            at_step(progress.step)
            steps.append(progress.step)
            (-model(torch.tensor(0))).backward()
            optimizer.step()
            optimizer.zero_grad()
        if epoch == last_epoch:
            break
    return model.weight.item(), steps


def test_each_progress_of_a_script_has_its_own_part_of_one_directory(tmp_path, monkeypatch):
    def fail(step):
        if step == 3:
            raise Fault

    monkeypatch.setattr(checkpoints, "_directories", [])
    assert [train(tmp_path, rate)[0] for rate in (1, 2)] == [8, 16]
    with pytest.raises(Fault):
        train(tmp_path / ".." / tmp_path.name, 3, at_step=fail)

    monkeypatch.setattr(checkpoints, "_directories", [])  # the script is started again
    assert [train(tmp_path, rate) for rate in (1, 2, 3)] == [(8, []), (16, []), (24, [3, 4, 5, 6, 7])]


def in_stages(config):
    def die_once(step):
        if (step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (5, "0"):
            os.kill(os.getpid(), signal.SIGKILL)

    if not (config["skips"] and config["file"].exists()):
        config["file"].write_text(repr(train(config["directory"])))
    weight, steps = train(config["directory"], 2, at_step=die_once)
    return config["file"].read_text(), weight, steps[0] > 0


@pytest.mark.parametrize(("skips", "folder"), [(False, "saved"), (True, None)], ids=["run again", "left out"])
def test_a_restart_gives_each_stage_its_own_state(skips, folder, fit, tmp_path):
    config = {"skips": skips, "file": tmp_path / "first", "directory": folder and tmp_path / folder}
    result = fit(in_stages, 1, config, run={"failure_config": FailureConfig(1)})
    assert result.return_value == (repr((8.0, list(range(8)) if skips else [7])), 16, True)


def test_the_same_command_stops_at_its_break_again_and_another_goes_on(tmp_path, monkeypatch):
    assert [train(tmp_path, last_epoch=1)[0] for _ in range(3)] == [4, 4, 4]
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--last-epoch=2"])
    assert train(tmp_path, last_epoch=2) == (6, [4, 5])


def test_a_finished_run_says_that_it_trains_nothing_and_refuses_another_rate(tmp_path, capsys):
    train(tmp_path)
    assert not capsys.readouterr().err
    assert train(tmp_path) == (8, [])
    assert "had ended at step 8, so this run has trained nothing" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"changed optimizer\[0\].lr from 1 to 5, and the loop has no step left"):
        train(tmp_path, rate=5)
