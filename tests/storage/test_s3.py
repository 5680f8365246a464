"""A real S3 server, on a lab host."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.lab import Lab, networks, unavailable
from tests.support import ROOT, eventually, json_in, require, write

WEED = shutil.which("weed") or shutil.which("weed", path=Path(sys.prefix, "seaweedfs", "bin"))
PRELUDE = f"""
import json, os, sys, time
sys.path.append("{ROOT}")
import pyarrow.fs, trainwire
from tests.loops import read, save, steps
from trainwire._supervisor.trainer import Trainer

URI = "s3://key:hush@runs/all?endpoint_override=10.77.0.2:8333&scheme=http&region=us-east-1&allow_bucket_creation=true"
fs, path = pyarrow.fs.FileSystem.from_uri(URI)

def fit(name, function):
    config = trainwire.RunConfig(name, URI, checkpoint_config=trainwire.CheckpointConfig(2))
    return Trainer(function, scaling_config=trainwire.ScalingConfig(num_workers=2), run_config=config).fit()
"""


@pytest.fixture(scope="module")
def hosts():
    require(WEED and not unavailable(), unavailable() or "needs seaweedfs")
    with Lab() as lab:
        client, server = networks.lan(lab)
        keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "hush"}
        small = ["-master.volumeSizeLimitMB=64", "-volume.max=50", "-master.raftHashicorp", "-master.telemetry=false"]
        server.start([WEED, "server", "-s3", "-dir=/mnt", f"-ip={server.address}", *small], **keys)
        client.env["AWS_EC2_METADATA_DISABLED"] = "true"
        wait = """
            for _ in range(120):
                try:
                    fs.create_dir(path)
                    break
                except OSError:
                    time.sleep(0.5)
        """
        assert start(client, wait).wait().code == 0
        yield client, server


def start(host, body, **env):
    script = write(host.folder / f"job{len(list(host.folder.iterdir()))}.py", body)
    script.write_text(PRELUDE + script.read_text())
    return host.start(["python", script], **env)


def test_a_run_resumes_from_s3_on_another_machine_past_a_damaged_checkpoint(hosts):
    body = """
        first = fit("a", lambda: list(steps(4)))
        with fs.open_output_stream(f"{first.checkpoint.path}/state") as file:
            file.write(b"7")
        os.environ["HOME"] = "/mnt/elsewhere"
        second = fit("a", lambda: [list(steps(5)), *(save(text, checkpoint_dir_name="n") for text in "xy")])
        handle = fit("h", lambda: save("z") or trainwire.get_checkpoint()).return_value
        opened = trainwire.Result.from_path(second.path, second.filesystem)
        print(json.dumps({
            "steps": second.return_value[0],
            "kept": [read(best) for best, _ in opened.best_checkpoints],
            "handle": read(handle),
            "rows": len(opened.metrics_dataframe),
            "folders": sum(not entry.is_file for entry in fs.get_file_info(pyarrow.fs.FileSelector(second.path))),
            "restorable": Trainer.restore(URI.replace("all?", "all/a?")).run_config.name,
        }))
    """
    output = start(hosts[0], body).wait().output
    assert "s3://runs/all/a/checkpoint_000003 is damaged" in output, output
    # The damaged one is left for the user to look at.
    assert json_in(output) == {
        "steps": [3, 4],
        "kept": ["4", "y"],
        "handle": "z",
        "rows": 8,
        "folders": 3,
        "restorable": "a",
    }
    assert "hush" not in output


@pytest.mark.slow
def test_a_second_live_run_is_refused_and_a_lost_server_spoils_nothing(hosts):
    client, server = hosts
    driver = start(client, 'fit("b", lambda: [(print("at", step), time.sleep(0.2)) for step in steps(10_000)])')
    eventually(lambda: "at 2" in driver.output)
    rival = start(client, 'fit("b", print)', HOME="/mnt/rival").wait()
    assert "another live run is using it" in rival.output

    server.firewall("tcp dport 8333 reject with tcp reset")
    output = driver.wait(200).output
    server.sh("nft flush ruleset")
    assert "ControllerError: Cannot store a checkpoint in s3://runs/all/b" in output
    assert Path(re.search(r"Its files are kept in (\S+)\.", output)[1], "state").exists()
    resumed = start(client, 'print(json.dumps({"at": fit("b", lambda: next(steps(10_000))).return_value}))').wait()
    assert json_in(resumed.output)["at"] >= 2
