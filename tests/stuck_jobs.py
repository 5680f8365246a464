"""What the verdict must be on each case of `jobs/stuck.py`, as that file's comments say."""

import re
from typing import NamedTuple

from tests.support import JOBS

SCRIPT = JOBS / "stuck.py"


class Expected(NamedTuple):
    cause: str
    ranks: list[int]
    place: str


def _read_cases():
    stuck, healthy, case, part = {}, [], "", ""
    for number, line in enumerate(SCRIPT.read_text().splitlines(), start=1):
        if line in ("# Stuck", "# Healthy"):
            part = line
        elif found := re.match(r"def (\w+)", line):
            case = found[1]
            if part == "# Healthy":
                healthy.append(case)
        elif found := re.search(r"\)?:?  # ([a-z-]+) ?([\d,]*)$", line):
            stuck[case] = Expected(found[1], [int(rank) for rank in re.findall(r"\d+", found[2])], f"stuck.py:{number}")
    return stuck, healthy


STUCK, HEALTHY = _read_cases()


def found_in(entry):
    """Of the log's entry of kind `stuck`."""
    return Expected(entry["cause"], entry["ranks"], entry["place"])
