"""Devices that fail by themselves, on this host."""

import os
import subprocess

import pytest

from tests.support import JOBS, write

# Stands in for a faulty device.
FAULTY = """
    from trainwire._boot._trainwire_hooks import when_imported

    def spoil(torch):
        real = torch.Tensor.__matmul__
        torch.Tensor.__matmul__ = lambda left, right: {} if right.dim() == 2 else real(left, right)

    when_imported("torch", spoil)
"""


def run(tmp_path, *words, hook=""):
    write(tmp_path / "hooks/sitecustomize.py", hook)
    env = {**os.environ, "HOME": str(tmp_path), "PYTHONPATH": str(tmp_path / "hooks")}
    done = subprocess.run(["trainwire", *words], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("product", "words"),
    [
        ("real(left, right).index_fill(0, torch.tensor([7]), 1)", "a matrix product on cpu came out wrong"),
        ("__import__('os').abort()", "its process was killed: Aborted"),
    ],
    ids=["wrong", "crash"],
)
def test_a_job_does_not_start_on_a_faulty_device(tmp_path, product, words):
    code, output = run(tmp_path, "run", "--check", JOBS / "torch_sum.py", hook=FAULTY.format(product))
    assert code == 1 and "SUM" not in output
    assert words in output and "To try the job anyway, leave out --check." in output


def test_without_pytorch_the_doctor_says_that_nothing_was_checked(tmp_path):
    hidden = "import sys; sys.modules['torch'] = None"
    code, output = run(tmp_path, "doctor", "--engine=local", "--collectives", hook=hidden)
    assert code == 0 and "not checked: the check needs PyTorch" in output
