"""`--shard-within-host` and the advice to use it, on two hosts with two workers each."""

import json
import os
import re

import pytest
import torch

from tests.lab import networks
from tests.lab.joined import SECRET
from tests.support import FLAGS, JOBS
from trainwire._boot._trainwire_ddp.settings import from_environment

FLAG = "--shard-within-host"
slow = pytest.mark.slow


def train(lab, flags="", job="sharded.py", start="run", code=0, **settings):
    ours = f"--name job --storage-path . {flags}"
    launcher = f"run {ours}" if start == "run" else f"exec {ours} -- torchrun"
    line = f"trainwire {launcher} {FLAGS} --nproc-per-node 2 {JOBS / job} '{json.dumps(settings)}'"
    first, _ = lab.run_each(line, OMP_NUM_THREADS="1", TRAINWIRE_SECRET=SECRET)
    assert first.code == code, first.output
    return first.output


def result_in(output):
    return json.loads(re.search("RESULT (.*)", output)[1])


def assert_same_weights(one, other):
    torch.testing.assert_close(torch.tensor(one["weights"]), torch.tensor(other["weights"]))


def test_an_unchanged_script_gets_the_same_weights_and_its_checkpoints_load_both_ways(lab, tmp_path):
    networks.lan(lab)
    plain = result_in(train(lab, batches=2, save=str(tmp_path / "plain")))
    hybrid = result_in(train(lab, FLAG, batches=2, save=str(tmp_path / "hybrid")))
    assert (plain["mesh"], hybrid["mesh"]) == ([4], [2, 2])
    assert_same_weights(hybrid, plain)
    assert result_in(train(lab, steps=0, load=str(tmp_path / "hybrid")))["weights"] == hybrid["weights"]
    loaded = result_in(train(lab, FLAG, start="exec", steps=0, load=str(tmp_path / "plain")))
    assert (loaded["mesh"], loaded["weights"]) == ([2, 2], plain["weights"])


@slow
def test_progress_resumes_with_and_without_it_and_after_a_kill(lab):
    networks.lan(lab)
    whole, progress = result_in(train(lab, steps=9)), {"save_every": 3, "snapshot_every": 1}
    train(lab, steps=3, progress=progress)
    output = train(lab, f"{FLAG} --max-restarts 1", steps=6, progress=progress, killed_at=5)
    assert "resumed at step 3 from a checkpoint" in output and "from a snapshot in memory" in output, output
    last = result_in(output := train(lab, steps=9, progress=progress))
    assert "resumed at step 6 from a checkpoint" in output
    assert_same_weights(last, whole)


@slow
def test_transformers_own_sharding_gets_it_too(lab):
    networks.lan(lab)
    settings = {"library": "transformers", "strategy": "fsdp2", "steps": 6, "options": {"save_strategy": "no"}}
    plain, hybrid = (train(lab, f"--no-auto-resume {one}", "trainers.py", **settings) for one in ("", FLAG))
    assert "each of the 2 hosts has a copy" in hybrid and "Wrong" not in hybrid
    losses = [[float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", one)] for one in (plain, hybrid)]
    assert losses[0] and losses[1] == pytest.approx(losses[0], rel=1e-3)


@pytest.mark.parametrize(("times_memory", "words"), [(4, "GiB of weights = "), (0.5, "GiB of optimizer state = ")])
def test_a_model_that_cannot_fit_is_refused_with_the_arithmetic(lab, times_memory, words):
    networks.lan(lab)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    output = train(lab, FLAG, code=1, device="meta", width=2 * int((times_memory * memory / 48) ** 0.5))
    assert f"{FLAG} cannot fit this model" in output and words in output


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (FLAG, "is not applied, since the job has a mesh of its own"),
        pytest.param("--compress fp16", "--compress fp16 is not applied to a sharded model", marks=slow),
    ],
)
def test_an_option_that_does_not_apply_says_so_once(lab, options, words):
    networks.lan(lab)
    output = train(lab, options, own_mesh=True)
    assert result_in(output)["mesh"] == [4] and output.count(words) == 1


@pytest.mark.parametrize("other", [{"TRAINWIRE_COMPRESS": "fp16"}, {"TRAINWIRE_SYNC_EVERY": "4"}])
def test_the_options_of_ddp_refuse_it_and_say_why(other):
    with pytest.raises(ValueError, match="which FSDP does not call"):
        from_environment({"TRAINWIRE_SHARD_WITHIN_HOST": "1", **other})


def test_why_advises_it_on_a_full_link(lab):
    first, _ = networks.lan(lab, mbit=20)
    train(lab, width=128, steps=50)
    why = json.loads(first.sh("trainwire why job --json"))
    assert why["cause"] == "sharding", why["text"]
    assert f"Pass {FLAG}" in why["text"] and "init_device_mesh(device, (2, 2)" in why["text"]
