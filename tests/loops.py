"""Pieces of training functions. Workers import this, so it stays light."""

import os
import tempfile
from pathlib import Path

import trainwire


def rank():
    return trainwire.get_context().get_world_rank()


def attempt():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def save(value, metrics=None, file="state", **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, file).write_text(str(value))
        trainwire.report(metrics or {}, trainwire.Checkpoint.from_directory(folder), **options)


def read(checkpoint, file="state"):
    with checkpoint.as_directory() as folder:
        return Path(folder, file).read_text()


def steps(count):
    """Those that are left, each checkpointed once the loop's body has run."""
    checkpoint = trainwire.get_checkpoint()
    first = int(read(checkpoint)) + 1 if checkpoint else 0
    for step in range(first, count):
        yield step
        save(step, {"step": step, "first": first, "workers": trainwire.get_context().get_world_size()})
        trainwire.collective.barrier()


def count_to_four(config):
    """The function of tests/data/interrupted-run-format-1, whose pickle names it."""
    for step in steps(4):
        if step == 2 and "FAIL" in os.environ:
            raise RuntimeError("the power went")
    return [type(value).__name__ for value in config["objects"]], [one.__name__ for one in config["names"]]
