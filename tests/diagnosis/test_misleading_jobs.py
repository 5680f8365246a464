"""Real jobs whose verdict must name the cause, and not its symptom."""

import json

import pytest

from tests.diagnosis.runs import run, trainwire
from tests.support import JOBS, events_of

JOB = JOBS / "misleading.py"
slow = pytest.mark.slow


def line(case):
    number = next(n for n, text in enumerate(JOB.read_text().splitlines(), 1) if text.endswith(f"# {case}"))
    return f"misleading.py:{number}"


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("loader_crashes", f"died of a segmentation fault at {line('loader_crashes')}"),
        pytest.param("loader_raises", f"raised KeyError: 'no such record' at {line('loader_raises')}", marks=slow),
        pytest.param("loader_is_killed", "was killed by SIGKILL", marks=slow),
    ],
)
def test_the_death_of_a_loaders_process_is_the_headline_and_why_begins_with_it(tmp_path, case, words):
    run(tmp_path, JOB, case, code=1)
    (failure,) = events_of(tmp_path / "run", "failure")
    assert failure["rank"] == 1 and words in failure["summary"]
    assert words in " ".join(trainwire(tmp_path, "why", "run", code=None).splitlines()[:2])


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("leaves_the_loop", [f"left the loop at the break at {line('leaves_the_loop')}", "must share that decision"]),
        ("evaluates_alone", ["only rank 0 calls the DDP wrapper", line("evaluates_alone"), "model.module"]),
        pytest.param("loader_hangs", [f"A process of that loader stands at {line('loader_hangs')}"], marks=slow),
    ],
)
def test_a_stuck_job_is_told_the_line_that_caused_it(tmp_path, case, words):
    run(tmp_path, f"--hang-timeout={14 if case == 'loader_hangs' else 4}", JOB, case, code=1)
    why = trainwire(tmp_path, "why", "run", code=None)
    assert [one for one in words if one not in why] == [], why


@slow  # on a busy machine, the right verdict is that other processes take the time
@pytest.mark.parametrize(
    ("case", "cause", "words"),
    [
        ("accumulation", "accumulation", ["averaged 6 times for each step", "no_sync()"]),
        ("garbage", "garbage", ["gc.freeze()"]),
        ("sleeps", "sleep", ["asleep", line("sleeps")]),
    ],
)
def test_a_slow_job_is_given_the_fix_that_changes_no_result(tmp_path, case, cause, words):
    run(tmp_path, JOB, case)
    why = json.loads(trainwire(tmp_path, "why", "run", "--json"))
    assert why["cause"] == cause and all(one in why["text"] for one in words), why["text"]
    assert "--compress" not in why["text"]
