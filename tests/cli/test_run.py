import subprocess
import sys

from tests.support import JOBS, write


def run(tmp_path, *arguments):
    command = [sys.executable, "-m", "trainwire", "run", "--storage-path", tmp_path / "runs", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)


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
    result = run(tmp_path, "python", "train.py")
    assert (result.returncode, (tmp_path / "runs").exists()) == (2, False)
    assert "Leave out `python`" in result.stderr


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
