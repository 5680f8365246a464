"""Joined hosts that share neither a secret nor a disk. Only /mnt is a host's own."""

from tests.lab import networks
from tests.lab.joined import SECRET
from tests.support import FLAGS, assert_all_print, write

SCRIPT = """
    import os, pathlib, sys, tempfile, trainwire
    rank, last = os.environ["RANK"], int(sys.argv[1])
    checkpoint = trainwire.get_checkpoint()
    first = int(pathlib.Path(checkpoint.path, "epoch").read_text()) + 1 if checkpoint else 0
    print("begins at epoch", first)
    for epoch in range(first, last + 1):
        folder = tempfile.mkdtemp()
        if rank == "0" or os.environ.get("ALL_SAVE"):
            pathlib.Path(folder, "epoch" if rank == "0" else "shard").write_text(str(epoch))
        trainwire.report({}, trainwire.Checkpoint(folder), checkpoint_dir_name="latest")
        print("has reported epoch", epoch)
    trainwire.get_all_reported_checkpoints()
    trainwire.collective.barrier()
    assert not os.environ.get("FAILS")
"""
FIX = "Set TRAINWIRE_SECRET on every host, or give all a storage path on a shared disk"


def command(tmp_path):
    script = write(tmp_path / "train.py", SCRIPT)
    return f"trainwire run {FLAGS} --name run --max-restarts 1 --storage-path /mnt/runs {script} 3"


def test_a_run_that_cannot_resume_keeps_its_checkpoint_and_goes_on_once_it_has_a_secret(lab, tmp_path):
    first, _ = networks.lan(lab)
    for has_trained in (True, False):  # it is refused at its restart, and then at a second launch
        results = lab.run_each(command(tmp_path), FAILS="1")
        for result in results:
            assert result.code == 1 and f"Cannot resume: the checkpoint cannot reach node2. {FIX}" in result.output
        assert results[0].output.count("[rank 0] begins at epoch") == has_trained
        assert first.path("/mnt/runs/run/latest/epoch").read_text() == "3"
    assert_all_print(lab.run_each(command(tmp_path), TRAINWIRE_SECRET=SECRET), "[rank 1] begins at epoch 4")


def test_a_checkpoint_that_cannot_be_kept_is_not_accepted(lab, tmp_path):
    networks.lan(lab)
    for result in lab.run_each(command(tmp_path), ALL_SAVE="1"):
        assert result.code == 1 and f"node2 has files for it, and does not see that folder. {FIX}" in result.output
        assert "[rank 1] has reported" not in result.output


WITH_PROGRESS = """
    import os, pathlib, signal, tempfile, torch, torch.distributed as dist, trainwire.torch
    dist.init_process_group("gloo")
    attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    progress = trainwire.torch.Progress(model=model, optimizer=optimizer, save_every=None)
    for step in progress.steps(20):
        if step in (4, 9):  # at the second, no rank survives
            dist.barrier()
        if step == 9 or (attempt, step, rank) == (0, 4, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        folder = tempfile.mkdtemp()
        pathlib.Path(folder, "step").write_text(str(step))
        trainwire.report({}, trainwire.Checkpoint(folder) if rank == 0 else None, checkpoint_dir_name="latest")
        trainwire.get_all_reported_checkpoints()
"""


def test_progress_goes_on_from_memory_but_does_not_start_afresh_over_a_checkpoint(lab, tmp_path):
    first, _ = networks.lan(lab)
    script = write(tmp_path / "train.py", WITH_PROGRESS)
    result, _ = lab.run_each(f"trainwire run {FLAGS} --name run --max-restarts 2 --storage-path /mnt/runs {script}")
    assert "resumed at step 4 from a surviving rank's memory" in result.output, result.output
    assert result.code == 1 and "Cannot resume: the checkpoint cannot reach node2" in result.output
    assert first.path("/mnt/runs/run/latest/step").read_text() == "8"
