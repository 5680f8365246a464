"""Ray Train's public names, members and arguments are ours too, except for those that the manual lists."""

import json
import re
import subprocess
import sys

from tests.conformance.conftest import PROGRAMS
from tests.support import ROOT

HEADINGS = {
    "absent": "Missing names and arguments",
    "default": "Arguments with another default",
    "position": "Arguments that need their keyword",
    "required": "Arguments that only trainwire needs",
}


def listed(kind):
    """The names in the first column of that heading's table. Each row must give a reason in the second."""
    page = (ROOT / "docs" / "ray-differences.md").read_text()
    section = page.partition(f"## {HEADINGS[kind]}\n")[2].partition("\n#")[0]
    rows = re.findall(r"^\| (`.+?`) \| \S.{10,} \|$", section, re.MULTILINE)
    return [name for row in rows for name in re.findall(r"`(.+?)`", row)]


def test_the_signatures_differ_only_as_the_manual_says():
    finished = subprocess.run([sys.executable, PROGRAMS / "signatures.py"], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    found = set(json.loads(finished.stdout.splitlines()[-1]))
    assert found == {f"{name}: {kind}" for kind in HEADINGS for name in listed(kind)}
