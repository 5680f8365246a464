import json
import os
import re
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
JOBS = ROOT / "tests" / "jobs"
FLAGS = "--nnodes $NNODES --node-rank $NODE_RANK --master-addr $HEAD_ADDR"
DOCTOR = f"trainwire doctor {FLAGS}"


def require(condition, reason):
    if not condition:
        import pytest  # scripts/lab runs without it

        (pytest.fail if os.environ.get("TRAINWIRE_TESTS_MUST_RUN") else pytest.skip)(reason)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"not true within {seconds} s"
        time.sleep(0.05)
    return result


def events_of(run_path, kind):
    records = [json.loads(line) for line in Path(run_path, "events.jsonl").read_text().splitlines()]
    return [record for record in records if record["event"] == kind]


def json_in(output):
    return json.JSONDecoder().raw_decode(output[re.search(r"^\{", output, re.MULTILINE).start() :])[0]


def apply_printed_fixes(lab, output):
    """Does what a user would: pastes each command on the hosts that it names."""
    fixes = re.findall(r"On ([^:]+):  sudo (.+)", output)
    assert fixes, output
    for where, command in fixes:
        for host in lab.hosts:
            if where == "every host" or host.name in re.findall(r"\w+", where):
                host.sh(command)


def assert_all_print(results, text):
    for result in results:
        assert result.code == 0, result.output
        assert text in result.output, result.output
