from tests.support import events_of, write

# A tmpfs needs no block for a folder, so this disk runs out of inodes.
SCRIPT = """
    import contextlib, itertools, os, shutil, tempfile
    from pathlib import Path
    import trainwire

    others = Path("/mnt/disk/others")
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        others.mkdir()
        # What the next attempt would free, another writer may take first.
        next(Path("/mnt/disk/run").glob(".staging-*/attempt0")).rmdir()
        with contextlib.suppress(OSError):
            for number in itertools.count():
                (others / str(number)).touch()
        raise RuntimeError("once")
    shutil.rmtree(others)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state").write_text("saved")
        trainwire.report({"step": 1}, trainwire.Checkpoint(folder), "latest")
"""


def test_a_job_restarts_on_a_full_disk_and_checkpoints_once_there_is_room(lab):
    host = lab.host("node1")
    host.sh("mkdir /mnt/disk; mount -t tmpfs -o size=8m,nr_inodes=64 tmpfs /mnt/disk")
    script = write(host.folder / "train.py", SCRIPT)
    result = host.run(f"trainwire run --workers 1 --max-restarts 1 --name run --storage-path /mnt/disk {script}")
    assert result.code == 0, result.output[-3000:]
    run = host.path("/mnt/disk/run")
    assert [event["summary"].endswith("once") for event in events_of(run, "failure")] == [True]
    assert (run / "latest" / "state").read_text() == "saved"
