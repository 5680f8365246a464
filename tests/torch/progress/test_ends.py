"""However training ends, a longer run goes on from there, and ends with the weights of an unbroken one."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from tqdm import tqdm

import trainwire
from tests.support import events_of, eventually, write
from trainwire import FailureConfig
from trainwire.torch import Progress

pytestmark = pytest.mark.filterwarnings("ignore:.*(single process|lr_scheduler.step)")


class Fault(Exception):
    pass


def build(wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}


def values_of(model):
    state = model.state_dict().values()
    return [(value.full_tensor() if hasattr(value, "full_tensor") else value).tolist() for value in state]


def train(how="", where="", wrap=lambda model: model, **options):
    """Three epochs of four steps. It ends `how` in step 6, or after that epoch. Returns its first step and weights."""
    objects, steps = build(wrap), []
    model, optimizer, scheduler = objects.values()
    progress = Progress(**objects, **options)

    def ends(place):
        if where != place or progress.step != (8 if place == "validation" else 6):
            return False
        if how == "raise":
            raise Fault
        if how == "Ctrl-C":
            signal.raise_signal(signal.SIGINT)
        return how == "break"

    with contextlib.suppress(Fault, KeyboardInterrupt):
        for _ in tqdm(progress.epochs(3), disable=True):
            for batch in progress.batches(torch.utils.data.DataLoader(torch.arange(24.0).view(8, 3), 2, shuffle=True)):
                steps.append(progress.step)
                if is_over := ends("top"):
                    break
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                ends("backward")
                optimizer.step()
                if is_over := ends("updated"):
                    break
                scheduler.step()
            if is_over:
                break
            scheduler.step()
            if ends("validation"):
                break
    return steps[0], values_of(model)


ENDS = [
    ("break", "top", 6),
    ("break", "updated", 6),  # which runs again for the scheduler's sake, with its update skipped
    ("break", "validation", 7),  # the same script, so it gets the chance to stop there again
    ("raise", "backward", 6),
    ("raise", "updated", 6),
    ("raise", "validation", 7),
    ("Ctrl-C", "backward", 7),
]


@pytest.mark.parametrize(("how", "where", "first"), ENDS)
def test_a_longer_run_goes_on_where_the_loop_was_left(how, where, first, tmp_path):
    assert train(how, where, directory=tmp_path) != train()
    assert train(directory=tmp_path) == (first, train()[1])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("loop", ["steps", "batches"])
def test_outermost_loops_of_a_short_run_are_kept(loop, tmp_path):
    def fit(passes, directory, stop_at=None):
        objects, steps = build(), []
        progress = Progress(**objects, directory=directory)
        for _ in range(passes):
            for _ in progress.steps(3) if loop == "steps" else progress.batches([1, 2, 3]):
                steps.append(progress.step)
                objects["model"](torch.randn(4, 3)).square().sum().backward()
                objects["optimizer"].step()
                objects["optimizer"].zero_grad()
                if progress.step == stop_at:
                    return None
            objects["scheduler"].step()
        return steps[0], values_of(objects["model"])

    unbroken = fit(9, None)[1]
    fit(4, tmp_path)
    assert fit(9, tmp_path) == (12, unbroken)
    fit(9, tmp_path / "left", stop_at=13)
    assert fit(9, tmp_path / "left") == (13, unbroken)


def test_half_an_update_is_never_saved(tmp_path):
    class Halting(torch.optim.SGD):
        def step(self):
            super().step()
            if progress.step == 3:
                raise Fault

    model = torch.nn.Linear(1, 1)
    optimizer = Halting(model.parameters())
    progress = Progress(model=model, optimizer=optimizer, save_every=2, directory=tmp_path / "optimizer")
    with pytest.raises(Fault):
        for _ in progress.steps(9):
            optimizer.step()
    progress = Progress(model=model, save_every=2, directory=tmp_path / "by-hand")
    with pytest.raises(Fault):
        for step in progress.steps(9):
            model.weight.data += 1
            if step == 3:
                raise Fault
            model.bias.data += 1
    Progress()  # which ends the one before
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["step-2", "step-2"]


def in_every_way(config):
    """Each `Progress` of a run has checkpoints of its own."""
    from torch.distributed.fsdp import fully_shard

    results = []
    for wrap in (torch.nn.parallel.DistributedDataParallel, fully_shard):
        for how, where, _ in ENDS:
            if how == "Ctrl-C" and dist.get_rank() and config["ends"]:
                where = "top"  # the ranks get it at different places
            results.append(train(how if config["ends"] else "", where, wrap))
        results.append(train(wrap=wrap, save_every=None))
    if config["ends"]:
        train()
        if dist.get_rank() == 0:
            raise Fault("after the loop")
        dist.barrier()
    return results, Progress(**build()).step


def test_ddp_and_fsdp2_keep_what_was_trained(fit):
    with pytest.raises(trainwire.WorkerGroupError, match="after the loop"):
        fit(in_every_way, config={"ends": True})
    results, last = fit(in_every_way, config={"ends": False}).return_value
    for *resumed, (_, unbroken) in (results[: len(ENDS) + 1], results[len(ENDS) + 1 :]):
        assert [weights for _, weights in resumed] == [unbroken] * len(ENDS)
        assert [first for first, _ in resumed[:-1]] == [first for *_, first in ENDS[:-1]]
        assert resumed[-1][0] in (7, 8)
    assert last == 12


def leaving_apart():
    train("" if dist.get_rank() else "break", "validation")
    train("break", "top" if dist.get_rank() else "updated")
    return train("break", "validation")


def test_ranks_that_leave_apart_write_nothing_and_hold_nobody_up(fit, tmp_path):
    fit(leaving_apart)
    assert [folder.name for folder in (tmp_path / "run").glob("progress*")] == ["progress2-b"]
    assert (tmp_path / "run" / "events.jsonl").read_text().count("left their loop at different steps") == 2


def failing_after_an_early_stop(config):
    first, weights = train("break", "validation")
    Progress()  # so that no state of the first is left in memory
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        config["file"].write_text(repr(weights))
        raise Fault
    return first, repr(weights)


def test_a_restart_does_not_train_past_a_break(fit, tmp_path):
    result = fit(failing_after_an_early_stop, 1, {"file": tmp_path / "w"}, run={"failure_config": FailureConfig(1)})
    assert result.return_value == (7, (tmp_path / "w").read_text())


SCRIPT = """
    import pathlib, sys, time, torch, torch.distributed as dist, trainwire.torch

    def train():
        model = torch.nn.Linear(1, 1)
        if dist.is_initialized():
            model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters())
        directory = None if dist.is_initialized() else "saved"
        progress = trainwire.torch.Progress(model=model, optimizer=optimizer, directory=directory)
        sys.held = progress.steps(100_000)
        for step in sys.held:
            model(torch.ones(1)).backward()
            optimizer.step()
            time.sleep(0.01)
            if step == 5:
                pathlib.Path("trained").touch()
                if sys.argv[2] == "break":
                    break

    if sys.argv[1] == "trainer":
        scaling, run = trainwire.ScalingConfig(num_workers=2), trainwire.RunConfig("run", "runs")
        arguments = list(sys.argv)
        function = lambda: (setattr(sys, "argv", arguments), train())
        trainwire.torch.TorchTrainer(function, scaling_config=scaling, run_config=run).fit()
    else:
        if sys.argv[1] == "script":
            dist.init_process_group("gloo")
        train()
"""


def start(folder, kind, how):
    run = ["trainwire", "run", "--workers=2", "--name=run", "--storage-path=runs"]
    command = [*(run if kind == "script" else [sys.executable]), write(folder / "job.py", SCRIPT), kind, how]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("kind", ["script", "trainer"])
def test_ctrl_c_writes_a_checkpoint(kind, tmp_path):
    with start(tmp_path, kind, "on") as process:
        try:
            eventually((tmp_path / "trained").exists)
        finally:
            process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    assert process.returncode != 0
    assert [one["metrics"]["step"] > 5 for one in events_of(tmp_path / "runs/run", "checkpoint")] == [True], output


@pytest.mark.parametrize(("kind", "folder"), [("script", "runs/run/progress-b"), ("plain", "saved/step-6")])
def test_a_loop_that_the_script_still_holds_is_saved_as_it_ends(kind, folder, tmp_path):
    with start(tmp_path, kind, "break") as process:
        output = process.communicate(timeout=100)[0]
    assert process.returncode == 0 and (tmp_path / folder / "progress-rank0.state").exists(), output
