import json
import re

import pytest

from tests.conformance.conftest import PROGRAMS
from tests.lab import networks
from tests.lab.ssh import start_sshd


@pytest.mark.parametrize("option", ["", pytest.param("--frameworks", marks=pytest.mark.slow)])
def test_workers_over_ssh_get_their_shares_from_a_pipeline_that_runs_again_in_each_pass(lab, option):
    first, _ = networks.lan(lab)
    hosts = start_sshd(lab)
    first.allow_ray()
    finished = first.run(f"python {PROGRAMS / 'data_off_ray.py'} {option}", TRAINWIRE_HOSTS=hosts)
    assert finished.code == 0, finished.output
    one, other = map(json.loads, re.findall("SEEN (.*)", finished.output))
    assert [sorted(ids + more) for ids, more in zip(one["ids"], other["ids"], strict=True)] == [list(range(20))] * 2
    for seen in (one, other):
        assert seen["noise"][0] != seen["noise"][1]
        assert seen["shapes"] == [[4, 3, 2], [4, 3, 2], [2, 3, 2]]
        assert (seen["whole"], seen["has_ray"]) == ([0, 1, 2], False)
        if option:
            assert seen["frameworks"] == ["torch.float16", "torch.int64", [4, 3, 2], "int64"]
