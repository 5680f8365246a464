"""What a restart costs a loop that is written by hand, and what is said of that."""

import subprocess

from tests.support import events_of, write

LOOP = """
    import os, time, torch, trainwire.torch

    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(torch.ones(1)).sum().backward()
        optimizer.step()
"""


def run(folder, code, restarts=1):
    words = ["trainwire", "run", "--workers=1", "--name=run", f"--storage-path={folder}", f"--max-restarts={restarts}"]
    script = write(folder / "project" / "loop.py", LOOP + code)
    ended = subprocess.run([*words, script], cwd=script.parent, capture_output=True, text=True, timeout=200)
    return ended.stdout + ended.stderr


def test_a_loop_that_starts_again_is_said_to_and_its_goodput_shows_it(tmp_path):
    code = """
    for number in range(12):
        step()
        time.sleep(0.3 if attempt == 0 else 0.01)
        assert (attempt, number) != (0, 9)
    """
    assert "started again at step 0, so at least 10 steps will be made twice" in run(tmp_path, code)
    status = subprocess.check_output(["trainwire", "status", tmp_path / "run"], text=True)
    assert "but back at step 0 with 10 steps lost" in status
    assert events_of(tmp_path / "run", "resumed")[0]["seconds_lost"] > 2.7


def test_a_restart_that_fails_before_its_first_step_has_not_recovered(tmp_path):
    code = """
    for number in range(5 * attempt):
        print("loading", flush=True)
        time.sleep(0.8)
    if attempt == 0:
        step()
    raise ValueError
    """
    run(tmp_path, code)
    assert len(events_of(tmp_path / "run", "failure")) == 2
    assert not events_of(tmp_path / "run", "recovered")


def test_progress_carries_the_loops_plain_numbers_over(tmp_path):
    code = """
    def main():
        best, best_epoch, total, began = float("inf"), None, 0, time.time()
        progress = trainwire.torch.Progress(model=model, optimizer=optimizer, snapshot_every=1)
        for epoch in progress.epochs(4):
            for number in progress.steps(3):
                step()
                total += 1
                time.sleep(0.05)
                if (attempt, epoch, number) == (0, 2, 1):
                    os.kill(os.getpid(), 9)
            if (score := torch.tensor([3.0, 1.0, 2.0, 4.0])[epoch]) < best:
                best, best_epoch = score, epoch
        print("BEST", float(best), best_epoch, total)

    main()
    """
    assert "BEST 1.0 1 12" in run(tmp_path, code)
