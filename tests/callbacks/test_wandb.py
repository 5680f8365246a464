"""The real library, offline, on a host with no way out."""

from tests.support import json_in, write

PROGRAM = """
    import glob, json, os
    import trainwire
    from trainwire._supervisor.trainer import Trainer
    from trainwire.callbacks import WandbCallback

    def train():
        for step in range(2):
            trainwire.report({"val": {"loss": 1 / (step + 1)}, "step": step})
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise RuntimeError("once")

    callback = WandbCallback("shoes", step_metric="step", mode="offline", config={"seed": 3})
    run = trainwire.RunConfig("first", "runs", None, trainwire.FailureConfig(1), callbacks=[callback])
    Trainer(train, train_loop_config={"rate": 0.5, "api_key": "hunter2"}, run_config=run).fit()

    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    # The file, and each record in it, begins with 7 bytes. A record's give its size.
    file, records = open(*glob.glob("wandb/offline-run-*/*.wandb"), "rb"), []
    file.read(7)
    while header := file.read(7):
        records.append(Record.FromString(file.read(int.from_bytes(header[4:6], "little"))))
    (run,) = [record.run for record in records if record.HasField("run")]
    rows = [values(record.history.item) for record in records if record.HasField("history")]
    print(json.dumps({
        "names": [run.project, run.display_name],
        "config": [values(run.config.update)[name] for name in ("rate", "seed", "api_key")],
        "points": [[row["trainwire/step"], row["val/loss"]] for row in rows],
        "exit": [record.exit.exit_code for record in records if record.HasField("exit")],
        "is_current_run": wandb.run is not None,
    }))
"""


def test_a_run_is_recorded_with_the_steps_that_a_restart_repeats(lab):
    host = lab.host("alone")
    output = host.sh(f"WANDB_ERROR_REPORTING=false python {write(host.folder / 'main.py', PROGRAM)}")
    assert json_in(output) == {
        "names": ["shoes", "first"],
        "config": [0.5, 3, "(hidden)"],
        "points": [[0, 1.0], [1, 0.5]] * 2,
        "exit": [0],
        "is_current_run": False,
    }
