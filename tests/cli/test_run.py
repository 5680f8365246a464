import signal
import subprocess
import sys

import pytest

from tests.support import JOBS, write


def command(tmp_path, *arguments):
    return [sys.executable, "-m", "trainwire", "run", "--storage-path", tmp_path / "runs", *arguments]


def run(tmp_path, *arguments):
    return subprocess.run(command(tmp_path, *arguments), capture_output=True, text=True, cwd=tmp_path)


def test_a_torchrun_script_runs_unmodified(tmp_path):
    result = run(tmp_path, "--workers", "3", JOBS / "torch_sum.py", "--connect")
    assert sorted(result.stdout.splitlines()) == [f"[rank {rank}] SUM 6 of 3" for rank in range(3)], result.stderr


def test_a_tf_config_script_runs_unmodified(tmp_path):
    result = run(tmp_path, "--workers", "2", JOBS / "tensorflow_sum.py")
    assert (result.returncode, result.stdout.count("SUM 3 of 2")) == (0, 2), result.stderr


def test_a_module_gets_its_arguments_and_its_failure_is_the_exit_code(tmp_path):
    write(tmp_path / "kit" / "__main__.py", "import sys; print(__name__, sys.argv[1:]); sys.exit(3)")
    result = run(tmp_path, "-m", "kit", "--workers", "a b")
    assert (result.returncode, result.stdout) == (1, "[rank 0] __main__ ['--workers', 'a b']\n")
    assert "SystemExit: 3" in result.stderr


def test_a_script_that_is_not_there_is_refused(tmp_path):
    result = run(tmp_path, "train.py")
    assert (result.returncode, (tmp_path / "runs").exists()) == (2, False)
    assert "there is no script train.py" in result.stderr


def test_a_script_may_end_with_os_exit_or_leave_work_to_a_thread(tmp_path):
    script = """
        import os, threading
        if os.environ["RANK"] == "1":
            os._exit(0)
        threading.Timer(1.5, print, ["saved"]).start()
    """
    result = run(tmp_path, "--workers", "2", "--backend", "grpc", write(tmp_path / "a.py", script))
    assert (result.returncode, result.stdout) == (0, "[rank 0] saved\n")


def test_a_script_is_restarted_as_often_as_allowed(tmp_path):
    script = write(
        tmp_path / "a.py", "import os; assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'; print('well')"
    )
    results = [run(tmp_path, "--max-restarts", limit, "--backend", "grpc", script) for limit in "01"]
    assert [(result.returncode, "well" in result.stdout) for result in results] == [(1, False), (0, True)]


def test_a_thread_that_outlives_the_script_still_has_its_process_group(tmp_path):
    script = """
        import threading, torch.distributed as dist
        dist.init_process_group("gloo")
        threading.Timer(1, lambda: dist.barrier() or print("saved")).start()
    """
    result = run(tmp_path, "--workers", "2", write(tmp_path / "a.py", script))
    assert (result.returncode, result.stdout.count("saved")) == (0, 2), result.stderr


def test_a_crash_in_an_exit_handler_fails_the_script(tmp_path):
    result = run(
        tmp_path, "--backend", "grpc", write(tmp_path / "a.py", "import atexit, os; atexit.register(os._exit, 7)")
    )
    assert result.returncode == 1
    assert "exited with code 7" in result.stderr


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, -15), (signal.SIGINT, 130)])
def test_a_script_saves_in_its_own_way_when_the_driver_is_signalled(tmp_path, number, code):
    script = """
        import os, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        try:
            time.sleep(0.5)
            print("training")
            time.sleep(600)
        finally:
            if os.environ["RANK"] == "0":  # the other rank is gone long before
                time.sleep(1)
                print("saved")
    """
    words = command(tmp_path, "--workers", "2", "--backend", "grpc", write(tmp_path / "a.py", script))
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as driver:
        assert ["training" in driver.stdout.readline() for _ in range(2)] == [True, True]
        driver.send_signal(number)
        assert (driver.stdout.read(), driver.wait()) == ("[rank 0] saved\n", code)


def test_output_is_progress_for_a_script_that_gives_no_other_sign(tmp_path):
    script = "import time; [print(step) or time.sleep(0.05) for step in range(60)]; time.sleep(600)"
    result = run(tmp_path, "--hang-timeout", "2", "--backend", "grpc", write(tmp_path / "a.py", script))
    assert "[rank 0] 59" in result.stdout
    assert "No progress for 2 s (--hang-timeout)" in result.stderr


def test_takes_torchruns_flags_for_one_host(tmp_path):
    script = write(tmp_path / "a.py", "import os; print(os.environ['RANK'], 'of', os.environ['WORLD_SIZE'])")
    result = run(tmp_path, "--standalone", "--nproc_per_node=2", "--tee", "3", script)
    assert sorted(result.stdout.splitlines()) == ["[rank 0] 0 of 2", "[rank 1] 1 of 2"]
    assert "--tee has no effect" in result.stderr


def test_a_script_of_either_framework_gets_tensorflows_thread_count_too(tmp_path):
    script = write(tmp_path / "a.py", "import os; print(os.environ['TF_NUM_INTRAOP_THREADS'])")
    assert run(tmp_path, "--cpus", "1", script).stdout == "[rank 0] 1\n"


def test_an_ordinary_script_is_forked_from_a_process_that_has_imported_torch(tmp_path):
    script = """
        import argparse, os
        import numpy as np
        rank = int(os.environ["RANK"])
        import torch
        print("libtorch_cpu" in open(f"/proc/{os.getppid()}/maps").read())
    """
    assert run(tmp_path, write(tmp_path / "a.py", script)).stdout == "[rank 0] True\n"


def test_a_syntax_error_shows_the_scripts_line_and_none_of_ours(tmp_path):
    result = run(tmp_path, write(tmp_path / "a.py", "x = (1,\n"))
    assert (result.returncode, "x = (1," in result.stderr, "_agent" in result.stderr) == (1, True, False)


def test_a_jax_rank_may_finish_long_before_the_others(tmp_path, monkeypatch):
    script = """
        import os, time, jax
        jax.distributed.initialize(shutdown_timeout_seconds=1)
        time.sleep(3 if os.environ["RANK"] == "0" else 0)
        print("evaluated")
    """
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    result = run(tmp_path, "--workers", "2", write(tmp_path / "a.py", script))
    assert (result.returncode, result.stdout.count("evaluated")) == (0, 2), result.stderr
