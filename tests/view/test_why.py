"""`trainwire why` on stored runs."""

import json

import pytest

from tests.support import ROOT
from trainwire._cli.main import main
from trainwire._run.storage.event_log import EventLog

SPLIT = {"compute": 0.3, "data": 0, "peers": 0, "network": 0.7, "checkpoint": 0}
STEPS = ("steps", {"split": SPLIT, "cause": "link", "text": "The link is full."})
STUCK = ("stuck", {"text": "Stuck for 30 s\x1b[2J", "cause": "never-arrived", "ranks": [1]})
FAILED = ("run_ended", {"status": "failed", "error": "Rank 1 raised ValueError\nTraceback"})
FINISHED = ("run_ended", {"status": "finished"})


@pytest.mark.parametrize(
    ("entries", "verdict", "words"),
    [
        ([STEPS, FINISHED], "slow", "The link is full."),
        ([STEPS, STUCK, FAILED], "stuck", "Stuck for 30 s"),
        (
            [STEPS, STUCK, ("unstuck", {}), FAILED],
            "slow",
            "The run failed: Rank 1 raised ValueError\n\nThe link is full.\n",
        ),
        ([FINISHED], None, "There is no verdict"),
    ],
)
def test_the_last_verdict_that_still_held_is_given(tmp_path, capsys, entries, verdict, words):
    log = EventLog(tmp_path / "events.jsonl")
    for kind, fields in [("run_started", {"name": "job", "workers": 2}), *entries]:
        log.append(kind, **fields)
    log.close()
    assert main(["why", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert words in text
    assert "\x1b" not in text
    assert main(["why", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == verdict


def test_a_run_of_the_first_release_has_no_verdict_and_another_file_is_refused_by_name(capsys):
    assert main(["why", str(ROOT / "tests/data/run-format-1")]) == 0
    assert "There is no verdict" in capsys.readouterr().out
    assert main(["why", str(ROOT / "tests/data/report-format-1.json")]) == 2
    assert "report-format-1.json" in capsys.readouterr().err
