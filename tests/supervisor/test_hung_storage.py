import os

from tests.support import ROOT, eventually, require, write

JOB = """
    import os, time, trainwire
    from trainwire._supervisor.trainer import Trainer

    def train():
        while not os.path.exists("hang"):
            trainwire.report({})
            print("training")
            time.sleep(0.05)
        time.sleep(600)

    limits = trainwire.FailureConfig(-1, hang_timeout_s=3)
    Trainer(train, run_config=trainwire.RunConfig("run", "/mnt/runs", failure_config=limits)).fit()
"""


def test_a_hung_mount_stops_neither_the_training_nor_the_hang_timeout(lab):
    require(os.access("/dev/fuse", os.R_OK | os.W_OK), "needs /dev/fuse")
    host = lab.host("node1")
    host.sh("mkdir /mnt/disk /mnt/runs")
    mount = ["python", ROOT / "tests/storage/bucket_mount.py", "gcsfuse-hierarchical", "/mnt/disk", "/mnt/runs"]
    mounter = host.start(mount)
    assert eventually(lambda: mounter.output).startswith("mounted")
    driver = host.start(["python", write(host.folder / "job.py", JOB)])
    eventually(lambda: "training" in driver.output)
    with mounter.paused():
        steps = driver.output.count("training")
        eventually(lambda: driver.output.count("training") > steps + 80)  # which takes longer than hang_timeout_s
        (host.folder / "hang").touch()
        eventually(lambda: "ControllerError" in driver.output)
    assert "The run directory has not answered for 3 s (hang_timeout_s)" in driver.output
    assert "No progress for 3 s (hang_timeout_s): rank 0 is in job.py" in driver.output
    assert not host.pids("fork_[s]erver")
