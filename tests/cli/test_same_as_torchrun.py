"""`trainwire run train.py` means what `torchrun train.py` means."""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from tests.cli.awkward_scripts import CASES

LOG_STAMP = re.compile(rb"\d{4} [\d:.]+ \d+ ")  # the time and the process id in PyTorch's log


def launch(case, folder, command, **variables):
    """Returns the finished process, and the files that lie in the script's folder afterwards."""
    case.write_to(folder)
    process = subprocess.run(
        [*command, *case.words],
        cwd=folder,
        input=case.stdin,
        capture_output=True,
        env={**os.environ, **variables},
        timeout=120,
    )
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    shutil.rmtree(folder)
    return process, files


def under_torchrun(case, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--nproc-per-node={case.workers} --master-addr=127.0.0.1 --master-port={port} --redirects=3".split()
    command = [sys.executable, "-m", "torch.distributed.run", *options, f"--log-dir={tmp_path / 'logs'}"]
    process, files = launch(case, tmp_path / "work", command, GLOO_SOCKET_IFNAME="lo")

    def output(stream):
        texts = [next(tmp_path.glob(f"logs/*/*/{rank}/{stream}.log")).read_bytes() for rank in range(case.workers)]
        return [text.removesuffix(b"\n") + b"\n" if text else b"" for text in texts]  # we end the last line

    return process.returncode, output("stdout"), output("stderr"), files


def under_trainwire(case, tmp_path):
    options = [f"--workers={case.workers}", f"--storage-path={tmp_path / 'runs'}"]
    process, files = launch(case, tmp_path / "work", [sys.executable, "-m", "trainwire", "run", *options])
    print(process.stderr.decode(errors="replace"))

    def by_rank(output):
        return [b"".join(re.findall(rb"(?m)^\[rank %d\] (.*\n)" % rank, output)) for rank in range(case.workers)]

    return process.returncode, by_rank(process.stdout), by_rank(process.stderr), files


# Each is a further case of one that CI runs.
SLOW = {"variable from a module", "variable from dotenv", "variable from putenv", "fork loader", "forkserver loader"}


@pytest.mark.parametrize(
    "case", [pytest.param(case, id=name, marks=[pytest.mark.slow] * (name in SLOW)) for name, case in CASES.items()]
)
def test_output_exit_code_and_weights_are_the_same(case, tmp_path):
    code, stdout, stderr, files = under_torchrun(case, tmp_path)
    assert code == case.exit_code, stderr
    assert case.shows in stdout[0]
    assert ("weights0" in files) == case.trains

    our_code, our_stdout, our_stderr, our_files = under_trainwire(case, tmp_path)
    assert (our_code, our_stdout) == (code, stdout)
    assert our_files == files
    if code == 0:  # the traceback of a failure is in our own report instead
        assert [LOG_STAMP.sub(b"", text) for text in our_stderr] == [LOG_STAMP.sub(b"", text) for text in stderr]
